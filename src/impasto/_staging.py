"""How every file is written: in a hidden folder beside its place, and then given its name in one step.

A writer locks its folder while it lives. The system drops that lock however the process ends, so the next writer in
the same place can tell what a kill left behind, and removes it.
"""

import errno
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

_NAME = re.compile(r"\.impasto-(?P<host>[0-9a-f]{8})-[0-9a-f]{8}\.tmp")  # short, for Windows' limit on paths
_LOCK = ".lock"
_IDLE_SECONDS = 3600  # where a lock cannot tell, a writer that has written nothing for this long is taken for dead
_PAUSES = (0.01, 0.05, 0.25, 0.5, 1.0, 1.0) if os.name == "nt" else ()  # seconds, between tries at a file in use
_in_use: set[Path] = set()

T = TypeVar("T")


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A new hidden folder in `parent`, for files to `publish` and for scratch. It goes when the block ends."""
    _sweep(parent)
    folder = parent.absolute() / f".impasto-{_host()}-{secrets.token_hex(4)}.tmp"
    _in_use.add(folder)
    try:
        folder.mkdir()
        with (folder / _LOCK).open("xb") as lock:
            with suppress(OSError):  # a file system without locks
                _hold(lock)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _in_use.discard(folder)


def publish(staged: Path, path: Path, *, overwrite: bool) -> None:
    """Give a staged file its name. Readers see all of it or none, even after a power cut.

    Without `overwrite`, a name that is taken raises FileExistsError. The file system decides, so of racing writers
    exactly one gets it.
    """
    with patiently(lambda: staged.open("rb+")) as file:
        os.fsync(file.fileno())
    if overwrite:
        _replace(staged, path)
        return
    try:
        _name_exclusively(staged, path)
    except OSError as error:
        if os.path.lexists(path):  # not every system says so, least of all when a folder has the name
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from error
        raise


def discard_staging_folders() -> None:
    """Remove this process's folders, for when it is about to end. A signal can cut their own clean-up short."""
    for folder in list(_in_use):
        shutil.rmtree(folder, ignore_errors=True)


def patiently(action: Callable[[], T]) -> T:
    """Act on a file that another process may be using for a moment, as virus scanners do with every new one.

    Windows refuses to rename, replace or delete a file that is open, and to open one that is being replaced.
    """
    for pause in _PAUSES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def _replace(staged: Path, path: Path) -> None:
    try:
        patiently(lambda: staged.replace(path))
    except PermissionError as error:
        if os.name == "nt" and path.is_file() and os.access(path, os.W_OK):  # Windows says only "Access is denied"
            raise PermissionError(error.errno, "Another program has it open; close it there", str(path)) from error
        raise


def _name_exclusively(staged: Path, path: Path) -> None:
    if os.name == "nt":  # its renaming never replaces, on any file system
        patiently(lambda: staged.rename(path))
        return
    with suppress(OSError, AttributeError):
        os.link(staged, path)
        return
    # There may be no hard links (FAT, network shares, Android): claim the name with an empty file, then swap.
    path.touch(exist_ok=False)
    try:
        staged.replace(path)
    finally:
        if staged.exists():
            path.unlink()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _sweep(parent: Path) -> None:
    with suppress(OSError):  # a folder may be open to writing and not to listing
        for found in filter(None, map(_NAME.fullmatch, os.listdir(parent))):  # noqa: PTH208 (there may be 100,000)
            with suppress(OSError):  # another user's, or another sweeper was quicker
                folder = parent.absolute() / found[0]
                if folder not in _in_use and _is_abandoned(folder, is_local=found["host"] == _host()):
                    shutil.rmtree(folder)


def _is_abandoned(folder: Path, *, is_local: bool) -> bool:
    """Whether the folder's writer is dead.

    A free lock proves that only if the writer ran on this machine, since a share may keep locks apart, and if it got as
    far as writing, since it takes the lock just after making the folder.
    """
    contents = list(folder.iterdir())
    is_idle = all(time.time() - path.lstat().st_mtime > _IDLE_SECONDS for path in (folder, *contents))
    if not (is_idle or (is_local and any(path.name != _LOCK for path in contents))):
        return False
    try:
        return not _is_held(folder / _LOCK)
    except FileNotFoundError:  # it was being removed
        return True
    except OSError:  # a file system without locks
        return is_idle


# These are not filelock's, which on a file system without locks fails or warns, depending on its version.
if sys.platform == "win32":

    def _hold(lock: BinaryIO) -> None:
        """Keeping the file open is enough, because Windows does not delete an open file."""

    def _is_held(lock: Path) -> bool:
        try:
            lock.unlink()
        except PermissionError:
            return True
        return False

else:
    import fcntl

    def _hold(lock: BinaryIO) -> None:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _is_held(lock: Path) -> bool:
        with lock.open("rb+") as file:
            try:
                _hold(file)
            except BlockingIOError:
                return True
        return False
