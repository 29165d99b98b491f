"""Sites for one op by itself, to compile for or to time. Their data is drawn on the card, where that is quick."""

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import DTYPES, LARGEST, Site, tensors_at
from impasto.backends.cuda.packing import Packing
from impasto.graph.ops import Op
from impasto.graph.values import Precision, aligned


def empty_site(op: Op, precision: Precision, card: Card, scratch_bytes: int) -> Site[Op]:
    """A site with types and shapes and no memory: enough to compile for."""

    def nothing(nbytes: int) -> torch.Tensor:
        return torch.empty(aligned(nbytes), dtype=torch.uint8, device="meta")

    packing = Packing.of(op)
    tensors = packing.place(nothing(packing.nbytes(precision)), 0, precision)
    for field, value in {"out": op.out, **op.operands}.items():
        found = tensors_at(nothing(value.root.nbytes(precision)), 0, value, precision)
        tensors |= {field + suffix: tensor for suffix, tensor in found.items()}
    return Site(op, card, tensors, nothing(scratch_bytes))


def sample_sites(op: Op, precision: Precision, card: Card, scratch_bytes: int, count: int) -> list[Site[Op]]:
    """Sites on random data that share their activations and have weights of their own."""

    def noise(nbytes: int, scale: float) -> torch.Tensor:
        dtype = DTYPES[precision]
        values = torch.empty(aligned(nbytes) // dtype.itemsize, dtype=dtype, device=card.device)
        return values.normal_(0, scale, generator=generator).view(torch.uint8)

    generator = torch.Generator(card.device).manual_seed(0)
    shared: dict[str, torch.Tensor] = {}
    memories = {}
    for field, value in {"out": op.out, **op.operands}.items():
        if value.root not in memories:
            memories[value.root] = noise(value.root.nbytes(precision), 1.0)
        found = tensors_at(memories[value.root], 0, value, precision)
        if ".moments" in found:  # as if the mean were 0 and the variance 1; power draw, and so speed, depends on data
            found[".moments"].view(-1, 2)[:, 0], found[".moments"].view(-1, 2)[:, 1] = 0, 64
        shared |= {field + suffix: tensor for suffix, tensor in found.items()}
    packing = Packing.of(op)
    size, scratch = packing.nbytes(precision), torch.empty(scratch_bytes, dtype=torch.uint8, device=card.device)
    weights = noise(size * count, 0.02)
    sites = [Site(op, card, shared | packing.place(weights, i * size, precision), scratch) for i in range(count)]
    for field, tensor in (pair for site in sites for pair in site.tensors.items()):
        if largest := LARGEST.get(tensor.dtype):
            drawn = torch.empty_like(tensor, dtype=torch.float16).normal_(0, largest / 4, generator=generator)
            tensor.copy_(drawn.clamp_(-largest, largest))
        elif field.endswith(("scales", ".scale")):
            tensor.uniform_(0.5, 1.5, generator=generator).mul_(1e-4 if field.endswith("scales") else 0.02)
        elif field == "owners":
            tensor.zero_()
    return sites
