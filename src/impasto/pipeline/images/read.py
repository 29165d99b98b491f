"""Reading pictures as people save them."""

import os
import warnings
from contextlib import ExitStack, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from impasto.errors import RequestError

MAX_PIXELS = 120_000_000

GivenPicture = Image.Image | str | os.PathLike[str]

# Not all that Pillow knows: for PostScript it would start another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# ImageOps.exif_transpose also rewrites the other tags, and fails where a camera wrote one badly.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_picture(given: GivenPicture, role: str) -> Image.Image:
    """A copy, upright and in 8-bit RGBA. `role` is what errors call it."""
    if isinstance(given, Image.Image):
        name = f"the {role}"
    elif isinstance(given, str | os.PathLike):
        name = f"the {role} {os.fspath(given)[:300]}"
    else:
        raise RequestError(f"The {role} must be a Pillow image or a path, not {type(given).__name__}.")
    too_large = f"Cannot use {name}: it has more than {MAX_PIXELS:,} pixels. Shrink it first."
    try:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, and sizes that are checked here
            picture = given if isinstance(given, Image.Image) else stack.enter_context(_open(given))
            if picture.width * picture.height > MAX_PIXELS:
                raise RequestError(too_large)
            if 0 in picture.size:
                raise RequestError(f"Cannot use {name}: it has no pixels.")
            picture.load()
            return _upright(picture, _rgba(picture))
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(too_large) from error
    except UnidentifiedImageError as error:
        raise RequestError(f"Cannot read {name}: it is damaged, or not one of {', '.join(_formats())}.") from error
    except Exception as error:  # Pillow's decoders have no common error
        if isinstance(error, OSError) and error.filename is not None:
            raise RequestError(f"Cannot read {name}: {error.strerror}.") from error
        raise RequestError(f"Cannot read {name}: it is damaged ({str(error)[:80]}). Save or copy it again.") from error


def on_white(picture: Image.Image) -> Image.Image:
    """From RGBA to RGB."""
    flat = Image.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture)
    return flat


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(path: str | os.PathLike[str]) -> Image.Image:
    return Image.open(os.path.expanduser(path), formats=_formats())  # noqa: PTH111 (pathlib's fails on an unknown user)


def _rgba(picture: Image.Image) -> Image.Image:
    if not picture.mode.startswith(("I", "F")):
        return picture.convert("RGBA")
    # Pillow would clip deep greys at 255, not scale them.
    values = np.asarray(picture, np.float32)
    levels = np.nan_to_num(values).clip(0, 1) * 255 if picture.mode == "F" else values.clip(0, 65535) / 257
    result = Image.fromarray(np.rint(levels).astype(np.uint8)).convert("RGBA")
    if "transparency" in picture.info:
        result.putalpha(Image.fromarray(values != picture.info["transparency"]))
    result.info = picture.info.copy()
    return result


def _upright(original: Image.Image, picture: Image.Image) -> Image.Image:
    turn = None
    with suppress(Exception):  # viewers show a picture whose tags are damaged as it is stored
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
