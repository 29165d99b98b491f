"""Masks as people paint them."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from impasto import Pipeline, RequestError
from impasto.pipeline.images.source import open_source

SIZE, BOX = (64, 48), (16, 8, 40, 32)
PHOTO = Image.open(Path(__file__).parents[1] / "samples" / "astronaut.jpg").resize(SIZE)
NOTHING, UNSEEN_WHITE = (0, 0, 0, 0), (255, 255, 255, 0)


def painted(ground, stroke, mode="RGBA"):
    mask = ground.convert(mode) if isinstance(ground, Image.Image) else Image.new(mode, SIZE, ground)
    mask.paste(stroke, BOX)
    return mask


MARKED = np.asarray(painted(0, 255, "L"))


def levels(mask, image=PHOTO, asked=(None, None)):
    return np.asarray(open_source(image, mask, 0.5, asked, 8, 512).mask)


def with_corner(mask, colour):
    mask.paste(colour, (0, 0, 4, 4))
    return mask


MASKS = {
    "grey": painted(0, 255, "L"),
    "1-bit": painted(0, 1, "1"),
    "16-bit": Image.fromarray(MARKED.astype(np.uint16) * 257),
    "palette": painted("black", "maroon", "RGB").quantize(2),
    "white on black": painted("black", "white"),
    "red on black": painted("black", "red"),
    "dark blue on black": painted("black", "navy"),
    "red on white": painted("white", "red"),
    "green on grey": painted("grey", "lime"),
    "white on blue": painted("blue", "white"),
    "half-transparent white on black": painted("black", (255, 255, 255, 127)),
    "faint red on black": painted("black", (255, 0, 0, 60)),
    "white on half-transparent black": painted((0, 0, 0, 100), "white"),
    "white on black, a corner erased": with_corner(painted("black", "white"), NOTHING),
    "white on black, a white corner erased": with_corner(painted("black", "white"), UNSEEN_WHITE),
    "white on black, all half-transparent": painted((0, 0, 0, 100), (255, 255, 255, 100)),
    "white on nothing": painted(NOTHING, "white"),
    "black on nothing": painted(NOTHING, "black"),
    "black on unseen white": painted(UNSEEN_WHITE, "black"),
    "half-transparent black on nothing": painted(NOTHING, (0, 0, 0, 100)),
    "half-transparent red on nothing": painted(NOTHING, (255, 0, 0, 100)),
    "erased from the picture": painted(PHOTO, NOTHING),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_of_every_kind_mark_the_same_part(name):
    assert np.array_equal(levels(MASKS[name]), MARKED)
    for method in (Image.Resampling.NEAREST, Image.Resampling.BILINEAR):
        larger = MASKS[name].resize((128, 96), method)
        assert ((levels(larger) > 127) != (MARKED > 0)).sum() <= 4  # the corners are rounded


@pytest.mark.parametrize(("ground", "stroke"), [("black", "white"), ("black", "red"), ("white", "blue")])
def test_a_mask_saved_as_jpeg_marks_the_same_part(ground, stroke):
    painted(ground, stroke, "RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    assert ((levels(Image.open(buffer)) > 127) != (MARKED > 0)).mean() < 0.01


def test_a_soft_edge_stays_as_soft_whatever_carries_it():
    soft = painted(0, 255, "L").filter(ImageFilter.GaussianBlur(2))
    black, white, inverse = Image.new("L", SIZE), Image.new("L", SIZE, 255), soft.point(lambda level: 255 - level)
    for bands in ([soft, soft, soft, white], [soft, black, black, white], [white] * 3 + [soft], [inverse] * 3 + [soft]):
        assert np.array_equal(levels(Image.merge("RGBA", bands)), soft)


def test_a_flat_image_of_the_brushs_colour_is_not_taken_for_the_masks_original():
    assert np.array_equal(levels(painted(NOTHING, "red"), Image.new("RGB", SIZE, "red")), MARKED)


@pytest.mark.parametrize(
    ("mask", "says"),
    [
        (Image.fromarray(MARKED.T), "mask is 48x64 and the image 64x48"),
        (Image.fromarray(MARKED // 4), "nothing to repaint"),
        (Image.new("RGBA", SIZE, UNSEEN_WHITE), "nothing to repaint"),
        (painted("black", NOTHING), "has a hole"),
        (painted(PHOTO, "red"), "copy of the image"),
        (Image.fromarray(np.uint8([[[255, 0, 0], [0, 0, 255]]]).repeat(48, 0).repeat(32, 1)), "several colours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_whose_meaning_is_not_clear_is_refused(mask, says):
    with pytest.raises(RequestError, match=says):
        levels(mask)


@pytest.mark.parametrize("asked", [(None, None), (16, 16), (48, None), (64, 48)])
def test_the_mask_stays_on_its_part_of_the_picture(asked):
    picture = Image.fromarray(np.pad(MARKED, ((0, 5), (6, 0))))
    source = open_source(picture, picture, 0.5, asked, 8, 512)
    assert np.abs(np.asarray(source.picture, int)[..., 0] - np.asarray(source.mask)).max() < 80


def test_a_retouched_picture_keeps_its_size_and_every_other_pixel():
    image, mask = (each.crop((0, 0, 61, 43)) for each in (PHOTO, MASKS["grey"]))
    with Pipeline.load(device="cpu", threads=1) as pipe:
        (result,) = pipe.generate("a", image=image, mask=mask, steps=2, seed=1).images
    changed = np.any(np.asarray(result) != np.asarray(image), axis=-1)
    assert changed[np.asarray(mask) > 0].mean() > 0.9 and not changed[np.asarray(mask) == 0].any()
