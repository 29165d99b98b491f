"""The envelope of every stored file: JSON that names its kind and version and carries a checksum of its body."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from impasto._files import write_atomically
from impasto.errors import EngineError
from impasto.graph.signature import Signature

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 8 << 20  # an SDXL engine takes some tens of kilobytes

T = TypeVar("T")


class UnreadableRecordError(EngineError):
    """The message continues a sentence that starts with the file's name."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy  # where making the file again is not the way out


def digest(value: object) -> str:
    """Of the JSON value and not of its text, so a file survives a change of line endings."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_record(path: Path, kind: str, body: object) -> None:
    record = {"format": f"impasto-{kind}", "version": FORMAT_VERSION, "sha256": digest(body), "body": body}
    data = json.dumps(record).encode() + b"\n"
    if len(data) > MAX_RECORD_BYTES:
        raise EngineError(f"Cannot write {path}: it would be larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
    write_atomically(path, data)


def read_record(path: Path, kind: str, decode: Callable[[Any], T]) -> T:
    """Raises FileNotFoundError if there is no such file, and UnreadableRecordError for all else that is wrong."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECORD_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(path) from None
    except OSError as error:
        raise UnreadableRecordError(f"cannot be read ({error.strerror})", "Check its permissions.") from None
    if len(data) > MAX_RECORD_BYTES:
        raise UnreadableRecordError(f"is damaged (larger than the limit of {MAX_RECORD_BYTES >> 20} MiB)")
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        raise UnreadableRecordError("is damaged (cut short, or not JSON)") from None
    if not isinstance(record, dict) or record.get("format") != f"impasto-{kind}":
        raise UnreadableRecordError(f"is damaged (not an Impasto {kind} file)")
    try:
        if positive(record["version"]) > FORMAT_VERSION:
            raise UnreadableRecordError(
                f"has format version {record['version']}, and this release reads up to {FORMAT_VERSION}",
                "Upgrade Impasto, or delete the file.",
            )
        if record["sha256"] != digest(record["body"]):
            raise UnreadableRecordError("is damaged (its checksum does not match)")
        return decode(record["body"])
    except (LookupError, TypeError, ValueError, RecursionError):
        raise UnreadableRecordError("is damaged (a field is missing or not valid)") from None


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}")
    return value


def positive(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("expected a positive whole number")
    return value


def decode_signature(family: object, size: object) -> Signature:
    return Signature(typed(family, str), tuple(map(positive, typed(size, list))))
