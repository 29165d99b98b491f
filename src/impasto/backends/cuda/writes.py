"""The writes that fill a packing's place. Each names the tensors that it needs on the card."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from impasto.backends.cuda.packing import Packing, Placed
from impasto.backends.cuda.rounding import rotated
from impasto.graph.encoding import TILE, WeightEncoding
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors, Term


class Write(NamedTuple):
    """One write into packed weights. `finish` takes the sources' values, once they are on the card."""

    sources: list[StoredTensor]
    finish: Callable[[list[torch.Tensor]], None]


def writes_for(packing: Packing, targets: Placed, new: Tensors, old: Tensors | None) -> Iterator[Write]:
    """`old` are the tensors that the place holds so far, if any."""
    if encoding := packing.encoding:
        yield from _encoded_writes(packing, encoding, targets, new, old)
    elif packing.copies_codes:
        parts = [new[name].encoded[part] for part in ("codes", "row_scales") for name in packing.matrix.names]
        yield Write(parts, partial(_write_bytes, packing, targets))
    elif packing.is_as_stored:
        for field, weight in packing.sources:  # a part at a time: a stack can be hundreds of MiB
            places = targets[field].view(-1).split([math.prod(new[name].shape) for name in weight.names])
            for name, place in zip(weight.names, places, strict=True):
                if old is None or old[name] != new[name]:
                    yield Write([new[name]], partial(_write_part, place))
        return
    else:
        sources = [new[name] for _, weight in packing.sources for name in weight.names]
        requantised = any(_unpatched(each).is_coarse and each.terms != () for each in sources)
        yield Write(sources, partial(_write_whole, packing, targets, dither=requantised))
        return
    if packing.vectors.sources:
        yield from writes_for(packing.vectors, targets, new, old)


def _encoded_writes(
    packing: Packing, encoding: WeightEncoding, targets: Placed, new: Tensors, old: Tensors | None
) -> Iterator[Write]:
    """The codes lie as in the file. Another LoRA changes only the factors beside them."""
    row = size = 0
    for index, name in enumerate(packing.matrix.names):
        tensor, starts = new[name], encoding.parts(row, size)
        if old is None or _unpatched(old[name]) != _unpatched(tensor):
            for field, part in tensor.encoded.items():
                yield Write([part], partial(_write_part, targets[field].narrow(0, starts[field][0], part.shape[0])))
        rows = slice(row, row + tensor.shape[0])
        if (terms := tensor.terms) and (old is None or old[name] != tensor):
            factors = [factor for term in terms for factor in (term.up, term.down)]
            yield Write(factors, partial(_write_factors, terms, encoding.rotation, targets, index, rows))
        row, size = rows.stop, size + math.prod(tensor.shape)


def _unpatched(tensor: StoredTensor) -> StoredTensor:
    return tensor.base if isinstance(tensor, PatchedTensor) else tensor


def _write_part(target: torch.Tensor, values: list[torch.Tensor]) -> None:
    target.copy_(values[0].reshape(-1))


def _write_factors(
    terms: Sequence[Term], rotation: int, targets: Placed, index: int, rows: slice, values: list[torch.Tensor]
) -> None:
    """Several LoRAs lie side by side, as one of a higher rank."""
    ups, downs, at = targets["up"][rows].zero_(), targets["down"][index].zero_(), 0
    targets["owners"][rows.start // TILE : rows.stop // TILE] = index
    for term, up, down in zip(terms, values[::2], values[1::2], strict=True):
        ranks, at = slice(at, at + len(down)), at + len(down)
        ups[:, ranks] = up.flatten(1)[term.first : term.first + len(ups)].float() * term.scale
        downs[:, ranks] = rotated(down.flatten(1)[:, : len(downs)], rotation).T


def _write_bytes(packing: Packing, targets: Placed, values: list[torch.Tensor]) -> None:
    codes, scales = torch.cat(values[: len(values) // 2]), torch.cat(values[len(values) // 2 :])
    packing.write_rows(codes.view(packing.matrix.shape), targets["weight"].view(torch.uint8))
    packing.write_rows(scales, targets["scales"])


def _write_whole(packing: Packing, targets: Placed, values: list[torch.Tensor], *, dither: bool) -> None:
    stored = {}
    for field, weight in packing.sources:
        parts = [values.pop(0).reshape(-1, *weight.shape[1:]) for _ in weight.names]
        stored[field] = torch.cat(parts) if len(parts) > 1 else parts[0]
    packing.write(stored, targets, dither=dither)
