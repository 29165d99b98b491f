"""Rounds patched weights to bfloat16 so that a weak patch survives.

Rounding to the nearest value undoes every change under half a step, in all weights alike. Here each weight goes up or
down with the odds that make it right on average. The noise is fixed, so a merge always gives the same bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from impasto.tensors.patches import Patch, PatchedTensor
from impasto.tensors.stored import ArrayTensor, StoredTensor, Tensors, Term

_LEVELS = 4096  # of the noise within one step


@dataclass(frozen=True)
class Dither(Patch):
    """Leaves only values that bfloat16 holds. Those that it holds already stay as they are."""

    shape: tuple[int, ...]
    first: int = 0  # the row at which the band starts that it is given
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        noises = {"rows": _noise(self.shape[0], 0), "columns": _noise(math.prod(self.shape[1:]), 1)}
        object.__setattr__(self, "factors", noises)

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        # Folding the sum of a row's and a column's number makes it even over one step, and uncorrelated.
        noise = abs(abs(factors["rows"][self.first : self.first + len(weight), None] + factors["columns"]) - 1)
        noise -= 0.5
        power = weight * (2.0**23 + 1)
        power -= power * (1 - 2.0**-24)  # the value of the weight's leading bit (Rump, 2009)
        power *= 2.0**-7  # bfloat16's step
        noise *= power
        weight += noise
        power *= 2.0**23  # beside this, float32 has no room for anything under a step
        weight += power
        weight -= power
        return weight

    def from_row(self, first: int) -> Patch:
        return Dither(self.shape, first)

    @property
    def terms(self) -> list[Term]:
        return []  # whoever adds the other patches' terms dithers the sum


def dithered(tensors: Tensors) -> Tensors:
    """A network's tensors for running in bfloat16. The patched ones keep their bases' types. Reads nothing."""
    return {
        name: PatchedTensor(t.base, (*t.patches, Dither(t.shape)), t.base.dtype) if isinstance(t, PatchedTensor) else t
        for name, t in tensors.items()
    }


@cache
def _noise(length: int, axis: int) -> StoredTensor:
    """Numbers in -1..1. The columns' lie between the rows', so that no sum leads to a tie."""
    levels = np.random.RandomState(axis).randint(-_LEVELS, _LEVELS, length)
    return ArrayTensor(((levels + axis / 2) / _LEVELS).astype(np.float32))
