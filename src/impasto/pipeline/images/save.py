"""PNG files that appear whole and never replace another file."""

import io
import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from impasto._files import write_atomically
from impasto.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

# Generated pictures barely compress, and higher levels take longer than a GPU needs to make one.
_COMPRESS_LEVEL = 1


def save_png(image: "Image", parameters: str, path: Path) -> Path:
    """Save as `path`, or as name-1.png, name-2.png... if that is taken. Returns the path used."""
    data = encode_png(image, parameters)
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _staged(path.parent, data) as staged:
            numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(1))
            return next(name for name in itertools.chain([path], numbered) if _publish(staged, name))


def check_writable(path: Path) -> None:
    """Fail now if `save_png` would fail after the job. Leaves nothing behind."""
    with _explained(path):
        if path.is_dir():
            raise RequestError(f"{path} is a folder. Name a file, such as {path / 'image.png'}.")
        folder = next((parent for parent in path.absolute().parents if os.path.lexists(parent)), path.parent)
        with _staged(folder, b""):
            # Looking a name up shows whether the file system can hold it.
            for part in path.absolute().relative_to(folder).parts:
                with suppress(FileNotFoundError):
                    (folder / part).lstat()


def encode_png(image: "Image", parameters: str) -> bytes:
    from PIL.PngImagePlugin import PngInfo

    info = PngInfo()
    for key, text in (("parameters", parameters), ("postprocessing", image.info.get("postprocessing"))):
        if text:
            # PNG text cannot hold NUL, nor the lone surrogates that stand for undecodable bytes in file names.
            info.add_text(key, text.replace("\0", "\\x00").encode(errors="backslashreplace").decode())
    buffer = io.BytesIO()
    # A copy, because Pillow keeps these options on the image, where another thread's save would change them.
    image.copy().save(buffer, "PNG", pnginfo=info, compress_level=_COMPRESS_LEVEL)
    return buffer.getvalue()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (OSError, ValueError) as error:  # ValueError: a NUL in the path
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot write {path}: {cause}. Choose another output path.") from error


@contextmanager
def _staged(folder: Path, data: bytes) -> Iterator[Path]:
    staged = folder / f".{secrets.token_hex(6)}.tmp"
    write_atomically(staged, data)
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _publish(staged: Path, name: Path) -> bool:
    """Give the staged file this name, unless it is taken. The file system decides, so racing writers are safe."""
    try:
        try:
            os.link(staged, name)
        except (OSError, AttributeError):
            # No hard links (FAT, network shares, Android): claim the name with an empty file, then swap.
            name.touch(exist_ok=False)
            try:
                staged.replace(name)
            except OSError:
                name.unlink()
                raise
    except OSError:
        if os.path.lexists(name):
            return False
        raise
    return True
