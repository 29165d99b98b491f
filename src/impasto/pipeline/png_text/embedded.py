"""Finds a picture's parameters, in each place where A1111, Forge, their extensions and ComfyUI put them."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from impasto._text import decode_text
from impasto.pipeline.png_text.comfyui import graph_parameters
from impasto.pipeline.png_text.syntax import MAX_CHARACTERS, has_settings

_MOST_BYTES = 4 * MAX_CHARACTERS
_UNICODE = b"UNICODE\0"  # the first eight bytes of a UserComment name its encoding
_MOST_EXIF_BYTES = 65_000  # what a JPEG segment holds
# Stealth PNG info is in the lowest bits of these bands, column by column: a signature, a length in bits, and the text.
_STEALTH = {"A": b"stealth_png", "RGB": b"stealth_rgb"}
_SIGNATURE_BYTES, _LENGTH_BYTES = 15, 4


def find_parameters(picture: Image.Image) -> str | None:
    """The parameters of a picture that is loaded, and whose pixels are still as they were stored."""
    texts = {key.lower(): value for key, value in picture.info.items() if isinstance(key, str)}
    own = texts.get("parameters")
    graphs = [texts.get("prompt")]
    for text in _candidates(picture, texts):
        if has_settings(text):
            return text
        graphs.append(text.removeprefix("prompt:").removeprefix("Prompt:"))
    found = (graph_parameters(graph) for graph in graphs if isinstance(graph, str))
    return next(filter(None, found), own if isinstance(own, str) else None)


def read_sidecar(path: Path) -> str | None:
    """The parameters in a text file, such as A1111 can save beside a picture. None if it holds some other text."""
    with path.open("rb") as stream:
        text = decode_text(stream.read(_MOST_BYTES), "replace").strip()
    return text if has_settings(text) else None


def sidecar_of(picture: str | os.PathLike[str]) -> str | None:
    with suppress(OSError, ValueError):
        if (path := Path(picture).with_suffix(".txt")).is_file():
            return read_sidecar(path)
    return None


def exif_with(parameters: str) -> bytes:
    """EXIF data that holds the parameters as A1111's JPEG and WebP files do. It is empty if they are too long."""
    comment, exif = _UNICODE + parameters.encode("utf-16-be", "replace"), Image.Exif()
    exif[IFD.Exif] = {Base.UserComment: comment}
    return exif.tobytes() if len(comment) <= _MOST_EXIF_BYTES else b""


def _candidates(picture: Image.Image, texts: dict[str, object]) -> Iterator[str]:
    stored = [texts.get("parameters")]
    with suppress(Exception):  # Pillow has no common error for damaged tags
        exif = picture.getexif()
        stored += [exif.get(tag) for tag in (Base.UserComment, Base.ImageDescription, Base.Model, Base.Make)]
        stored.insert(1, exif.get_ifd(IFD.Exif).get(Base.UserComment))
    for value in (*stored, texts.get("comment")):
        yield from _readings(value)
    for bands, signature in _STEALTH.items():
        if set(bands) <= set(picture.getbands()):
            yield from _readings(_stealth(picture, bands, signature))


def _readings(value: object) -> Iterator[str]:
    """What a stored value may say. EXIF does not give the byte order of UTF-16, and writers use both."""
    if isinstance(value, str):
        if not value.startswith(("UNICODE\0", "ASCII\0")):
            with suppress(UnicodeError):  # Pillow reads plain text as Latin-1, and many programs write UTF-8 there
                value = value.encode("latin-1").decode()
            yield value
            return
        value = value.encode("latin-1", "replace")
    if isinstance(value, bytes):
        if value.startswith(_UNICODE):
            readings = [value[8:].decode(encoding, "replace") for encoding in ("utf-16-be", "utf-16-le")]
            readings += [value[8:].decode(errors="replace")]
        else:
            readings = [value.removeprefix(b"ASCII").lstrip(b"\0").decode(errors="replace")]
        yield from (text.removeprefix("\ufeff").rstrip("\0") for text in readings)


def _stealth(picture: Image.Image, bands: str, signature: bytes) -> bytes | None:
    def lowest_bits(count: int) -> bytes:
        columns = min(picture.width, -(-8 * count // (picture.height * len(bands))))
        strip = picture.crop((0, 0, columns, picture.height))
        values = np.dstack([np.asarray(strip.getchannel(band)) for band in bands]).swapaxes(0, 1)
        return np.packbits(values.reshape(-1)[: 8 * count] & 1).tobytes()

    head = lowest_bits(start := _SIGNATURE_BYTES + _LENGTH_BYTES)
    if not head.startswith(signature):
        return None
    data = lowest_bits(start + min(int.from_bytes(head[_SIGNATURE_BYTES:], "big") // 8, _MOST_BYTES))[start:]
    if head[len(signature) : _SIGNATURE_BYTES] != b"comp":
        return data
    with suppress(zlib.error):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _MOST_BYTES)  # gzip
    return None
