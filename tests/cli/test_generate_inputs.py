"""`generate` with files as its input."""

from pathlib import Path

import numpy as np
from PIL import Image

import impasto as api

CPU = ("--device", "cpu", "-t", "1")
NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


def read(path):
    with Image.open(path) as image:
        return np.asarray(image), image.info["parameters"]


def test_a_picture_and_its_strength_reach_the_job(impasto):
    Image.fromarray(NOISE).save("my photo.jpg")
    impasto("generate", "a", *CPU, "-i", "my photo.jpg", "--strength", "0.4", "--steps", "3", "-s", "1")
    with api.Pipeline.load(device="cpu", threads=1) as pipe:
        want = pipe.generate("a", image=Path("my photo.jpg"), strength=0.4, steps=3, seed=1)
    pixels, text = read("a-1.png")
    assert np.array_equal(pixels, want.images[0]) and pixels.shape == NOISE.shape
    assert "Denoising strength: 0.4," in text


def test_a_mask_keeps_what_is_black_and_blends_what_is_grey(impasto):
    Image.fromarray(NOISE).save("in.png")
    for level in (255, 128):
        Image.fromarray(np.tile(np.uint8([0, level]).repeat(24), (32, 1))).save("mask.png")
        impasto(
            "generate", "a", *CPU, "-i", "in.png", "--mask", "mask.png", "--steps", "2", "-s", "1", "-o", f"{level}.png"
        )
    (white, text), (grey, _) = read("255.png"), read("128.png")
    assert np.array_equal(white[:, :24], NOISE[:, :24]) and np.abs(white - NOISE.astype(int))[:, 24:].mean() > 20
    assert np.abs(grey - (white / 2 + NOISE / 2)).max() < 1.5
    assert "Mask blur: 0" in text
