"""Works out a stored tensor's values on the card, from its codes and its patches."""

import math
from collections.abc import Iterator

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.rounding import rotated
from impasto.backends.cuda.widening.launch import widen
from impasto.graph.encoding import WeightEncoding
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import ResidentTensor, StoredTensor

_MERGED_BAND = 8 << 20  # elements
_ROTATED_ROWS = 512  # at a time, so that the temporaries stay small


def parts_of(tensor: StoredTensor, card: Card) -> list[StoredTensor]:
    """What has to reach the card, in the order that `merged` takes it."""
    if isinstance(tensor, PatchedTensor):
        return [*parts_of(tensor.base, card), *(each for patch in tensor.patches for each in patch.factors.values())]
    return list(tensor.encoded.values()) if _is_decoded_here(tensor, card) else [tensor]


def merged(tensor: StoredTensor, parts: Iterator[torch.Tensor], card: Card, *, exact: bool = False) -> torch.Tensor:
    """The tensor's values in its own type. With `exact`, those of a quantised one are in float32."""
    dtype = getattr(torch, tensor.dtype.name)
    if not isinstance(tensor, PatchedTensor):
        if not _is_decoded_here(tensor, card) or not (encoding := tensor.encoding):
            return next(parts)
        codes = {name: next(parts) for name in tensor.encoded}
        return _decoded(tensor.shape, encoding, codes, card, torch.float32 if exact else dtype)
    base = merged(tensor.base, parts, card, exact=True).reshape(tensor.shape[0], -1)
    factors = [{name: next(parts) for name in patch.factors} for patch in tensor.patches]
    first = tensor.patches[0]
    if len(factors) == 1 and type(first) is LowRank and all(t.dtype == dtype for t in (base, *factors[0].values())):
        # By far the commonest case, in one launch. It too sums in float32 and rounds once.
        return torch.addmm(base, factors[0]["up"].flatten(1), factors[0]["down"].flatten(1), alpha=first.scale)
    factors = [{name: factor.float() for name, factor in own.items()} for own in factors]
    rows, result = band_rows(tensor), torch.empty_like(base, dtype=dtype)
    for start in range(0, len(base), rows):
        band = base[start : start + rows].to(torch.float32, copy=True)
        for patch, own in zip(tensor.patches, factors, strict=True):
            band = ((rows < len(base) and patch.from_row(start)) or patch).apply(band, own)
        result[start : start + rows] = band
    return result


def band_rows(tensor: PatchedTensor) -> int:
    """How many rows are merged at a time. Their temporaries in float32 take ten times the room of their weights."""
    rows = max(1, _MERGED_BAND // math.prod(tensor.shape[1:]))
    return rows if rows < tensor.shape[0] and all(patch.from_row(0) for patch in tensor.patches) else tensor.shape[0]


def _is_decoded_here(tensor: StoredTensor, card: Card) -> bool:
    return card.nvrtc and tensor.encoding is not None and not isinstance(tensor, ResidentTensor)


def _decoded(
    shape: tuple[int, ...], encoding: WeightEncoding, codes: dict[str, torch.Tensor], card: Card, dtype: torch.dtype
) -> torch.Tensor:
    values = torch.empty(shape, dtype=torch.float32 if encoding.rotation else dtype, device=card.device)
    widen(card, encoding, codes, values.flatten(1))()
    for rows in values.split(_ROTATED_ROWS) if encoding.rotation else ():
        rows.copy_(rotated(rows, encoding.rotation))
    in_order = values if encoding.flat else values.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return in_order.to(dtype)
