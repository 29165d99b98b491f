"""The envelope of every stored file: JSON that names its kind and version and carries a checksum of its body."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NewType, TypeVar

from impasto._files import write_atomically
from impasto._staging import patiently
from impasto.errors import EngineError

if TYPE_CHECKING:
    from cattrs import Converter

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 8 << 20  # an SDXL engine takes some tens of kilobytes

Positive = NewType("Positive", int)  # a field of this type has to be a whole number above zero
T = TypeVar("T")


class UnreadableRecordError(EngineError):
    """A stored file that cannot be used. The message continues a sentence that starts with the file's name."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy  # set only if making the file again would not help


def digest(value: object) -> str:
    """The SHA-256 of a JSON value. It does not depend on the text's layout, so a file survives new line endings."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_record(path: Path, kind: str, body: object) -> None:
    record = {"format": f"impasto-{kind}", "version": FORMAT_VERSION, "sha256": digest(body), "body": body}
    data = json.dumps(record).encode() + b"\n"
    if len(data) > MAX_RECORD_BYTES:
        raise EngineError(f"Cannot write {path}: it would be larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
    write_atomically(path, data)


def read_record(path: Path, kind: str, decode: Callable[[object], T]) -> T:
    """Check a file's envelope, and return what `decode` makes of its body.

    Raises FileNotFoundError if there is no such file, and UnreadableRecordError for all else that is wrong.
    """
    try:
        with patiently(lambda: path.open("rb")) as file:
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
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UnreadableRecordError("is damaged (a field is missing or not valid)") from None


def structure(value: object, schema: type[T]) -> T:
    """Turn parsed JSON into an instance of `schema`, a dataclass. A decoder for `read_record` starts with this."""
    return _converter().structure(value, schema)


def positive(value: object) -> Positive:
    if type(value) is not int or value < 1:
        raise ValueError("expected a positive whole number")
    return Positive(value)


@cache
def _converter() -> "Converter":
    from cattrs import Converter  # slow to import, and a job without engines reads no record

    converter = Converter(detailed_validation=False)
    for kind in (str, int, float, bool):
        converter.register_structure_hook(kind, _exactly)
    converter.register_structure_hook(Positive, lambda value, _: positive(value))
    return converter


def _exactly(value: object, kind: type[T]) -> T:
    """Refuse a value of another type, which cattrs would convert: None to "None", for example."""
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value
