"""Decodes the pictures that clients send, and encodes those that they get."""

import io
from collections.abc import Sequence

import pybase64  # the standard library takes milliseconds a picture, holding the GIL
from PIL import Image, ImageOps

from impasto.errors import RequestError
from impasto.pipeline.events import Picture
from impasto.pipeline.images.read import on_white, read_picture
from impasto.pipeline.images.save import encode_png
from impasto.pipeline.png_text.embedded import exif_with
from impasto.pipeline.png_text.syntax import format_parameters, parse_parameters
from impasto.server.config import MAX_INPUT_PIXELS
from impasto.server.http_errors import RefusedError
from impasto.server.tasks import EncodedPicture, OutputOptions


def file_of(text: str, field: str) -> bytes:
    """The contents of a file that is sent in base64 or as a data URI."""
    try:
        return pybase64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise RefusedError(
            422, f"{field} must be a picture file in base64, not a path or a URL.", field=field
        ) from None


def decode(text: str, field: str, *, colours: bool = True) -> Image.Image:
    """Decode a file that is sent as `read_picture` reads one."""
    try:
        return read_picture(io.BytesIO(file_of(text, field)), field, colours=colours, most_pixels=MAX_INPUT_PIXELS)
    except RequestError as error:
        raise RefusedError(422, str(error), field=field) from None


def decode_mask(text: str, field: str) -> Image.Image:
    """A mask as it was sent. One that is only grey is kept in a quarter of the memory."""
    mask = decode(text, field, colours=False)
    red, green, blue, alpha = mask.split()
    return red if red == green == blue and alpha.getextrema() == (255, 255) else mask


def decode_all(texts: Sequence[str], field: str) -> list[Image.Image]:
    """Decode several pictures, which together may have twice the pixels that one may."""
    decoded: list[Image.Image] = []
    for text in texts:
        decoded.append(decode(text, field))
        if sum(each.width * each.height for each in decoded) > 2 * MAX_INPUT_PIXELS:
            raise RefusedError(
                422, f"{field} has over {2 * MAX_INPUT_PIXELS:,} pixels. Send smaller ones.", field=field
            )
    return decoded


def encode(picture: Picture, output: OutputOptions, number: int = 0) -> EncodedPicture:
    image, text = picture.image, picture.parameters
    image = output.colours.apply(image) if output.colours else image
    if output.size and output.size != image.size:
        image = ImageOps.fit(image, output.size, Image.Resampling.LANCZOS)
    if output.recorded:
        prompt, negative, fields = parse_parameters(text)
        last = {"Version": fields.pop("Version")}
        text = format_parameters(prompt, negative, {**fields, **output.recorded, **last})
    if output.format == "png":
        data = encode_png(image, text)
    else:
        image = on_white(image) if (output.format, image.mode) == ("jpeg", "RGBA") else image
        image.save(buffer := io.BytesIO(), output.format, quality=output.quality, exif=exif_with(text))
        data = buffer.getvalue()
    return EncodedPicture(data, number, picture.seed, text, image.size)


def as_base64(data: bytes) -> str:
    return pybase64.b64encode_as_string(data)


def preview_base64(image: Image.Image) -> str:
    return as_base64(encode_png(image, ""))
