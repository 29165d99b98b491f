"""What ops read and write: activations, weights and the precision they are kept in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

Precision = Literal["f32", "f16", "bf16", "fp8", "int8"]
ITEM_BYTES: dict[Precision, int] = {"f32": 4, "f16": 2, "bf16": 2, "fp8": 2, "int8": 4}
ByteType = Literal["fp8", "int8"]  # these precisions round the operands of the denoiser's large products
BYTE_TYPES: tuple[ByteType, ...] = ("fp8", "int8")
MOMENT_RUN = 64
ALIGNMENT = 256  # what cuBLASLt and cuDNN ask for; a multiple of every CPU's cache line


def without_8_bits(precision: Precision) -> Precision:
    """Where int8 is a choice of kernels, the precision of activations and of every network but the denoiser."""
    return "f32" if precision == "int8" else precision


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


class Rate(IntEnum):
    """How often a network's input changes. Work that depends only on slower inputs is hoisted out of the step."""

    JOB = 0
    PROMPT = 1
    TIMESTEP = 2  # at every step too, but known before sampling starts
    STEP = 3


@dataclass(frozen=True, eq=False)
class Value:
    """An activation, [images, ..., channels], with channels last in memory. Compared by identity.

    A view is a run of another value's channels, from `start`. It owns no memory, and its rows lie `stride` apart.
    One that `is_reshaped` is all of the other's elements in another shape. Only a copy reads that kind.

    With `moments`, whatever writes the value also leaves float32 pairs of (sum, sum of squares) behind it, which spare
    a norm one pass over the data. For "channel" they are [rows / MOMENT_RUN, channels / 2]: per pair of channels, the
    sums of an image's entries are the sums over that image. For "row" they are [rows, ceil(channels / MOMENT_RUN)], and
    a row's entries add up to the row's sums. Raw sums lose digits to a large mean, but far fewer than 16-bit storage of
    the value itself does, so only that gets them.

    `dtype` is None for a value in the plan's precision. Statistics and tables are "f32" at every precision. With "fp8"
    (e4m3) or "int8", behind the elements lies a float32 for each row, which that row is to be multiplied by.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Literal["f32", ByteType] | None = None
    base: Value | None = None
    start: int = 0
    moments: Literal["channel", "row"] | None = None
    rate: Rate = Rate.STEP  # only an input's counts; `hoist` works out the others'

    @property
    def images(self) -> int:
        return self.shape[0]

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        """Pixels or tokens, over all images."""
        return math.prod(self.shape[:-1])

    @property
    def tokens(self) -> int:
        """Pixels or tokens of one image."""
        return math.prod(self.shape[1:-1])

    @property
    def root(self) -> Value:
        """The value that owns the memory."""
        return self.base or self

    @property
    def is_reshaped(self) -> bool:
        return self.base is not None and self.shape[:-1] != self.base.shape[:-1]

    @property
    def stride(self) -> int:
        return self.channels if self.is_reshaped else self.root.channels

    @property
    def is_rounded(self) -> bool:
        return self.dtype in BYTE_TYPES

    def item_bytes(self, precision: Precision) -> int:
        return 1 if self.is_rounded else ITEM_BYTES[self.dtype or precision]

    def data_bytes(self, precision: Precision) -> int:
        return self.rows * self.channels * self.item_bytes(precision)

    @property
    def moment_bytes(self) -> int:
        if self.moments == "channel":
            return self.rows // MOMENT_RUN * self.channels * 4
        return self.rows * -(-self.channels // MOMENT_RUN) * 8 if self.moments else 0

    def nbytes(self, precision: Precision) -> int:
        data, behind = self.data_bytes(precision), 4 * self.rows if self.is_rounded else self.moment_bytes
        return aligned(data) + behind if behind else data

    def view(self, start: int, channels: int) -> Value:
        return Value(self.name, (*self.shape[:-1], channels), self.dtype, self.root, self.start + start)

    def with_images(self, images: int) -> Value:
        return replace(self, shape=(images, *self.shape[1:]))
