"""Pictures with colour profiles, against the published matrices of their colour spaces."""

import io
import itertools
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from impasto.pipeline.images.read import read_picture

D50 = (0.9642, 1.0, 0.8249)
# Each space's red, green and blue in XYZ, adapted to D50.
SRGB = ((0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410))
ADOBE_RGB = ((0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457))
P3 = ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))
COLOUR = (200, 60, 50)


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(each * 65536) for each in numbers))


def profile(kind, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50), **tags}
    starts = itertools.accumulate(map(len, tags.values()), initial=132 + 12 * len(tags))
    table = b"".join(
        struct.pack(">4s2I", name, at, len(tag)) for (name, tag), at in zip(tags.items(), starts, strict=False)
    )
    body = struct.pack(">4xB3x12s12x4s88xI", 2, kind, b"acsp", len(tags)) + table + b"".join(tags.values())
    return struct.pack(">I", len(body) + 4) + body


def gamma(power):
    return struct.pack(">4s4xIH2x", b"curv", 1, round(power * 256))


def rgb_profile(primaries, power, **more):
    tags = {
        name + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in zip((b"r", b"g", b"b"), primaries, strict=True)
    }
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), gamma(power))
    return profile(b"mntrRGB XYZ ", tags | {name.encode(): tag for name, tag in more.items()})


def stored_as(primaries, power):
    """COLOUR's values in another space."""
    linear = ((np.array(COLOUR) / 255 + 0.055) / 1.055) ** 2.4
    return tuple(np.rint(255 * (linear @ SRGB @ np.linalg.inv(primaries)) ** (1 / power)).astype(int))


def read(mode, values, kind, colours=True, **options):
    options |= {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}.get(kind, {})
    Image.new(mode, (16, 16), values).save(buffer := io.BytesIO(), kind, **options)
    picture = read_picture(io.BytesIO(buffer.getvalue()), "image", colours=colours)
    assert read_picture(picture, "image").tobytes() == picture.tobytes()  # the server reads each picture twice
    return np.array(picture.getpixel((8, 8)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("primaries", [ADOBE_RGB, P3], ids=["Adobe RGB", "P3"])
def test_a_wide_gamut_picture_keeps_its_look(primaries, kind):
    shown = read("RGB", stored_as(primaries, 2.2), kind, icc_profile=rgb_profile(primaries, 2.2))
    assert np.abs(shown[:3] - COLOUR).max() <= 2


def test_a_cameras_adobe_rgb_is_known_without_a_profile():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    assert np.abs(read("RGB", (173, 62, 53), "JPEG", exif=exif)[:3] - COLOUR).max() <= 2


def test_cmyk_goes_through_its_profile():
    """This press prints every ink as grey, and all of them together as L* 20."""
    corners = [(round(255 * (1 - 0.2 * sum(inks))), 128, 128) for inks in itertools.product((0, 1), repeat=4)]
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).flat) + ramp * 4 + bytes(sum(corners, ())) + ramp * 3
    press = profile(b"prtrCMYKLab ", {b"A2B0": table})
    assert np.abs(read("CMYK", (255, 0, 0, 0), "JPEG", icc_profile=press)[:3] - 198).max() <= 12  # L* 80


def test_grey_goes_through_its_profile_unless_it_is_a_mask():
    linear = profile(b"mntrGRAYXYZ ", {b"kTRC": gamma(1)})
    assert np.abs(read("LA", (128, 77), "PNG", icc_profile=linear) - (188, 188, 188, 77)).max() <= 1
    assert read("L", 128, "PNG", colours=False, icc_profile=linear)[0] == 128


def test_a_profile_of_megabytes_is_read():
    large = rgb_profile(ADOBE_RGB, 2.2, note=bytes(3 << 20))
    assert np.abs(read("RGB", (173, 62, 53), "PNG", icc_profile=large)[:3] - COLOUR).max() <= 2


@pytest.mark.parametrize(
    "icc",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        rgb_profile(P3, 2.2)[:140],
        profile(b"mntrGRAYXYZ ", {b"kTRC": gamma(1)}),
        b"nonsense",
    ],
    ids=["sRGB", "cut short", "for other channels", "nonsense"],
)
def test_other_profiles_change_no_pixel(icc):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    noise.info["icc_profile"] = icc
    assert read_picture(noise, "image").convert("RGB").tobytes() == noise.tobytes()
