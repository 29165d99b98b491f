"""The host's side of the Hopper product."""

import random

from support.cards import imaginary_card

from impasto.backends.cuda.hopper.sources import divisor
from impasto.backends.cuda.hopper.tiling import ranked
from impasto.backends.cuda.product import Product


def test_division_by_multiplication_is_exact():
    draw = random.Random(0)
    for value in (1, 2, 3, 7, 152, 4096, 2**31 - 1, *(draw.randrange(1, 2**28) for _ in range(300))):
        _, factor, shift = divisor(value)
        assert factor < 2**32
        last = (2**31 - 1) // value * value
        for number in (0, value - 1, value, last - 1, last, 2**31 - 1, draw.randrange(2**31)):
            assert number * factor >> shift == number // value


def test_every_tiling_covers_the_product_and_a_split_one_is_resident():
    draw, clusters = random.Random(1), imaginary_card((9, 0)).clusters
    for _ in range(200):
        height, width = draw.choice((1, 9, 16, 48, 152)), draw.choice((1, 8, 13, 104))
        columns, channels = draw.choice((4, 8, 320, 1280)), draw.choice((8, 72, 1280))
        product = Product(
            draw.randint(1, 4) * height * width, columns, channels, 0, 3, height, width, height, width, 1, 1
        )
        tilings = ranked(product, clusters, most_splits=8, normed=draw.random() < 0.5)
        assert len({tiling.name for tiling in tilings}) == len(tilings) > 0
        for tiling in tilings:
            down, across = tiling.grid(product)
            assert down * tiling.tile.rows * (1 + tiling.paired) >= product.rows
            assert across * tiling.tile.columns >= columns
            assert tiling.splits == 1 or tiling.units(product) <= clusters[tiling.splits - 1]
            assert not tiling.tile.halo or (height % 16, width % 8) == (0, 0)


def test_the_last_round_of_a_wide_products_tiles_is_nearly_full_at_the_native_size():
    clusters = imaginary_card((9, 0)).clusters
    for rows, columns, depth in ((4608, 3072, 12288), (4608, 18432, 3072), (4160, 3840, 10240), (4160, 20480, 3840)):
        product = Product(rows, columns, depth, 0, 1, 1, rows, 1, rows)
        best = ranked(product, clusters, most_splits=8, normed=False)[0]
        rounds = -(-best.units(product) // clusters[best.cluster - 1])
        assert 1 <= rounds * clusters[0] * best.tile.rows * best.tile.columns / (rows * columns) < 1.05
