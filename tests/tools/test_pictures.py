"""The judge of the demo model's pictures, on pictures drawn with Pillow."""

import math

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from support.pictures import UNKNOWN, describe

COLOURS = ("red", "orange", "yellow", "green", "blue", "purple", "white", "black")
SHAPES = ("circle", "square", "triangle", "star")


def picture(background, shapes, size=(192, 160)):
    image = Image.new("RGB", size, background)
    pen = ImageDraw.Draw(image)
    r = min(0.36 * size[0] / max(len(shapes), 1), 0.36 * size[1])
    for index, (colour, shape) in enumerate(shapes):
        x, y = size[0] * (index + 0.5) / len(shapes), size[1] / 2
        if shape == "circle":
            pen.ellipse((x - r, y - r, x + r, y + r), colour)
        elif shape == "square":
            pen.rectangle((x - r, y - r, x + r, y + r), colour)
        elif shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
        elif shape == "star":
            corners = [(r * (0.45 if n % 2 else 1), n * math.pi / 5) for n in range(10)]
            pen.polygon([(x + reach * math.sin(a), y - reach * math.cos(a)) for reach, a in corners], colour)
        elif shape == "bar":
            pen.rectangle((x - r, y - r / 3, x + r, y + r / 3), colour)
        else:
            pen.ellipse((x - r, y - r, x + r, y + r), outline=colour, width=int(r / 3))
    return image


@pytest.mark.parametrize("background", COLOURS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_colour_of_every_shape_is_named(background, shape):
    for colour in sorted(set(COLOURS) - {background}):
        assert describe(picture(background, [(colour, shape)], (96, 96))) == (background, [(colour, shape)])


@pytest.mark.parametrize("seed", range(40))
def test_soft_noisy_pairs_are_read_from_left_to_right(seed):
    rng = np.random.default_rng(seed)
    background, *colours = rng.permutation(COLOURS)[:3].tolist()
    shapes = list(zip(colours, rng.choice(SHAPES, 2).tolist(), strict=True))
    soft = picture(background, shapes, rng.integers(128, 257, 2).tolist()).filter(ImageFilter.GaussianBlur(1.5))
    pixels = np.asarray(soft) + rng.normal(0, 8, (soft.height, soft.width, 3)) + rng.uniform(-12, 12, 3)
    assert describe(pixels.clip(0, 255)) == (background, shapes)


@pytest.mark.parametrize("shape", ["bar", "ring"])
def test_other_shapes_get_no_name(shape):
    assert describe(picture("white", [("red", shape)])).shapes == [("red", UNKNOWN)]


@pytest.mark.parametrize("colour", ["gray", "cyan", "pink"])
def test_other_colours_get_no_name(colour):
    assert describe(picture("black", [(colour, "circle")])).shapes == [(UNKNOWN, "circle")]
    assert describe(picture(colour, [])) == (UNKNOWN, [])


def test_a_stray_blot_counts_but_a_speck_does_not():
    image = picture("white", [("blue", "square")])
    ImageDraw.Draw(image).rectangle((4, 4, 7, 7), "red")
    assert describe(image).shapes == [("blue", "square")]
    ImageDraw.Draw(image).rectangle((4, 4, 24, 24), "red")
    assert describe(image).shapes == [("red", "square"), ("blue", "square")]


def test_noise_shows_nothing_that_has_a_name():
    seen = describe(np.random.default_rng(0).integers(0, 256, (128, 128, 3)))
    assert seen.background == UNKNOWN
    assert all(UNKNOWN in pair for pair in seen.shapes)
