import random

import numpy as np
from PIL import Image

from impasto.pipeline.images.fill import filled
from impasto.pipeline.images.resize import feathered, region_around, resized


def test_a_patch_holds_the_mask_and_has_the_jobs_proportions_where_it_can():
    draw = random.Random(0)
    for _ in range(300):
        whole = Image.new("RGB", (draw.randint(2, 90), draw.randint(2, 90)))
        (left, right), (top, bottom) = (sorted(draw.sample(range(side + 1), 2)) for side in whole.size)
        mask, size = Image.new("L", whole.size), (8 * draw.randint(1, 9), 8 * draw.randint(1, 9))
        mask.paste(255, (left, top, right, bottom))
        patch = region_around(whole, mask, draw.randint(0, 9), size)
        assert np.array_equal(np.asarray(patch.apply(Image.new("RGB", size, "white")))[..., 0], np.asarray(mask))
        assert min(patch.box) >= 0 and patch.box[2] <= whole.width and patch.box[3] <= whole.height
        if patch.mask.width < whole.width and patch.mask.height < whole.height:
            assert abs(patch.mask.width * size[1] - patch.mask.height * size[0]) <= max(size) / 2


def test_filling_takes_the_nearest_colours_and_nothing_from_under_the_mask():
    picture, mask = Image.new("RGB", (96, 40), "red"), Image.new("L", (96, 40))
    picture.paste("blue", (48, 0, 96, 40))
    for box in ((8, 12, 24, 28), (72, 12, 88, 28)):
        picture.paste("lime", box)
        mask.paste(255, box)
    pixels = np.asarray(filled(picture, mask), int)
    assert pixels[..., 1].max() == 0
    assert pixels[20, 16, 0] > 220 and pixels[20, 80, 2] > 220


def test_feathering_leaves_the_marked_area_whole():
    mask = Image.new("L", (64, 8))
    mask.paste(255, (0, 0, 32, 8))
    row = np.asarray(feathered(mask, (4, 4)))[4]
    assert row[:32].min() == 255 and 0 < row[35] < 255 and row[48] == 0


def test_extending_repeats_the_edge():
    picture = Image.fromarray(np.array([[10, 20], [30, 40]], np.uint8))
    assert np.asarray(resized(picture, (4, 2), "extend")).tolist() == [[10, 10, 20, 20], [30, 30, 40, 40]]
