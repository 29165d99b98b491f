"""A file of named tensors, whatever its format. Nothing is mapped, as mapped pages count as our memory.

No handle is kept: each read opens the file, so threads share nothing and Windows users can still move the file.
"""

from __future__ import annotations

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.graph.encoding import WeightEncoding, can_be_encoded
from impasto.graph.weight import QuantisedFormat
from impasto.tensors.files.storage_types import FLOAT_BYTES, StorageType, float_type
from impasto.tensors.stored import StoredTensor

MAX_TENSORS = 100_000  # SDXL has 2,515
MAX_AXES = 8

_CONVERTED_AT_ONCE = 1 << 20  # elements


@dataclass(eq=False)
class FileTensor(StoredTensor):
    """A view of the elements that start at byte `offset` of a file. Cutting one reads nothing, whatever its type."""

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
        return self._type.read_as

    @property
    def rounds(self) -> bool:  # type: ignore[override]
        return bool(self.quantisation and self.quantisation.rounds)

    @property
    def block_type(self) -> QuantisedFormat | None:  # type: ignore[override]
        if not self.quantisation or not self.has_whole(self.quantisation.block_elements):
            return None
        own = self.quantisation.format or self.stored.lower()
        return next((name for name in get_args(QuantisedFormat) if name == own), None)

    @property
    def encoding(self) -> WeightEncoding | None:
        if not self.is_coarse or not can_be_encoded(self.shape) or not (own := self._type.encoding):
            return None
        if self.has_whole(block := self._type.block_elements):
            return own
        is_flat = self.is_contiguous and not own.rotation and self.first % block == self.size % block == 0
        return own._replace(flat=True) if is_flat else None

    @cached_property
    def encoded(self) -> Mapping[str, StoredTensor]:
        """The parts last as long as this tensor, so an uploader knows them again. A copy reads, to avoid a cycle."""
        copy = replace(self)
        return self._parts(codes=copy._read_codes, groups=copy._read_groups, row_scales=copy._read_row_scales)

    @property
    def is_coarse(self) -> bool:  # type: ignore[override]
        return self.quantisation is not None or FLOAT_BYTES.get(self.stored) == 1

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

    @property
    def runs(self) -> Sequence[FileTensor]:
        """The plain views that this tensor is a stack of."""
        return (self,)

    def has_whole(self, elements: int) -> bool:
        """Whether this is a matrix whose rows are made of whole stored blocks of so many elements."""
        if len(self.shape) != 2 or self.strides[1] != 1:
            return False
        return not any(count % elements for run in self.runs for count in (run.first, run.strides[0], run.shape[1]))

    def rows(self, start: int, stop: int) -> FileTensor:
        """tensor[start:stop]."""
        return self._cut(0, start, stop)

    def columns(self, start: int, stop: int) -> FileTensor:
        """tensor[:, start:stop]."""
        return self._cut(1, start, stop)

    def split(self, parts: int | Sequence[int], axis: int = 0) -> list[FileTensor]:
        """Runs of an axis: so many equal ones, or one for each of these lengths."""
        lengths = [self.shape[axis] // parts] * parts if isinstance(parts, int) else parts
        if sum(lengths) != self.shape[axis]:
            raise ValueError(f"{self.key} has shape {self.shape}, which does not split into {parts}")
        return [self._cut(axis, start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]

    def swapped_halves(self) -> FileTensor:
        """The second half of the rows, and then the first."""
        self.split(2)
        return _SwappedTensor(**{field.name: getattr(self, field.name) for field in fields(self)})

    def transposed(self) -> FileTensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def read_into(self, out: NDArray[Any]) -> None:
        suits = out.dtype == self.dtype or (self.rounds and out.dtype == np.float32)
        if not suits or out.size != self.size or not out.flags.c_contiguous:
            raise ValueError(f"{self.key} needs a contiguous buffer of {self.size} {self.dtype}")
        run = out.reshape(-1) if self.is_contiguous else np.empty(self.span, out.dtype)
        with self.file.opened() as stream:
            self._fill(stream, self.first, run)
        if not self.is_contiguous:
            strides = [step * run.itemsize for step in self.strides]
            out.reshape(self.shape)[...] = np.ndarray(self.shape, run.dtype, run.view(np.uint8), strides=strides)

    def read_blocks(self) -> NDArray[np.uint8]:
        if self.block_type is None:
            return super().read_blocks()
        kind = self._type
        raw = self.read_bytes(kind.block_elements, kind.block_bytes)
        return kind.as_kept(raw, self._first_blocks).reshape(-1)

    def read_bytes(self, elements: int, nbytes: int) -> NDArray[np.uint8]:
        """A matrix's rows as they are stored, in blocks of `nbytes` for so many `elements`. See `has_whole`."""
        if not self.has_whole(elements):
            raise TypeError(f"{self.key} is cut through its blocks")
        parts = []
        for run in self.runs:
            start, span, step, width = (
                count // elements * nbytes for count in (run.first, run.span, run.strides[0], run.shape[1])
            )
            raw = np.empty(span, np.uint8)
            with self.file.opened() as stream:
                stream.seek(self.offset + start)
                self.file.read_exactly(stream, raw)
            parts.append(np.ndarray((run.shape[0], width), np.uint8, raw, strides=(step, 1)))
        return np.concatenate(parts) if parts[1:] else np.ascontiguousarray(parts[0])

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        """The exact values, so float32 if the tensor `rounds`. Only these rows are read."""
        if not self.is_contiguous:
            return np.asarray(self.exact().read()[rows])
        distinct, places = np.unique(rows, return_inverse=True)
        if distinct.size and not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"{self.key} has {self.shape[0]} rows")
        table = np.empty((distinct.size, self.shape[1]), self.exact().dtype)
        with self.file.opened() as stream:
            for row, out in zip(distinct.tolist(), table, strict=True):
                self._fill(stream, self.first + row * self.shape[1], out)
        return np.asarray(table[places.reshape(np.shape(rows))])

    @property
    def _type(self) -> StorageType:
        return self.quantisation or float_type(self.stored)

    @property
    def _first_blocks(self) -> NDArray[np.integer[Any]]:
        """The block that each row starts in."""
        firsts = np.concatenate([run.first + run.strides[0] * np.arange(run.shape[0]) for run in self.runs])
        return firsts // self._type.block_elements

    def _read_codes(self, out: NDArray[Any]) -> None:
        kind = self._type
        if not self.is_contiguous:
            out[...] = self.read_bytes(kind.block_elements, kind.block_bytes).reshape(-1)
            return
        with self.file.opened() as stream:
            stream.seek(self.offset + self.first // kind.block_elements * kind.block_bytes)
            self.file.read_exactly(stream, out)

    def _read_groups(self, out: NDArray[Any]) -> None:
        rows = self._first_blocks
        out[...] = self._type.groups(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()].reshape(-1)

    def _read_row_scales(self, out: NDArray[Any]) -> None:
        out[...] = self._type.row_scales(self._first_blocks)

    def _cut(self, axis: int, start: int, stop: int) -> FileTensor:
        if not 0 <= start <= stop <= self.shape[axis]:
            raise ValueError(f"{self.key} has shape {self.shape}, and no run {start}:{stop} along axis {axis}")
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, first=self.first + start * self.strides[axis])

    def _fill(self, stream: io.FileIO, start: int, out: NDArray[Any]) -> None:
        """Read the elements from `start` on into the flat array `out`."""
        kind = self._type
        if not kind.is_encoded:
            stream.seek(self.offset + start * kind.block_bytes)
            self.file.read_exactly(stream, out)
            return
        for done in range(0, out.size, _CONVERTED_AT_ONCE):
            part = out[done : done + _CONVERTED_AT_ONCE]
            block, skipped = divmod(start + done, kind.block_elements)
            raw = np.empty(math.ceil((skipped + part.size) / kind.block_elements) * kind.block_bytes, np.uint8)
            stream.seek(self.offset + block * kind.block_bytes)
            self.file.read_exactly(stream, raw)
            with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
                values = kind.decode(raw, block, out.dtype)
            try:
                with np.errstate(all="ignore", over="raise" if kind.rounds else "ignore"):
                    part[...] = values[skipped : skipped + part.size]
            except FloatingPointError:  # GGUF's scales lie among its codes, so its header gives no warning
                raise ModelError(
                    f"{self.file.path.name}: {self.key[:100]!a} holds numbers too large for {out.dtype}. "
                    "Pass --precision f32, or download the file again."
                ) from None


class _SwappedTensor(FileTensor):
    """The view that its fields describe, with the halves of its rows exchanged."""

    @property
    def is_contiguous(self) -> bool:
        return False

    @property
    def runs(self) -> Sequence[FileTensor]:
        return self.swapped_halves().split(2)[::-1]

    def swapped_halves(self) -> FileTensor:
        return FileTensor(**{field.name: getattr(self, field.name) for field in fields(self)})

    def transposed(self) -> FileTensor:
        raise TypeError(f"{self.key} has swapped halves, and cannot be transposed")

    def read_into(self, out: NDArray[Any]) -> None:
        for run, part in zip(self.runs, out.reshape(2, -1), strict=True):
            run.read_into(part)

    def _cut(self, axis: int, start: int, stop: int) -> FileTensor:
        half = self.shape[0] // 2
        if axis or (start, stop) == (0, self.shape[0]):
            return super()._cut(axis, start, stop)
        return self.runs[1].rows(start - half, stop - half) if start >= half else self.runs[0].rows(start, stop)


class TensorFile(ABC):
    """A file of tensors. Opening it reads and checks their index, and none of their data."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metadata: dict[str, str] = {}
        self.numbers: dict[str, float] = {}  # the numbers in the metadata, which only GGUF has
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
