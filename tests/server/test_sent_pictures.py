"""The server reads what `-i` reads."""

import base64
import io

import httpx
import numpy as np
import pytest
from PIL import Image, features
from PIL.PngImagePlugin import PngInfo

from impasto.pipeline.png_text.embedded import exif_with

TEXT = "a fox\nSteps: 2, Sampler: Euler a, CFG scale: 5, Seed: 12, Size: 32x16"
PICTURE = Image.new("RGB", (32, 16), (200, 60, 50))


def sent(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return base64.b64encode(buffer.getvalue()).decode()


def post(url, route, **body):
    reply = httpx.post(f"{url}/{route}", json=body, timeout=120, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


def received(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", *["AVIF"] * ("avif" in features.get_supported())])
def test_png_info_reads_exif(url, kind):
    options = {"description": TEXT} if kind == "TIFF" else {"exif": exif_with(TEXT)}
    assert post(url, "sdapi/v1/png-info", image=sent(PICTURE, kind, **options))["info"] == TEXT


def test_a_png_with_megabytes_of_packed_text_is_read(url):
    (info := PngInfo()).add_text("workflow", " " * (2 << 20), zip=True)
    assert post(url, "impasto/v1/source", image=sent(PICTURE, "PNG", pnginfo=info))["width"] == 32


def test_a_photo_and_its_mask_are_turned_once(url):
    (mask := Image.new("RGB", PICTURE.size)).paste("red", (0, 0, 8, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    body = {"init_images": [sent(PICTURE, "PNG", exif=exif)], "mask": sent(mask, "PNG", exif=exif), "mask_blur": 0}
    reply = post(url, "sdapi/v1/img2img", **body, width=16, height=32, steps=2, seed=1)
    changed = np.any(np.asarray(received(reply["images"][0])) != (200, 60, 50), axis=-1)
    assert changed.shape == (32, 16) and changed[:8].any() and not changed[8:].any()


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_every_format_that_the_server_writes_records_its_settings(url, kind):
    reply = post(url, "v1/images/generations", prompt="a fox", size="16x16", steps=1, seed=5, output_format=kind)
    found = post(url, "impasto/v1/settings", image=reply["data"][0]["b64_json"])
    assert (found["prompt"], found["settings"]["seed"], found["unrestored"]) == ("a fox", "5", [])
