"""The short hashes by which A1111 and Civitai know a checkpoint or a LoRA."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from impasto._files import home, write_atomically
from impasto.weights.checkpoint import Checkpoint

_FORMAT = 1
_BLOCK_BYTES = 1 << 20


def model_hash(checkpoint: Checkpoint) -> str | None:
    """The first ten hex digits of a single file's SHA-256; None for a folder, or a file that can no longer be read."""
    return _sha256(checkpoint.path, 10, with_header=True)


def lora_hash(path: Path) -> str | None:
    """Twelve digits. A safetensors file's header is left out, so that editing its metadata keeps the hash."""
    return _sha256(path, 12, with_header=False)


def _sha256(path: Path, digits: int, *, with_header: bool) -> str | None:
    """The first call reads the whole file, without the GIL. The result is kept until its size or time changes."""
    try:
        path = path.resolve()
        if not path.is_file():
            return None
        status = path.stat()
        stamp = {"format": _FORMAT, "size": status.st_size, "mtime_ns": status.st_mtime_ns}
        record = (
            home() / "hashes" / f"{hashlib.sha256(bytes(path)).hexdigest()[:20]}{'' if with_header else '.data'}.json"
        )
        with suppress(OSError, ValueError, LookupError, TypeError):
            kept = json.loads(record.read_bytes())
            if all(kept[key] == value for key, value in stamp.items()) and re.fullmatch("[0-9a-f]{64}", kept["sha256"]):
                return str(kept["sha256"][:digits])
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as stream:
            start = stream.read(9)
            skips = not with_header and start[8:] == b"{"
            stream.seek(min(8 + int.from_bytes(start[:8], "little"), status.st_size) if skips else 0)
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError:
        return None
    with suppress(OSError):  # an unwritable cache only costs time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, json.dumps({**stamp, "sha256": digest.hexdigest()}).encode())
    return digest.hexdigest()[:digits]
