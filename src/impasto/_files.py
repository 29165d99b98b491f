"""Paths: where state lives, whether a file has changed, and writing a small one whole."""

import os
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from impasto._staging import publish, staging_folder

Location = str | os.PathLike[str]

_MAX_PATH = 260  # Windows' limit on a path's characters, unless an administrator has lifted it
_NAME_ROOM = 60  # for what lies in a folder that the user names: a picture, a staged file, a part of a model
_HOME_ROOM = 100  # for an engine's file


def user_path(text: Location) -> Path:
    """The path with ~ expanded, which Windows' shells leave as it is."""
    return _with_room(Path(os.path.expanduser(text)), _NAME_ROOM)  # noqa: PTH111 (pathlib's fails on an unknown user)


def _with_room(path: Path, room: int) -> Path:
    """On Windows, a path that is too near the limit is given in the extended form, which has no such limit."""
    if os.name != "nt" or "\0" in str(path):
        return path
    whole = os.path.abspath(path)  # noqa: PTH100 (pathlib's keeps "..", which the extended form takes for a name)
    if len(whole) + room < _MAX_PATH or whole.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return Path("\\\\?\\" + (f"UNC{whole[1:]}" if whole.startswith("\\\\") else whole))


def stamp(location: Location, depth: int = 2) -> Hashable:
    """A value that changes with a file, or with a folder's files down to this depth. None if there is no such path."""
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
        return _with_room(Path(chosen).expanduser(), _HOME_ROOM)
    from platformdirs import user_cache_path

    return user_cache_path("impasto", appauthor=False)


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file or replace it. Readers see the old contents or the new, never a part."""
    with staging_folder(path.parent) as folder:
        (staged := folder / "file").write_bytes(data)
        publish(staged, path, overwrite=True)
