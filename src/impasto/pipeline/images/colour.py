"""Brings a picture's colours to sRGB, which is what models are trained on and what an untagged PNG is shown as."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import Image, ImageChops
from PIL.ExifTags import IFD, Base

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by the colour space in a profile's header
_UNCALIBRATED, _INTEROP_INDEX = 0xFFFF, 1
_D50 = (0.96420, 1.0, 0.82491)
_ADOBE_RGB = ((0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457))  # XYZ at D50
_ADOBE_GAMMA = 563 / 256


def in_srgb(stored: Image.Image, rgba: Image.Image) -> Image.Image:
    """`rgba`, which holds the plain values of `stored`, converted from the latter's colour profile.

    A profile that is damaged, or made for other channels, is ignored as viewers ignore it.
    """
    profile = stored.info.get("icc_profile") or _camera_profile(stored)
    if not isinstance(profile, bytes) or not (mode := _MODES.get(profile[16:20])):
        return rgba
    if (mode == "CMYK") != (stored.mode == "CMYK") or stored.mode == "LAB":
        return rgba
    plain = rgba.convert("RGB")
    values = stored if mode == "CMYK" else plain.convert(mode)
    if mode == "L" and ImageChops.difference(values.convert("RGB"), plain).getbbox():
        return rgba
    from PIL import ImageCms

    try:
        converted = ImageCms.profileToProfile(
            values, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:
        return rgba
    assert converted
    if np.asarray(ImageChops.difference(converted, plain)).max() <= 1:
        return rgba  # the profile is one of sRGB's many, and rounding would only cost exactness
    converted.putalpha(rgba.getchannel("A"))
    return converted


def _camera_profile(picture: Image.Image) -> bytes | None:
    """Cameras embed no profile for Adobe RGB. They mark the file as one of DCF's option files instead."""
    with suppress(Exception):  # Pillow has no common error for damaged tags
        exif = picture.getexif()
        uncalibrated = exif.get_ifd(IFD.Exif).get(Base.ColorSpace) == _UNCALIBRATED
        if uncalibrated and exif.get_ifd(IFD.Interop).get(_INTEROP_INDEX) == "R03":
            return _adobe_rgb()
    return None


def _adobe_rgb() -> bytes:
    """A minimal ICC profile. ImageCms can make none but sRGB's."""
    points = zip((b"wtpt", b"rXYZ", b"gXYZ", b"bXYZ"), (_D50, *_ADOBE_RGB), strict=True)
    tags = {name: struct.pack(">4s4x3i", b"XYZ ", *(round(each * 65536) for each in xyz)) for name, xyz in points}
    curve = struct.pack(">4s4xIH6x", b"curv", 1, round(_ADOBE_GAMMA * 256))
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    start, size = 132 + 12 * len(tags), len(curve)  # all tags are equally long
    header = struct.pack(">I4xB3x12s12x4s88xI", start + size * len(tags), 2, b"mntrRGB XYZ ", b"acsp", len(tags))
    table = (struct.pack(">4s2I", name, start + size * place, size) for place, name in enumerate(tags))
    return b"".join([header, *table, *tags.values()])
