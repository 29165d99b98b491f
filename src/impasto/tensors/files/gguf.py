"""Reads GGUF files. The gguf package widens the quantised types; its own reader maps the file and trusts its counts."""

import math
import struct
from functools import cache, partial
from typing import Any, BinaryIO

import numpy as np

from impasto.errors import ModelError
from impasto.graph.encoding import gguf_encoding
from impasto.tensors.files.storage_types import ITEM_BYTES, ConvertedType, StorageType
from impasto.tensors.files.tensor_file import MAX_AXES, FileTensor, TensorFile, is_shape

MAX_HEADER_BYTES = 100_000_000
MAX_VALUES = 1_000_000  # in the metadata, counting each text in a list: a language model lists its vocabulary
MAX_NESTING = 8

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9
_DEFAULT_ALIGNMENT = 32
# ComfyUI-GGUF reshapes a tensor whose rows do not hold whole blocks, and records its shape under this prefix.
_TRUE_SHAPE = "comfy.gguf.orig_shape."


class GgufFile(TensorFile):
    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        header = _Header(stream, self.size)
        try:
            return self._tensors(header)
        except EOFError:
            raise self._truncated(header.position) from None
        except _HeaderError as error:
            raise self._damaged(f"its header {error}") from None

    def _tensors(self, header: "_Header") -> dict[str, FileTensor]:
        _, version = header.numbers("4sI")
        if version not in (2, 3):
            raise ModelError(
                f"{self.path.name} is GGUF version {version}; only little-endian 2 and 3 are supported. "
                "Convert the model again, or use its .safetensors version."
            )
        tensor_count, value_count = header.numbers("QQ")
        self._check_count(tensor_count)
        values = {header.text(): header.value(*header.numbers("I")) for _ in range(value_count)}
        self.metadata = {key: value for key, value in values.items() if isinstance(value, str)}
        self.numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise _HeaderError("has an alignment that makes no sense")

        tensors, spans = {}, []
        for _ in range(tensor_count):
            key, (axes,) = header.text(), header.numbers("I")
            if axes > MAX_AXES or key in tensors:
                raise self._senseless(key)
            shape = header.numbers(f"{axes}Q")[::-1]
            type_number, offset = header.numbers("IQ")
            stored, encoding = _tensor_type(type_number)
            elements, size = (encoding.block_elements, encoding.block_bytes) if encoding else (1, 0)
            if not is_shape(shape) or math.prod(shape[-1:]) % elements:
                raise self._senseless(key)
            true_shape = values.get(_TRUE_SHAPE + key, shape)
            if not (isinstance(true_shape, tuple) and is_shape(true_shape)) or math.prod(true_shape) != math.prod(
                shape
            ):
                raise self._senseless(key)
            tensors[key] = FileTensor(self, key, stored, true_shape, offset, quantisation=encoding)
            spans.append((offset, offset + math.prod(shape) // elements * ITEM_BYTES.get(stored, size)))
        start = header.position + -header.position % alignment
        if tensors:
            self._check_spans(start, spans)
        for tensor in tensors.values():
            tensor.offset += start
        return tensors


@cache
def _tensor_type(number: int) -> tuple[str, StorageType | None]:
    """A GGUF type's name and, if it is quantised in a way that can be widened, how."""
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        return f"GGUF type {number}", None
    if kind.name in ITEM_BYTES:
        return kind.name, None
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    widen = partial(gguf.dequantize, qtype=kind)
    try:
        widen(np.zeros(size, np.uint8))
    except NotImplementedError:
        return kind.name, None
    # Rounding to float16 loses far less than the quantising did, and takes half the memory of float32.
    return kind.name, ConvertedType(np.float16, size, elements, widen, gguf_encoding(kind.name))


class _HeaderError(Exception):
    pass


class _Header:
    """Reads the header's fields in turn, within the limits."""

    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._stream, self._file_size = stream, file_size
        self.position = self._values = 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self._bytes(*self.numbers("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> object:
        """The next value of the metadata. Lists are passed over, unless they could be shapes."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise _HeaderError(f"has more values than the limit of {MAX_VALUES:,}")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _TEXT:
            return self.text()
        if kind != _LIST:
            raise _HeaderError("has a value of an unknown type")
        if depth == MAX_NESTING:
            raise _HeaderError(f"is nested deeper than the limit of {MAX_NESTING}")
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS and count <= MAX_AXES:
            return self.numbers(f"{count}{_NUMBERS[kind]}")
        if kind in _NUMBERS:
            self._bytes(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        else:
            for _ in range(count):
                self.value(kind, depth + 1)
        return None

    def _bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise _HeaderError(f"claims {self.position:,} bytes and the limit is {MAX_HEADER_BYTES:,}")
        if self.position > self._file_size or len(data := self._stream.read(count)) < count:
            raise EOFError
        return data
