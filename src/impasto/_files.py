"""Where state lives, and how files are written so that a kill never leaves half of one."""

import os
import secrets
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

Location = str | os.PathLike[str]


def user_path(text: Location) -> Path:
    """With ~ expanded, which Windows' shells leave as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's fails on an unknown user)


def stamp(location: Location, depth: int = 2) -> Hashable:
    """Changes whenever a file does, or a file of a folder down to this depth. None if there is no such thing."""
    with suppress(OSError, ValueError):
        path = user_path(location)
        if depth and path.is_dir():
            return frozenset((entry.name, stamp(entry, depth - 1)) for entry in path.iterdir())
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def home() -> Path:
    """The folder for engines and caches: IMPASTO_HOME, or the user's cache folder."""
    if chosen := os.environ.get("IMPASTO_HOME"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("impasto", appauthor=False)


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old contents or the new, never a part."""
    # The name is short and fixed in length, so it cannot be what breaks a limit on paths.
    partial = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another process is reading the target, which takes only moments."""
    for pause in (0.01, 0.05, 0.25) if os.name == "nt" else ():
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)
