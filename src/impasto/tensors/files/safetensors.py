"""Reads .safetensors files. The safetensors package would map the file."""

import json
import math
from typing import Any, BinaryIO

from impasto.errors import ModelError
from impasto.tensors.files.other_files import what_it_is
from impasto.tensors.files.storage_types import ITEM_BYTES
from impasto.tensors.files.tensor_file import FileTensor, TensorFile, are_counts, is_shape

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class SafetensorsFile(TensorFile):
    """A safetensors file. Tensors may be misaligned or empty, and bytes that no tensor claims are allowed."""

    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        length = self._header_length(stream.read(512))
        stream.seek(8)
        try:
            header = json.loads(stream.read(length).decode())
        except (ValueError, RecursionError) as error:
            raise self._damaged("its header is not JSON") from error
        metadata = header.pop("__metadata__", None)
        pairs = metadata.items() if isinstance(metadata, dict) else ()
        self.metadata = {key: value for key, value in pairs if isinstance(value, str)}
        self._check_count(len(header))
        tensors = {key: self._tensor(key, entry, 8 + length) for key, entry in header.items()}
        self._check_spans(8 + length, (entry["data_offsets"] for entry in header.values()))
        return tensors

    def _header_length(self, start: bytes) -> int:
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or not 2 <= length < 1 << 32:
            raise ModelError(f"{self.path.name} {what_it_is(self.path, start)}")
        if length > MAX_HEADER_BYTES:
            raise self._damaged(f"its header claims {length:,} bytes and the limit is {MAX_HEADER_BYTES:,}")
        if 8 + length > self.size:
            raise self._truncated(8 + length)
        return length

    def _tensor(self, key: str, entry: Any, start: int) -> FileTensor:
        match entry:
            case {"dtype": str(stored), "shape": list(shape), "data_offsets": [begin, end]} if (
                is_shape(shape)
                and are_counts(begin, end)
                and begin <= end
                and (stored not in ITEM_BYTES or end - begin == math.prod(shape) * ITEM_BYTES[stored])
            ):
                return FileTensor(self, key, stored, tuple(shape), start + begin)
        raise self._senseless(key)
