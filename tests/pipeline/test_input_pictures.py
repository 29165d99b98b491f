"""Pictures as people save them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.caps import capped

from impasto import RequestError
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.images.source import open_source

RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
GREY = RGB[..., 0]
DEEP = GREY.astype(np.uint16) * 257


def opened(image, width=None, height=None):
    return open_source(image, None, 0.5, (width, height), 8, 512)


def pixels(image):
    return np.asarray(opened(image).picture)


@pytest.mark.parametrize(
    ("suffix", "picture", "want"),
    [
        ("bmp", Image.fromarray(RGB), RGB),
        ("png", Image.fromarray(GREY), GREY),
        ("png", Image.fromarray(GREY > 127), 255 * (GREY > 127)),
        ("png", Image.fromarray(DEEP), GREY),
        ("pgm", Image.fromarray(DEEP.astype(np.int32)), GREY),
        ("tif", Image.frombytes("I;16B", (24, 16), DEEP.astype(">u2").tobytes()), GREY),
        ("tif", Image.fromarray(GREY / np.float32(255)), GREY),
        ("tif", Image.frombytes("CMYK", (24, 16), np.dstack([255 - RGB, 0 * GREY]).tobytes()), RGB),
        ("gif", Image.fromarray(RGB // 128 * 255).quantize(8), RGB // 128 * 255),
        ("png", Image.fromarray(np.dstack([0 * RGB, GREY])), 255 - GREY),
        ("png", Image.fromarray(np.dstack([0 * GREY, GREY])), 255 - GREY),
    ],
    ids=lambda value: value.mode if isinstance(value, Image.Image) else value if isinstance(value, str) else "",
)
def test_every_mode_becomes_rgb(suffix, picture, want, tmp_path):
    picture.save(path := tmp_path / f"été [1].v2.{suffix}")
    for given in (path, str(path), picture):
        assert np.array_equal(pixels(given), np.broadcast_to(np.atleast_3d(want), RGB.shape))


@pytest.mark.parametrize(
    ("picture", "key"),
    [(Image.fromarray(GREY).convert("P"), int(GREY[0, 0])), (Image.fromarray(DEEP), int(DEEP[0, 0]))],
    ids=["palette", "16-bit"],
)
def test_a_transparent_colour_is_white(picture, key, tmp_path):
    picture.save(path := tmp_path / "keyed.png", transparency=key)
    assert np.array_equal(pixels(path)[..., 1], np.where(GREY[0, 0] == GREY, 255, GREY))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    with Image.open(path) as first, Image.open(path) as second:
        want = np.asarray(ImageOps.exif_transpose(first))
        assert want.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))
        for given in (path, second, second):
            assert np.array_equal(pixels(given), want)


def test_damaged_tags_do_not_cost_the_picture(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "photo.png", exif=b"Exif\0\0nonsense")
    assert np.array_equal(pixels(path), RGB)


@pytest.mark.parametrize(
    ("own", "asked", "size", "says"),
    [
        ((101, 75), (None, None), (96, 72), "trimmed from 101x75 to 96x72"),
        ((1, 3), (None, None), (8, 8), "scaled"),
        ((300, 200), (96, None), (96, 64), "scaled"),
        ((300, 200), (None, 400), (600, 400), "scaled"),
        ((300, 200), (64, 64), (64, 64), "cropped"),
        ((1600, 1200), (None, None), (1600, 1200), "made for about 512x512"),
    ],
)
def test_sizes(own, asked, size, says):
    source = opened(Image.new("RGB", own), *asked)
    assert source.picture.size == size
    assert says in source.notes[0]


def test_trimming_keeps_pixels_and_cropping_keeps_the_centre():
    assert np.array_equal(pixels(Image.fromarray(np.pad(RGB, ((1, 2), (3, 3), (0, 0))))), RGB)
    wide = ImageOps.expand(Image.new("RGB", (80, 64), "red"), (60, 0), "blue")
    assert opened(wide, 32, 32).picture.getcolors() == [(32 * 32, (255, 0, 0))]


def saved(kind):
    Image.fromarray(RGB).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def claiming(side):
    data = saved("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "not one of PNG, JPEG"),
        (saved("EPS"), "not one of PNG, JPEG"),
        (saved("PNG")[:300], "it is damaged"),
        (saved("JPEG")[:-100], "it is damaged"),
        (claiming(11_000), "more than 120,000,000 pixels"),
        (claiming(100_000), "more than 120,000,000 pixels"),
    ],
    ids=["empty", "postscript", "short png", "short jpeg", "large", "huge"],
)
def test_a_bad_file_is_named(data, says, tmp_path):
    (path := tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(RequestError, match=rf"bad\.png: .*{says}"):
        opened(path)


@pytest.mark.parametrize(("size", "says"), [((0, 5), "no pixels"), ((20_000, 8), "a side is at most 16384")])
def test_an_impossible_size_is_refused(size, says):
    with pytest.raises(RequestError, match=says):
        opened(Image.new("RGB", size))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_mutated_file_is_read_or_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.pipeline.images.read.MAX_PIXELS", 100_000)
    chance, original, outcomes = random.Random(kind), saved(kind), set()
    with capped(range(60)) as cases:
        for _ in cases:
            data = bytearray(original)
            data[chance.randrange(chance.choice([60, len(data)]))] = chance.randrange(256)
            (path := tmp_path / "mutated").write_bytes(data[: chance.choice([None, None, chance.randrange(len(data))])])
            try:
                outcomes.add(read_picture(path, "image").mode)
            except RequestError:
                outcomes.add("refused")
    assert {"refused"} <= outcomes <= {"refused", "RGBA"}
