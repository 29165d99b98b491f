"""Reads what `torch.save` writes (.ckpt, .pt): a zip of one pickle and, uncompressed, the storages it refers to."""

import io
import struct
import zlib
from typing import TYPE_CHECKING, BinaryIO

from impasto.errors import ModelError
from impasto.tensors.files.pickles import PickleError, read_pickle
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.files.torch_file import MAX_PICKLE_BYTES, TorchFile

if TYPE_CHECKING:
    from zipfile import ZipInfo

MAX_DIRECTORY_BYTES = 16_000_000  # the zip's list of members

_MEMBER_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the two fields before the data


class TorchZipFile(TorchFile):
    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        members = self._members(stream)
        if "data.pkl" not in members:
            raise ModelError(f"{self.path.name} is a zip archive, not a PyTorch file. Unpack it first.")
        if "byteorder" in members and self._contents(stream, members["byteorder"], "byte order", 100) != b"little":
            raise self._big_endian()

        def find(storage: str) -> tuple[int, int] | None:
            member = members.get(f"data/{storage}")
            return (self._start(stream, member), member.file_size) if member else None

        try:
            pickle = self._contents(stream, members["data.pkl"], "pickle", MAX_PICKLE_BYTES)
            return self._tensors(read_pickle(pickle), find)
        except PickleError as error:
            raise self._damaged(f"its pickle {error}") from error

    def _members(self, stream: BinaryIO) -> dict[str, "ZipInfo"]:
        """The archive's members by name within its top folder, which is called what the file was first called."""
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
