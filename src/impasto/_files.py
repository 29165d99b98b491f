"""Where state lives, and how files are written so that a kill never leaves half of one."""

import os
import secrets
import time
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded, which Windows' shells leave as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's fails on an unknown user)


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
