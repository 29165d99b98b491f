"""Reads .safetensors files. The safetensors package maps the file, and mapped pages count as our memory; this does not.

No handle is kept: each read opens the file, so threads share nothing and Windows users can still move the file.
"""

from __future__ import annotations

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.graph.tensors import StoredTensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_TENSORS = 100_000  # SDXL has 2,515
MAX_AXES = 8

FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1}
_ITEM_BYTES = {"BOOL": 1, **{f"{sign}{8 * size}": size for sign in "IU" for size in (1, 2, 4, 8)}, **FLOAT_BYTES}
_CONVERTED_AT_ONCE = 1 << 20  # elements


@cache
def _dtypes(stored: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The type in the file, and the type that it is read as. Both kinds of float8 fit float16 exactly."""
    if stored in ("F64", "F32", "F16"):
        return np.dtype(f"<f{FLOAT_BYTES[stored]}"), np.dtype(np.float16 if stored == "F16" else np.float32)
    import ml_dtypes

    if stored == "BF16":
        return np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.bfloat16)
    return np.dtype({"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}[stored]), np.dtype("f2")


@dataclass(eq=False)
class FileTensor(StoredTensor):
    """A run of a file's bytes. Only tensors whose `stored` type is in FLOAT_BYTES can be read."""

    file: SafetensorsFile
    key: str  # the name in the file
    stored: str
    shape: tuple[int, ...]
    offset: int
    is_transposed: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return _dtypes(self.stored)[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def split(self, parts: int) -> list[FileTensor]:
        """Equal runs of the first axis."""
        shape = (self.shape[0] // parts, *self.shape[1:])
        step = math.prod(shape) * _ITEM_BYTES.get(self.stored, 0)
        return [replace(self, shape=shape, offset=self.offset + index * step) for index in range(parts)]

    def transposed(self) -> FileTensor:
        return replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def read_into(self, out: NDArray[Any]) -> None:
        if (out.dtype, out.size) != (self.dtype, self.size) or not out.flags.c_contiguous:
            raise ValueError(f"{self.key} needs a contiguous buffer of {self.size} {self.dtype}")
        if self.is_transposed:
            out.reshape(self.shape)[...] = self.transposed().read().T
            return
        with self.file.opened() as stream:
            self._fill(stream, 0, out.reshape(-1))

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        if self.is_transposed:
            return super().read_rows(rows)
        distinct, places = np.unique(rows, return_inverse=True)
        if distinct.size and not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"{self.key} has {self.shape[0]} rows")
        table = np.empty((distinct.size, self.shape[1]), self.dtype)
        with self.file.opened() as stream:
            for row, out in zip(distinct.tolist(), table, strict=True):
                self._fill(stream, row * self.shape[1], out)
        return np.asarray(table[places.reshape(np.shape(rows))])

    def _fill(self, stream: io.FileIO, start: int, out: NDArray[Any]) -> None:
        """Elements from `start` on, into the flat array `out`."""
        in_file = _dtypes(self.stored)[0]
        stream.seek(self.offset + start * in_file.itemsize)
        if in_file == out.dtype:
            self.file.read_exactly(stream, out)
            return
        for first in range(0, out.size, _CONVERTED_AT_ONCE):
            part = out[first : first + _CONVERTED_AT_ONCE]
            raw = np.empty(part.size, in_file)
            self.file.read_exactly(stream, raw)
            with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
                part[...] = raw


class SafetensorsFile:
    """A file's header, checked. Tensors may be misaligned or empty, and bytes that no tensor claims are allowed."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            with self.path.open("rb") as stream:
                status = os.fstat(stream.fileno())
                self.size, self._modified = status.st_size, status.st_mtime_ns
                length = self._header_length(stream.read(512))
                stream.seek(8)
                text = stream.read(length)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
        try:
            header = json.loads(text.decode())
        except (ValueError, RecursionError) as error:
            raise self._damaged("its header is not JSON") from error
        metadata = header.pop("__metadata__", None)
        pairs = metadata.items() if isinstance(metadata, dict) else ()
        self.metadata = {key: value for key, value in pairs if isinstance(value, str)}
        if len(header) > MAX_TENSORS:
            raise ModelError(f"{self.path.name} holds {len(header):,} tensors; the limit is {MAX_TENSORS:,}.")
        self.tensors = {key: self._tensor(key, entry, 8 + length) for key, entry in header.items()}
        spans = sorted(entry["data_offsets"] for entry in header.values())
        if any(after[0] < before[1] for before, after in pairwise(span for span in spans if span[0] < span[1])):
            raise self._damaged("two tensors overlap")
        if (needed := 8 + length + max((end for _, end in spans), default=0)) > self.size:
            raise self._truncated(needed)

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

    def _header_length(self, start: bytes) -> int:
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or not 2 <= length < 1 << 32:
            raise ModelError(f"{self.path.name} {_what_it_is(start)}")
        if length > MAX_HEADER_BYTES:
            raise self._damaged(f"its header claims {length:,} bytes and the limit is {MAX_HEADER_BYTES:,}")
        if 8 + length > self.size:
            raise self._truncated(8 + length)
        return length

    def _tensor(self, key: str, entry: Any, start: int) -> FileTensor:
        match entry:
            case {"dtype": str(stored), "shape": list(shape), "data_offsets": [begin, end]} if (
                len(shape) <= MAX_AXES
                and all(type(number) is int and 0 <= number < 1 << 48 for number in (*shape, begin, end))
                and begin <= end
                and (stored not in _ITEM_BYTES or end - begin == math.prod(shape) * _ITEM_BYTES[stored])
            ):
                return FileTensor(self, key, stored, tuple(shape), start + begin)
        raise self._damaged(f"the entry for {key[:100]!a} makes no sense")

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.path.name} is damaged: {how}. Download it again.")

    def _truncated(self, needed: int) -> ModelError:
        return ModelError(
            f"{self.path.name} is truncated: it has {self.size:,} bytes and needs {needed:,}. Download it again."
        )

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was opened. Load the model again.")


def _what_it_is(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if text.startswith((b"<", b'{"')):
        return "is a web page or other text, not a model. Download it again from the direct link, logged in if need be."
    if start.startswith(b"GGUF"):
        return "is a GGUF file, which is not supported yet. Use the model's .safetensors version."
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "is a pickle (.ckpt, .pt, .bin) or an archive, not supported yet. Use the model's .safetensors version."
    if len(start) < 10:
        return f"is truncated: it has {len(start)} bytes. Download it again."
    return "is not a .safetensors file. Check the name, or download it again."
