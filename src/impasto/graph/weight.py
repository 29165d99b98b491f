"""A weight as a graph knows it: names, a shape and a format, and never any values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

# GGUF's types in which each run of BLOCK_ELEMENTS numbers shares a scale.
BlockType = Literal["q8_0", "q5_0", "q5_1", "q4_0", "q4_1"]
BLOCK_ELEMENTS = 32
# "float" is any floating-point type, so that a checkpoint in another such type takes over a network's programs.
WeightFormat = Literal["float"] | BlockType


@dataclass(frozen=True)
class Weight:
    """Stored tensors, named as diffusers and transformers name them, stacked along their first axis.

    `shape` is the stack's, in PyTorch's order. A file may hold a matrix as a 1x1 filter: only the count of elements
    has to agree. How the elements are laid out on a device is the back end's business.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    format: WeightFormat = "float"  # set by `assign_formats`, and only to one that the back end keeps

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def stack(parts: list[Weight]) -> Weight:
        names = tuple(name for part in parts for name in part.names)
        return Weight(names, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].format)
