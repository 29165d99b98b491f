"""PNG files that appear whole and never replace another file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from impasto._files import user_path
from impasto._staging import publish, staging_folder
from impasto.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

KEPT_TEXTS = ("parameters", "postprocessing", "prompt", "workflow")  # A1111's, then ComfyUI's

# Generated pictures barely compress, and higher levels take longer than a GPU needs to make one.
_COMPRESS_LEVEL = 1


def save_png(image: "Image", parameters: str, path: Path) -> Path:
    """Save as `path`, or as name-1.png, name-2.png... if that is taken. Returns the path used."""
    data = encode_png(image, parameters)
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging_folder(path.parent) as folder:
            (staged := folder / "picture").write_bytes(data)
            return _publish_numbered(staged, path)


def check_writable(path: Path) -> None:
    """Fail now if `save_png` would fail after the job. Leaves nothing behind."""
    with _explained(path):
        if path.is_dir():
            raise RequestError(f"{path} is a folder. Name a file, such as {path / 'image.png'}.")
        folder = next((parent for parent in path.absolute().parents if os.path.lexists(parent)), path.parent)
        with staging_folder(folder) as scratch:
            # Only making a name shows whether the file system can hold it. Some merely fail to find a wrong one.
            for part in path.absolute().relative_to(folder).parts:
                with suppress(FileExistsError):
                    user_path(scratch / part).mkdir()  # the hidden folder may take it past Windows' limit


def encode_png(image: "Image", parameters: str) -> bytes:
    from PIL.PngImagePlugin import PngInfo

    info = PngInfo()
    for key, text in ({key: image.info.get(key) for key in KEPT_TEXTS} | {"parameters": parameters}).items():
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


def _publish_numbered(staged: Path, path: Path) -> Path:
    name, number = path, 0
    while True:
        with suppress(FileExistsError):
            if not os.path.lexists(name):  # publishing would find that out too, but only after flushing the file
                publish(staged, name, overwrite=False)
                return name
        number += 1
        name = path.with_name(f"{path.stem}-{number}{path.suffix}")
