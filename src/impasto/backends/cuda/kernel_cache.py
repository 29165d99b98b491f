"""Compiled kernels and library plans on disk. Each has a checksum: loading a damaged one can end the process."""

import hashlib
from contextlib import suppress
from pathlib import Path

from impasto._files import home, write_atomically


def path_for(identity: object, suffix: str) -> Path:
    return home() / "kernels" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}{suffix}"


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write(path: Path, data: bytes) -> None:
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(data).digest() + data)
