"""Weights that are stored as small codes times scales, which are tensors of their own: scaled FP8, int8 and NVFP4.

To a `FileTensor`, each stored row is one block, so any cut of the weight finds its own scales.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.encoding import CODE_BLOCKS, NVFP4_GROUP, WeightEncoding
from impasto.tensors.files.storage_types import (
    BYTE_CODES,
    ITEM_BYTES,
    Bytes,
    StorageType,
    bfloat16,
    byte_values,
    float_type,
    looked_up,
)
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.stored import Floats

TILE_ROWS, TILE_COLUMNS = 128, 4  # of NVFP4's scales, in cuBLAS's order

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_LARGEST = {"F8_E4M3": 448, "F8_E5M2": 57344, "I8": 128}
# A weight whose largest value is outside this range would overflow float16, or be mostly subnormal in it.
_FLOAT16_RANGE = (2.0**-12, 65504)


@dataclass(eq=False)
class ScaledType(StorageType, ABC):
    """A scaled weight's `quantisation`. It is read as float16, or as bfloat16 if its scales are beyond float16."""

    columns: int
    full_precision: bool  # whether the file forbids products in 8 bits

    is_encoded = rounds = True

    @cached_property
    def read_as(self) -> np.dtype[Any]:
        bound = self._bound()
        return np.dtype(np.float16) if not bound or _FLOAT16_RANGE[0] <= bound <= _FLOAT16_RANGE[1] else bfloat16()

    @abstractmethod
    def _bound(self) -> float:
        """A number that no value's magnitude exceeds."""


@dataclass(eq=False)
class ScaledRows(ScaledType):
    """W = (codes * scale) @ R, with one scale for the matrix or one for each row.

    R is `rotation(rotated)` on each run of `rotated` inputs, or nothing if that is 0.
    """

    codes: str  # F8_E4M3, F8_E5M2 or I8; or a wider float, in a layer that was spared but kept its scale
    scale: FileTensor
    rotated: int = 0

    def __post_init__(self) -> None:
        self.block_elements, self.block_bytes = self.columns, self.columns * ITEM_BYTES[self.codes]

    @cached_property
    def scales(self) -> Floats:
        return self.scale.read().astype(np.float32).reshape(-1, 1)

    @property
    def format(self) -> str | None:
        if self.codes != "I8":
            return None
        return f"convrot{self.rotated}" if self.rotated else "int8"

    @property
    def encoding(self) -> WeightEncoding | None:
        codes = self.format or BYTE_CODES.get(self.codes, "")
        return WeightEncoding(codes, self.full_precision) if codes in CODE_BLOCKS else None

    def row_scales(self, blocks: NDArray[np.integer[Any]]) -> Floats:
        return self.scales.take(blocks, mode="wrap") if len(self.scales) > 1 else self.scales[0].repeat(len(blocks))

    def as_kept(self, raw: Bytes, first_blocks: NDArray[np.integer[Any]]) -> Bytes:
        return np.concatenate([self.row_scales(first_blocks)[:, None].view(np.uint8), raw], axis=1)

    def decode(self, raw: Bytes, first_block: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        if self.codes not in _LARGEST:
            values = float_type(self.codes).decode(raw, 0, dtype).astype(np.float32)
        elif len(self.scales) == 1 and not self.rotated:
            return looked_up((byte_values(self.codes) * self.scales[0]).astype(dtype), raw)
        elif self.codes == "I8":
            values = raw.view(np.int8).astype(np.float32)
        else:
            values = looked_up(byte_values(self.codes), raw)
        # Rotating before scaling keeps the sums exact, so that each value is rounded once.
        rows = (_rotate(values, self.rotated) if self.rotated else values).reshape(-1, self.columns)
        rows *= self.scales[first_block : first_block + len(rows)] if len(self.scales) > 1 else self.scales
        return rows.reshape(-1)

    def _bound(self) -> float:
        largest = _LARGEST.get(self.codes, math.inf)
        return largest * float(np.abs(self.scales).max()) * math.sqrt(self.rotated or 1)


@dataclass(eq=False)
class Nvfp4(ScaledType):
    """W = E2M1 codes * an E4M3 scale for each 16 inputs * one scale for the matrix."""

    group_scales: FileTensor
    scale: FileTensor
    # ComfyUI puts the even element in the high nibble and tiles the scales. ModelOpt does neither.
    tiled: bool

    def __post_init__(self) -> None:
        self.block_elements, self.block_bytes = self.columns, self.columns // 2

    @cached_property
    def matrix_scale(self) -> np.float32:
        return np.float32(self.scale.read().astype(np.float32).item())

    @property
    def encoding(self) -> WeightEncoding:
        return WeightEncoding("nvfp4_high" if self.tiled else "nvfp4")

    def row_scales(self, blocks: NDArray[np.integer[Any]]) -> Floats:
        return np.full(len(blocks), self.matrix_scale)

    def groups(self, start: int, stop: int) -> Bytes:
        """The E4M3 scales of these rows, [rows, groups]."""
        if not self.tiled:
            return self.group_scales.rows(start, stop).read_bytes(1, 1)
        skipped = start % TILE_ROWS
        raw = self.group_scales.rows(start - skipped, stop + -stop % TILE_ROWS).read_bytes(1, 1)
        return untiled(raw)[skipped : skipped + stop - start, : self.columns // NVFP4_GROUP]

    def decode(self, raw: Bytes, first_block: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """One look-up turns a scale's byte and a byte of codes into two finished values."""
        products = (byte_values("F8_E4M3")[:, None] * _E2M1 * self.matrix_scale).astype(dtype)
        pairs = np.empty((256, 16, 16, 2), dtype)  # by scale, high nibble and low nibble
        pairs[..., int(not self.tiled)], pairs[..., int(self.tiled)] = products[:, :, None], products[:, None, :]
        scales = self.groups(first_block, first_block + raw.size // self.block_bytes)
        places = (scales.astype(np.uint16) << 8).repeat(NVFP4_GROUP // 2) | raw
        return pairs.view(f"u{2 * dtype.itemsize}").take(places).view(dtype)

    def _bound(self) -> float:
        return float(_E2M1.max()) * _LARGEST["F8_E4M3"] * abs(float(self.matrix_scale))


def untiled(scales: Bytes) -> Bytes:
    """NVFP4's scales by row and group. In a tile, that of row r and group c is at [r mod 32][r div 32][c]."""
    tiles = scales.reshape(len(scales) // TILE_ROWS, -1, 32, TILE_ROWS // 32, TILE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(scales.shape)


@cache
def rotation(size: int) -> Floats:
    """ConvRot's regular Hadamard matrix, for a power of 4. It is symmetric, and its own inverse."""
    base = (0.5 - np.eye(4)[::-1]).astype(np.float32)
    return reduce(np.kron, [base] * (size.bit_length() // 2), np.ones((1, 1), np.float32))


def _rotate(values: Floats, size: int) -> Floats:
    """The matrix is a Kronecker product, so two small products do an eighth of the work of one large one."""
    inner = min(size, 16)
    runs = (values.reshape(-1, inner) @ rotation(inner)).reshape(-1, size // inner, inner)
    return rotation(size // inner) @ runs if size > inner else runs
