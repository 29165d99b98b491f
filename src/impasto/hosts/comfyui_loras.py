"""Recognises plain LoRAs among ComfyUI's patches of a weight, so that a quantised weight can stay so under them."""

from collections.abc import Sequence
from typing import Any

from impasto.hosts.tensors import HostTensor
from impasto.tensors.stored import Term


def plain_loras(patches: Sequence[Any], shape: tuple[int, ...]) -> list[Term] | None:
    """The patches of a weight of this shape as terms, or None if any of them is of another kind."""
    terms = [_term(patch, shape) for patch in patches]
    return None if None in terms else [term for term in terms if term]


def _term(patch: Any, shape: tuple[int, ...]) -> Term | None:
    strength, adapter, *rest = patch
    if type(adapter).__name__ != "LoRAAdapter":
        return None
    (own_strength, offset, function), (up, down, alpha, *extras) = rest, adapter.weights
    axis, start, rows = offset or (0, 0, shape[0])
    if own_strength != 1 or axis or any(each is not None for each in (function, *extras)):
        return None
    if (up.shape, down.numel()) != ((rows, len(down), *up.shape[2:]), len(down) * shape[1]) or start + rows > shape[0]:
        return None
    scale = strength * (1 if alpha is None else alpha / len(down))
    return Term(HostTensor(up, up.device), HostTensor(down, down.device), float(scale), -start)
