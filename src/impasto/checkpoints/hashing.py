"""The short hashes by which A1111 and Civitai know each kind of model."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from impasto._files import home, write_atomically

_FORMAT = 1
_BLOCK_BYTES = 1 << 20
_SAMPLE_START, _SAMPLE_BYTES = 1 << 20, 1 << 16


def model_hash(path: Path) -> str | None:
    """The first ten hex digits of a single file's SHA-256; None for a folder, or a file that can no longer be read."""
    return _sha256(path, 10, with_header=True)


def lora_hash(path: Path) -> str | None:
    """A LoRA's twelve-digit hash. A safetensors header is left out, so that editing the metadata keeps the hash."""
    return _sha256(path, 12, with_header=False)


def embedding_hash(path: Path) -> str | None:
    return _sha256(path, 12, with_header=True)


def controlnet_hash(path: Path) -> str | None:
    """A ControlNet's eight-digit hash, of 64 KiB of the file. A1111's extension still uses this older kind."""
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(_SAMPLE_START)
        return hashlib.sha256(stream.read(_SAMPLE_BYTES)).hexdigest()[:8]
    return None


def has_hash(path: Path, digest: str) -> bool:
    """Whether a file has this hash. One of eight digits is of the older kind, which A1111 once gave checkpoints too."""
    own = controlnet_hash(path) if len(digest) == 8 else _sha256(path, len(digest), with_header=True)
    return own == digest.lower()


def known_sha256(path: Path) -> str | None:
    """The file's whole SHA-256, if `model_hash` has cached it. The file itself is not read."""
    with suppress(OSError):
        return _cached_digest(*_cache_entry(path, with_header=True))
    return None


def _sha256(path: Path, digits: int, *, with_header: bool) -> str | None:
    """The first digits of a file's SHA-256, which is cached until the file's size or time changes.

    The first call reads the whole file, without holding the GIL.
    """
    try:
        if not path.is_file():
            return None
        record, stamp = _cache_entry(path, with_header=with_header)
        if cached := _cached_digest(record, stamp):
            return cached[:digits]
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as stream:
            start = stream.read(9)
            skips = not with_header and start[8:] == b"{"
            stream.seek(min(8 + int.from_bytes(start[:8], "little"), stamp["size"]) if skips else 0)
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError:
        return None
    with suppress(OSError):  # an unwritable cache only costs time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, json.dumps({**stamp, "sha256": digest.hexdigest()}).encode())
    return digest.hexdigest()[:digits]


def _cache_entry(path: Path, *, with_header: bool) -> tuple[Path, dict[str, int]]:
    """The path of a file's cached hash, and the fields that the cache entry must have to be valid."""
    status, name = path.stat(), hashlib.sha256(bytes(path.resolve())).hexdigest()[:20]
    stamp = {"format": _FORMAT, "size": status.st_size, "mtime_ns": status.st_mtime_ns}
    return home() / "hashes" / f"{name}{'' if with_header else '.data'}.json", stamp


def _cached_digest(record: Path, stamp: dict[str, int]) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        cached = json.loads(record.read_bytes())
        if all(cached[key] == value for key, value in stamp.items()) and re.fullmatch("[0-9a-f]{64}", cached["sha256"]):
            return str(cached["sha256"])
    return None
