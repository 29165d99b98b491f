"""How a file keeps numbers as bytes, and how the bytes become floats again."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.encoding import WeightEncoding

FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1}
ITEM_BYTES = {"BOOL": 1, **{f"{sign}{8 * size}": size for sign in "IU" for size in (1, 2, 4, 8)}, **FLOAT_BYTES}

BYTE_CODES = {"F8_E4M3": "fp8", "F8_E5M2": "e5m2", "I8": "int8"}

Bytes = NDArray[np.uint8]


class StorageType:
    """Numbers in blocks of bytes. In this base class each block is one float, which needs no decoding."""

    block_elements = 1
    is_encoded = False
    rounds = False  # whether `read_as` is too narrow for the exact values, which float32 holds

    def __init__(self, read_as: np.dtype[Any], block_bytes: int) -> None:
        self._read_as, self.block_bytes = read_as, block_bytes

    @property
    def read_as(self) -> np.dtype[Any]:
        return self._read_as

    @property
    def format(self) -> str | None:
        """The weight format that it is, where a file's name for the type does not say."""
        return None

    @property
    def encoding(self) -> WeightEncoding | None:
        return None

    def row_scales(self, blocks: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """The scales of the rows that start with these blocks, for an encoding that has such."""
        return np.ones(len(blocks), np.float32)

    def groups(self, start: int, stop: int) -> Bytes:
        """The scales within these rows, for an encoding that has such."""
        raise TypeError("The type has no groups")

    def as_kept(self, raw: Bytes, first_blocks: NDArray[np.integer[Any]]) -> Bytes:
        """Rows in their weight format, from their stored bytes and the number of each one's first block."""
        return raw

    def decode(self, raw: Bytes, first_block: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The values of a run of whole blocks, flat, either exact or in `dtype`."""
        return raw.view(self.read_as)


class ConvertedType(StorageType):
    """A type whose blocks can each be decoded alone."""

    is_encoded = True

    def __init__(
        self,
        read_as: type[Any],
        block_bytes: int,
        block_elements: int,
        convert: Callable[[Bytes], NDArray[Any]],
        encoding: WeightEncoding | None = None,
    ) -> None:
        super().__init__(np.dtype(read_as), block_bytes)
        self.block_elements, self.rounds, self._convert = block_elements, block_elements > 1, convert
        self._encoding = encoding

    @property
    def encoding(self) -> WeightEncoding | None:
        return self._encoding

    def decode(self, raw: Bytes, first_block: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return self._convert(raw)


@cache
def float_type(stored: str) -> StorageType:
    size = FLOAT_BYTES[stored]
    if stored in ("F32", "F16"):
        return StorageType(np.dtype(f"<f{size}"), size)
    if stored == "F64":
        return ConvertedType(np.float32, size, 1, lambda raw: raw.view("<f8"))
    if stored == "BF16":
        return StorageType(bfloat16(), size)
    table = byte_values(stored).astype(np.float16)  # both kinds of FP8 fit exactly
    return ConvertedType(
        np.float16, size, 1, lambda raw: looked_up(table, raw), WeightEncoding(BYTE_CODES[stored], wide=True)
    )


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def numpy_type(name: str) -> np.dtype[Any]:
    """The type that NumPy calls so. Only bfloat16 costs the import of ml_dtypes."""
    return bfloat16() if name == "bfloat16" else np.dtype(name)


@cache
def byte_values(stored: str) -> NDArray[np.float32]:
    """The value of each of the 256 bytes of F8_E4M3, F8_E5M2 or I8."""
    import ml_dtypes

    kind = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "I8": np.int8}[stored]
    with np.errstate(invalid="ignore"):
        return np.asarray(np.arange(256, dtype=np.uint8).view(kind), np.float32)


def looked_up(table: NDArray[Any], raw: Bytes) -> NDArray[Any]:
    """table[raw], for flat bytes. A look-up costs the same whatever its width, so long runs go two bytes at a time."""
    if raw.size % 2 or raw.size < 1 << 18:
        return table.take(raw)
    pairs = np.empty((256, 256, 2), table.dtype)
    pairs[..., 0], pairs[..., 1] = table, table[:, None]
    return pairs.view(f"u{2 * table.itemsize}").take(raw.view("<u2")).view(table.dtype)
