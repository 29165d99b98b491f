"""A file of named tensors, whatever its format. Nothing is mapped, as mapped pages count as our memory.

No handle is kept: each read opens the file, so threads share nothing and Windows users can still move the file.
"""

from __future__ import annotations

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.graph.weight import BlockType
from impasto.tensors.stored import StoredTensor

MAX_TENSORS = 100_000  # SDXL has 2,515
MAX_AXES = 8

FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1}
ITEM_BYTES = {"BOOL": 1, **{f"{sign}{8 * size}": size for sign in "IU" for size in (1, 2, 4, 8)}, **FLOAT_BYTES}
_CONVERTED_AT_ONCE = 1 << 20  # elements


class StorageType(NamedTuple):
    """How numbers are kept as bytes: in blocks, which for plain floats hold one each."""

    read_as: np.dtype[Any]
    block_bytes: int
    block_elements: int = 1
    decode: Callable[[NDArray[np.uint8]], NDArray[Any]] | None = None  # None if the bytes are `read_as` already


@cache
def _float_encoding(stored: str) -> StorageType:
    size = FLOAT_BYTES[stored]
    if stored in ("F32", "F16"):
        return StorageType(np.dtype(f"<f{size}"), size)
    if stored == "F64":
        return StorageType(np.dtype(np.float32), size, decode=lambda raw: raw.view("<f8"))
    import ml_dtypes

    if stored == "BF16":
        return StorageType(np.dtype(ml_dtypes.bfloat16), size)
    float8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}[stored]
    return StorageType(np.dtype(np.float16), size, decode=lambda raw: raw.view(float8))  # both kinds fit exactly


@dataclass(eq=False)
class FileTensor(StoredTensor):
    """A view of the elements that start at byte `offset` of a file."""

    file: TensorFile
    key: str  # the name in the file
    stored: str
    shape: tuple[int, ...]
    offset: int
    first: int = 0  # in elements, like the strides
    strides: tuple[int, ...] = ()  # row-major if left out
    quantisation: StorageType | None = None

    def __post_init__(self) -> None:
        self.strides = self.strides or row_major(self.shape)

    @property
    def is_readable(self) -> bool:
        return self.stored in FLOAT_BYTES or self.quantisation is not None

    @property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return self._encoding.read_as

    @property
    def block_type(self) -> BlockType | None:  # type: ignore[override]
        if not self.quantisation or len(self.shape) != 2 or not self.is_contiguous:
            return None
        whole = self.first % self.quantisation.block_elements == self.shape[1] % self.quantisation.block_elements == 0
        return next((name for name in get_args(BlockType) if whole and name == self.stored.lower()), None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The count of stored elements from this tensor's first to its last."""
        return self.size and 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return not self.size or all(length == 1 or step == plain for length, step, plain in axes)

    def split(self, parts: int) -> list[FileTensor]:
        """Equal runs of the first axis."""
        shape = (self.shape[0] // parts, *self.shape[1:])
        step = shape[0] * self.strides[0]
        return [replace(self, shape=shape, first=self.first + index * step) for index in range(parts)]

    def transposed(self) -> FileTensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def read_into(self, out: NDArray[Any]) -> None:
        if (out.dtype, out.size) != (self.dtype, self.size) or not out.flags.c_contiguous:
            raise ValueError(f"{self.key} needs a contiguous buffer of {self.size} {self.dtype}")
        run = out.reshape(-1) if self.is_contiguous else np.empty(self.span, self.dtype)
        with self.file.opened() as stream:
            self._fill(stream, self.first, run)
        if not self.is_contiguous:
            strides = [step * run.itemsize for step in self.strides]
            out.reshape(self.shape)[...] = np.ndarray(self.shape, run.dtype, run.view(np.uint8), strides=strides)

    def read_blocks(self) -> NDArray[np.uint8]:
        if self.block_type is None:
            return super().read_blocks()
        _, block_bytes, block_elements, _ = self._encoding
        blocks = np.empty(self.size // block_elements * block_bytes, np.uint8)
        with self.file.opened() as stream:
            stream.seek(self.offset + self.first // block_elements * block_bytes)
            self.file.read_exactly(stream, blocks)
        return blocks

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        if not self.is_contiguous:
            return super().read_rows(rows)
        distinct, places = np.unique(rows, return_inverse=True)
        if distinct.size and not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"{self.key} has {self.shape[0]} rows")
        table = np.empty((distinct.size, self.shape[1]), self.dtype)
        with self.file.opened() as stream:
            for row, out in zip(distinct.tolist(), table, strict=True):
                self._fill(stream, self.first + row * self.shape[1], out)
        return np.asarray(table[places.reshape(np.shape(rows))])

    @property
    def _encoding(self) -> StorageType:
        return self.quantisation or _float_encoding(self.stored)

    def _fill(self, stream: io.FileIO, start: int, out: NDArray[Any]) -> None:
        """Read the elements from `start` on into the flat array `out`."""
        _, block_bytes, block_elements, decode = self._encoding
        at_once = _CONVERTED_AT_ONCE if decode else max(out.size, 1)
        for done in range(0, out.size, at_once):
            part = out[done : done + at_once]
            block, skipped = divmod(start + done, block_elements)
            stream.seek(self.offset + block * block_bytes)
            if decode is None:
                self.file.read_exactly(stream, part)
                continue
            raw = np.empty(math.ceil((skipped + part.size) / block_elements) * block_bytes, np.uint8)
            self.file.read_exactly(stream, raw)
            with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
                part[...] = decode(raw)[skipped : skipped + part.size]


class TensorFile(ABC):
    """A file of tensors. Opening it reads and checks their index, and none of their data."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metadata: dict[str, str] = {}
        try:
            with self.path.open("rb") as stream:
                status = os.fstat(stream.fileno())
                self.size, self._modified = status.st_size, status.st_mtime_ns
                self.tensors = self._index(stream)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error

    @abstractmethod
    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        """The tensors, each known to lie within the file. Also fills `metadata`."""

    @contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        """The file, unbuffered. If it has changed since its header was read, leaving the block fails."""
        try:
            with self.path.open("rb", buffering=0) as stream:
                yield stream
                status = os.fstat(stream.fileno())
        except OSError as error:
            raise ModelError(
                f"Cannot read {self.path} any more: {error.strerror}. Put it back, or load another model."
            ) from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed()

    def read_exactly(self, stream: io.FileIO, out: NDArray[Any]) -> None:
        rest = out.view(np.uint8).data
        while rest.nbytes:
            if not (count := stream.readinto(rest)):
                raise self._changed()
            rest = rest[count:]

    def _check_count(self, tensors: int) -> None:
        if tensors > MAX_TENSORS:
            raise ModelError(f"{self.path.name} holds too many tensors; the limit is {MAX_TENSORS:,}.")

    def _check_spans(self, start: int, spans: Iterable[tuple[int, int]]) -> None:
        """Check each tensor's own run of bytes, which is counted from `start`."""
        spans = sorted(spans)
        if any(after[0] < before[1] for before, after in pairwise(span for span in spans if span[0] < span[1])):
            raise self._damaged("two tensors overlap")
        if (needed := start + max((end for _, end in spans), default=0)) > self.size:
            raise self._truncated(needed)

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.path.name} is damaged: {how}. Download it again.")

    def _senseless(self, key: str) -> ModelError:
        return self._damaged(f"the entry for {ascii(key[:100])[:120]} makes no sense")

    def _truncated(self, needed: int) -> ModelError:
        return ModelError(
            f"{self.path.name} is truncated: it has {self.size:,} bytes and needs {needed:,}. Download it again."
        )

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was opened. Load the model again.")


def are_counts(*numbers: object) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 48 for number in numbers)


def is_shape(lengths: list[Any] | tuple[Any, ...]) -> bool:
    """NumPy refuses even an empty array if its other axes multiply to too much."""
    return len(lengths) <= MAX_AXES and are_counts(*lengths) and are_counts(math.prod(filter(None, lengths)))


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
