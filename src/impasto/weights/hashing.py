"""The short hash by which A1111 and Civitai know a checkpoint."""

import hashlib
import json
import re
from contextlib import suppress

from impasto._files import home, write_atomically
from impasto.weights.checkpoint import Checkpoint

_FORMAT = 1
_BLOCK_BYTES = 1 << 20


def model_hash(checkpoint: Checkpoint) -> str | None:
    """The first ten hex digits of a single file's SHA-256; None for a folder, or a file that can no longer be read.

    The first call reads the whole file, without the GIL. The result is kept until the file's size or time changes.
    """
    try:
        path = checkpoint.path.resolve()
        if not path.is_file():
            return None
        status = path.stat()
        stamp = {"format": _FORMAT, "size": status.st_size, "mtime_ns": status.st_mtime_ns}
        record = home() / "hashes" / f"{hashlib.sha256(bytes(path)).hexdigest()[:20]}.json"
        with suppress(OSError, ValueError, LookupError, TypeError):
            kept = json.loads(record.read_bytes())
            if all(kept[key] == value for key, value in stamp.items()) and re.fullmatch("[0-9a-f]{64}", kept["sha256"]):
                return str(kept["sha256"][:10])
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError:
        return None
    with suppress(OSError):  # an unwritable cache only costs time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, json.dumps({**stamp, "sha256": digest.hexdigest()}).encode())
    return digest.hexdigest()[:10]
