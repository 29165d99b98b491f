"""A weight as a graph knows it: names, a shape and a format, and never any values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

# GGUF's types in which each run of BLOCK_ELEMENTS numbers shares a scale. Weights can be quantised to these on load.
BlockType = Literal["q8_0", "q5_0", "q5_1", "q4_0", "q4_1"]
BLOCK_ELEMENTS = 32
KQuant = Literal["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
# Each row is a float32 scale and then a signed byte for each input. ConvRot's rows are rotated, in runs of so many
# inputs, and so must be what they multiply: see `HadamardTransform`.
ByteRows = Literal["int8", "convrot16", "convrot64", "convrot256"]
ROTATED: dict[str, int] = {"convrot16": 16, "convrot64": 64, "convrot256": 256}
QuantisedFormat = Literal[BlockType, KQuant, ByteRows]
# "float" is any floating-point type, so that a checkpoint in another such type takes over a network's programs.
# Any other is a QuantisedFormat, or on a card the name of an `WeightEncoding`.
WeightFormat = str


class BlockLayout(NamedTuple):
    """How a quantised row lies in memory."""

    inputs: int  # of a block
    nbytes: int
    halves: slice  # where a block's float16 numbers are: a scale, and then perhaps one for the minimum
    prefix: int = 0  # the bytes before the row's blocks

    def row_bytes(self, inputs: int) -> int:
        return self.prefix + inputs // self.inputs * self.nbytes


BLOCK_LAYOUTS: dict[str, BlockLayout] = {
    "q8_0": BlockLayout(32, 34, slice(0, 2)),
    "q5_0": BlockLayout(32, 22, slice(0, 2)),
    "q5_1": BlockLayout(32, 24, slice(0, 4)),
    "q4_0": BlockLayout(32, 18, slice(0, 2)),
    "q4_1": BlockLayout(32, 20, slice(0, 4)),
    "q2_k": BlockLayout(256, 84, slice(80, 84)),
    "q3_k": BlockLayout(256, 110, slice(108, 110)),
    "q4_k": BlockLayout(256, 144, slice(0, 4)),
    "q5_k": BlockLayout(256, 176, slice(0, 4)),
    "q6_k": BlockLayout(256, 210, slice(208, 210)),
    "int8": BlockLayout(32, 32, slice(0, 0), 4),
}


def layout_name(stored: WeightFormat) -> str:
    """A quantised format's key in BLOCK_LAYOUTS. Kernels need not know that rows are rotated."""
    return "int8" if stored in ROTATED else stored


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
