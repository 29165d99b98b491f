"""Reads what `torch.save` writes (.ckpt, .pt): a zip of one pickle and, uncompressed, the storages it refers to."""

import io
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

from impasto.errors import ModelError
from impasto.weights.pickles import MAX_KEY_LENGTH, MAX_NESTING, Name, Object, PickleError, Reference, read_pickle
from impasto.weights.tensor_file import ITEM_BYTES, MAX_TENSORS, FileTensor, TensorFile, are_counts, is_shape

if TYPE_CHECKING:
    from zipfile import ZipInfo

MAX_PICKLE_BYTES = 16_000_000  # a tensor takes about 200
MAX_DIRECTORY_BYTES = 16_000_000  # the zip's list of members

_TYPES = {
    **{"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"},
    **{"LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8", "ByteStorage": "U8"},
    **{"BoolStorage": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_WRAPPERS = ("state_dict", "params_ema", "params")  # where trainers put the weights, beside their own records
_PLAIN, _TYPED = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the two fields before the data


class TorchZipFile(TensorFile):
    """Tensors in nested dicts are named `outer/inner`. All else in the pickle is passed over."""

    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        members = self._members(stream)
        if "data.pkl" not in members:
            raise ModelError(f"{self.path.name} is a zip archive, not a PyTorch file. Unpack it first.")
        if "byteorder" in members and self._contents(stream, members["byteorder"], "byte order", 100) != b"little":
            raise ModelError(f"{self.path.name} is big-endian, which is not supported. Use its .safetensors version.")
        try:
            found = _weights(read_pickle(self._contents(stream, members["data.pkl"], "pickle", MAX_PICKLE_BYTES)))
        except PickleError as error:
            raise self._damaged(f"its pickle {error}") from error
        self._check_count(len(found))
        return {key: self._tensor(key, call, stream, members) for key, call in found.items()}

    def _members(self, stream: BinaryIO) -> dict[str, "ZipInfo"]:
        """By their names within the top folder, which is called what the file was first called."""
        import zipfile

        try:
            with zipfile.ZipFile(_ShortReads(stream)) as archive:
                return {member.filename.partition("/")[2]: member for member in archive.infolist()}
        except _LongReadError:
            raise self._damaged(f"its list of contents is over the limit of {MAX_DIRECTORY_BYTES:,} bytes") from None
        except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, struct.error) as error:
            raise ModelError(
                f"{self.path.name} is truncated or damaged: the list of contents at its end cannot be read. "
                "Download it again."
            ) from error

    def _start(self, stream: BinaryIO, member: "ZipInfo") -> int:
        """Where a member's data is in the file."""
        if member.compress_type or member.flag_bits & 1:
            raise ModelError(
                f"{self.path.name} was packed again with compression or a password, which is not supported. "
                "Use the file as PyTorch saved it, or its .safetensors version."
            )
        if 0 <= member.header_offset <= self.size - _MEMBER_HEADER.size:
            stream.seek(member.header_offset)
            header = stream.read(_MEMBER_HEADER.size).ljust(_MEMBER_HEADER.size)
            signature, name_bytes, extra_bytes = _MEMBER_HEADER.unpack(header)
            start: int = member.header_offset + _MEMBER_HEADER.size + name_bytes + extra_bytes
            if signature == b"PK\x03\x04" and start + member.file_size <= self.size:
                return start
        raise self._senseless(member.filename)

    def _contents(self, stream: BinaryIO, member: "ZipInfo", what: str, limit: int) -> bytes:
        if member.file_size > limit:
            raise self._damaged(f"its {what} claims {member.file_size:,} bytes and the limit is {limit:,}")
        stream.seek(self._start(stream, member))
        data = stream.read(member.file_size)
        if member.CRC not in (0, zlib.crc32(data)):  # PyTorch can be told to leave checksums out
            raise self._damaged(f"its {what} does not match its checksum")
        return data

    def _tensor(self, key: str, call: Object, stream: BinaryIO, members: dict[str, "ZipInfo"]) -> FileTensor:
        match call.arguments:
            case (Reference(("storage", Name(kind), str(storage), _, _)), first, tuple(shape), tuple(strides), *rest):
                member = members.get(f"data/{storage[:100]}")
            case _:
                raise self._senseless(key)
        match call.maker == _TYPED, rest:  # one more argument would mark a view as negated or conjugated
            case (False, [_, _]) | (True, [_, _, Name()]):
                kind = (rest[2].text if rest[2:] else kind)[-100:].rpartition(".")[2]
            case _:
                raise self._senseless(key)
        if not (member and is_shape(shape) and len(strides) == len(shape) and are_counts(first, *strides)):
            raise self._senseless(key)
        tensor = FileTensor(self, key, _TYPES.get(kind, kind), shape, self._start(stream, member), first, strides)
        item_bytes = ITEM_BYTES.get(tensor.stored, 1)
        # A stride of zero repeats elements, so a view can be far larger than its storage.
        if tensor.size and ((first + tensor.span) * item_bytes > member.file_size or tensor.size > self.size):
            raise self._senseless(key)
        return tensor


def _weights(root: Any) -> dict[str, Object]:
    top = root.items if isinstance(root, Object) else {}
    for candidate in (*map(top.get, _WRAPPERS), root):
        if found := dict(islice(_tensors_in(candidate, "", set(), 0), MAX_TENSORS + 1)):
            return found
    return {}


def _tensors_in(value: Any, prefix: str, seen: set[Object], depth: int) -> Iterator[tuple[str, Object]]:
    match value:
        case Object("torch.nn.modules.container.ParameterDict", state=Object(items={"_parameters": parameters})):
            value = parameters
    if not isinstance(value, Object) or value in seen or len(prefix) > MAX_KEY_LENGTH:
        return
    if depth == MAX_NESTING:
        raise PickleError(f"is nested deeper than the limit of {MAX_NESTING}")
    seen.add(value)
    for key, item in value.items.items():
        if call := _tensor_call(item):
            yield prefix + key, call
        else:
            yield from _tensors_in(item, f"{prefix}{key}/", seen, depth + 1)


def _tensor_call(value: Any) -> Object | None:
    match value:
        case Object(maker, (tensor, *_)) if maker in _PARAMETERS:
            value = tensor
        case Object("torch._tensor._rebuild_from_type_v2", (Name(maker), _, arguments, _)):  # it had attributes
            value = Object(maker, arguments)
    return value if isinstance(value, Object) and value.maker in (_PLAIN, _TYPED) else None


class _LongReadError(Exception):
    pass


class _ShortReads(io.RawIOBase):
    """`zipfile` reads the list of members whole, however long the file says that it is."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1, /) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise _LongReadError
        return self._stream.read(size)
