"""Reading pictures as people save them."""

import io
import os
import re
import warnings
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from impasto._files import user_path
from impasto.errors import RequestError
from impasto.pipeline.images.colour import in_srgb
from impasto.pipeline.png_text.embedded import find_parameters, sidecar_of

MAX_PIXELS = 120_000_000
MAX_CHUNK_BYTES = 32 << 20  # of a PNG's profile or text, unpacked. Pillow's own limit is below printers' profiles

GivenPicture = Image.Image | str | os.PathLike[str]

# Not all that Pillow knows: for PostScript it would start another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "HEIF", "JXL")
# Formats that need a plug-in: how their files start, the plug-in's package, and the module that registers it.
_PLUGINS = {
    "HEIC": (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", "pillow-heif", "pillow_heif.HeifImagePlugin"),
    "JPEG XL": (rb"\xff\x0a|\0\0\0\x0cJXL ", "pillow-jxl-plugin", "pillow_jxl"),
}
_SPENT_TEXTS = re.compile("xml:|xmp|raw profile", re.IGNORECASE)  # these could turn the picture a second time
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


def read_picture(
    given: GivenPicture | io.BytesIO, role: str, *, colours: bool = True, most_pixels: int | None = None
) -> Image.Image:
    """A copy, upright and in 8-bit sRGB with alpha. Its `info` holds only texts, with "parameters" if any are found.

    `role` is what errors call the picture. Without `colours` its values are data, to which no profile applies.
    """
    path = user_path(given) if isinstance(given, str | os.PathLike) else None
    if path is None and not isinstance(given, Image.Image | io.BytesIO):
        raise RequestError(f"The {role} must be a Pillow image or a path, not {type(given).__name__}.")
    name = f"the {role} {os.fspath(given)[:300]}" if isinstance(given, str | os.PathLike) else f"the {role}"
    most_pixels = most_pixels or MAX_PIXELS
    too_large = f"Cannot use {name}: it has more than {most_pixels:,} pixels. Shrink it first."
    try:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, and sizes that are checked here
            source = (
                given
                if isinstance(given, Image.Image | io.BytesIO)
                else stack.enter_context(user_path(given).open("rb"))
            )
            stored = source if isinstance(source, Image.Image) else stack.enter_context(_open(source, name))
            if stored.width * stored.height > most_pixels:
                raise RequestError(too_large)
            if 0 in stored.size:
                raise RequestError(f"Cannot use {name}: it has no pixels.")
            stored.load()
            picture = _upright(stored, in_srgb(stored, _rgba(stored)) if colours else _rgba(stored))
            picture.info = _texts(stored, find_parameters(stored) or (sidecar_of(path) if path else None))
            return picture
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
    """An RGBA picture in RGB, as it looks on white."""
    flat = Image.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture)
    return flat


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(stream: IO[bytes], name: str) -> Image.Image:
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_CHUNK_BYTES)
    stream = stream if stream.seekable() else io.BytesIO(stream.read())
    start = stream.read(12)
    for kind, (signature, package, module) in _PLUGINS.items():
        if re.match(signature, start, re.DOTALL):
            try:
                import_module(module)
            except ImportError:
                with suppress(UnidentifiedImageError):  # some AVIF files start like HEIC ones
                    return Image.open(stream, formats=_formats())
                text = f"Cannot read {name}: {kind} needs a library. Run `pip install {package}`, or save it as PNG."
                raise RequestError(text) from None
    return Image.open(stream, formats=_formats())


def _texts(stored: Image.Image, parameters: str | None) -> dict[str | tuple[int, int], object]:
    texts = {**stored.info, "parameters": parameters}
    return {key: text for key, text in texts.items() if isinstance(text, str) and not _SPENT_TEXTS.match(str(key))}


def _rgba(picture: Image.Image) -> Image.Image:
    if not picture.mode.startswith(("I", "F")):
        return picture.convert("RGBA")
    # Pillow would clip deep greys at 255, not scale them.
    values = np.asarray(picture, np.float32)
    levels = np.nan_to_num(values).clip(0, 1) * 255 if picture.mode == "F" else values.clip(0, 65535) / 257
    result = Image.fromarray(np.rint(levels).astype(np.uint8)).convert("RGBA")
    if "transparency" in picture.info:
        result.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return result


def _upright(original: Image.Image, picture: Image.Image) -> Image.Image:
    turn = None
    with suppress(Exception):  # viewers show a picture whose tags are damaged as it is stored
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
