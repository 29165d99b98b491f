import random

import pytest
from support.engines import engine

from impasto.engines.choose_engine import Shape, choose
from impasto.errors import EngineError

SMALL = engine("name=small,size=512:512:768,batch=1:1:4")
LARGE = engine("name=large,size=512:1024:1024,batch=1:1:4")
either_order = pytest.mark.parametrize("order", [1, -1])


def reasons(choice):
    return {candidate.name: candidate.reason for candidate in choice.candidates}


@either_order
def test_each_pass_of_a_hires_job_gets_its_own_engine(order):
    first, second = (choose([SMALL, LARGE][::order], Shape(side, side, images=4)) for side in (512, 1024))
    assert (first.engine, first.images_per_call, second.engine, second.images_per_call) == (SMALL, 4, LARGE, 4)
    assert first.summary == (
        "512x512, 4 images, up to 75 tokens: engine small [512x512 to 768x768 (best at 512x512), 1-4 images, "
        "up to 150 tokens], the closest of 2 that cover it (distance 0.074)."
    )
    assert reasons(first)["large"].startswith("covers it, but small is closer")
    assert reasons(second) == {
        "large": "the only one that covers it",
        "small": "width 1024 is 256 above its range (512-768 pixels); "
        "height 1024 is 256 above its range (512-768 pixels)",
    }


@either_order
@pytest.mark.parametrize(("a_opt", "b_opt", "better"), [(768, 1024, "A"), (512, 768, "B")])
def test_a_wide_profile_takes_the_first_pass_only_if_it_fits_better(order, a_opt, b_opt, better):
    engines = [engine(f"name=A,size=512:{a_opt}:768"), engine(f"name=B,size=256:{b_opt}:1536")][::order]
    assert choose(engines, Shape(768, 768)).engine.name == better
    assert choose(engines, Shape(1536, 1536)).engine.name == "B"


@either_order
def test_long_prompts(order):
    engines = [engine("name=short,size=512"), engine("name=long,size=512,tokens=75:75:525")][::order]
    assert choose(engines, Shape(512, 512, chunks=5)).engine.name == "long"
    miss = choose(engines, Shape(512, 512, chunks=8))
    assert miss.engine is None
    assert reasons(miss) == {
        "long": "a prompt of 526-600 tokens is 1 chunk of 75 above its range (up to 525 tokens)",
        "short": "a prompt of 526-600 tokens is 6 chunks of 75 above its range (up to 150 tokens)",
    }
    assert miss.summary.startswith("512x512, 1 image, 526-600 tokens: no engine covers it")
    assert "the nearest is long" in miss.summary


@either_order
def test_sizes_that_are_not_multiples_of_64_and_not_square(order):
    wide = engine("name=wide,width=1344:1344:2016,height=768:768:1152")
    tall = engine("name=tall,width=768:768:1152,height=1344:1344:2016")
    engines = [wide, tall][::order]
    assert choose(engines, Shape(1344, 768)).engine is choose(engines, Shape(2016, 1152)).engine is wide
    assert reasons(choose(engines, Shape(2024, 1152)))["wide"] == "width 2024 is 8 above its range (1344-2016 pixels)"
    assert choose([], Shape(2016, 1152)).suggested_profile.name == "2016x1152"


def test_ties_go_to_less_memory_and_then_to_the_name():
    engines = [engine(f"name={name},size=512", memory=m) for name, m in (("a", 900), ("c", 500), ("b", 500))]
    choice = choose(engines, Shape(512, 512))
    assert [candidate.name for candidate in choice.candidates] == ["b", "c", "a"]
    assert "later by name" in reasons(choice)["c"]
    assert "more memory" in reasons(choice)["a"]
    assert "in less memory" in choose(engines[:2], Shape(512, 512)).summary


def test_a_batch_above_every_max_is_split():
    engines = [SMALL, engine("name=single,size=512"), engine("name=elsewhere,size=256,batch=1:1:16")]
    choice = choose(engines, Shape(512, 512, images=10))
    assert (choice.engine, choice.images_per_call, choice.suggested_profile) == (SMALL, 4, None)
    assert "split into calls of 4 images" in choice.summary
    assert reasons(choice)["single"] == "batch 4 is 3 above its range (1 image)"
    assert choose(engines, Shape(512, 512, images=10, rows_per_image=1)).images_per_call == 8


def test_other_misses_are_not_split():
    assert choose([SMALL], Shape(1024, 1024, images=10)).images_per_call == 10
    below = choose([engine("name=many,size=512,batch=8")], Shape(512, 512))
    assert reasons(below) == {"many": "batch 1 is 3 below its range (4-8 images at 2 rows each)"}


def test_forcing():
    choice = choose([SMALL, LARGE], Shape(512, 512), forced="large", pinned="small")
    assert choice.engine is LARGE and choice.candidates[0].name == "large"
    assert reasons(choice)["small"] == "covers it, but large is named by --engine"
    assert choose([SMALL, engine("name=one,size=512")], Shape(512, 512, images=3), forced="one").images_per_call == 1
    with pytest.raises(EngineError, match=r"'medium'.*large, small"):
        choose([SMALL, LARGE], Shape(512, 512), forced="medium")
    with pytest.raises(EngineError, match=r"small does not cover 512x1024.*height 1024 is 256 above"):
        choose([SMALL, LARGE], Shape(512, 1024), forced="small")


def test_a_pin_wins_where_it_covers_and_yields_elsewhere():
    assert choose([SMALL, LARGE], Shape(512, 512, images=9), pinned="large").engine is LARGE
    choice = choose([SMALL, LARGE], Shape(1024, 768), pinned="small")
    assert choice.engine is LARGE
    assert "the pin on small is passed over: width 1024 is 256 above" in choice.summary
    assert "the pin on damaged is passed over" in choose([SMALL], Shape(512, 512), pinned="damaged").summary


def test_the_suggested_profile_covers_the_miss():
    rng = random.Random(0)
    for _ in range(200):
        width, height = (8 * rng.randint(1, 400) for _ in range(2))
        shape = Shape(width, height, rng.randint(1, 20), rng.randint(1, 2), rng.randint(1, 12))
        choice = choose([engine(choose([], shape).suggested_profile.spec())], shape)
        assert choice.engine is not None and choice.images_per_call == shape.images
    assert choose([SMALL], Shape(20000, 512)).suggested_profile is None


def test_only_an_engine_that_is_near_is_just_missed():
    near = engine("size=512")
    missed = {side: choose([near], Shape(side, side)).just_missed for side in (512, 576, 1024, 1088)}
    assert missed == {512: False, 576: True, 1024: True, 1088: False}
    assert not choose([], Shape(512, 512)).just_missed
