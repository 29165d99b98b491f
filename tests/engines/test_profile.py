import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.engines.presets import PRESETS, preset
from impasto.engines.profile import Profile, Range, parse_profile
from impasto.errors import RequestError

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def ranges(most, step=1):
    return st.lists(st.integers(1, most), min_size=3, max_size=3).map(lambda v: Range(*(step * n for n in sorted(v))))


def profiles(sides, batch, tokens):
    return st.builds(Profile, st.just(""), ranges(sides, 8), ranges(sides, 8), ranges(batch), ranges(tokens))


def test_full_spec():
    profile = parse_profile("name=hires,size=512:1024:1024,batch=1:1:4,tokens=75:75:150")
    assert profile == Profile("hires", (size := Range(512, 1024, 1024)), size, Range(1, 1, 4), Range(75, 75, 150))
    assert profile.describe() == "512x512 to 1024x1024 (best at 1024x1024), 1-4 images, up to 150 tokens"


def test_defaults_and_loose_typing():
    profile = parse_profile(" Width = 512, height=768 ,")
    assert profile == Profile("512x768", Range(512, 512, 512), Range(768, 768, 768), Range(1, 1, 1), Range(75, 75, 150))
    assert profile.describe() == "512x768, 1 image, up to 150 tokens"
    assert parse_profile("size=512,height=768") == profile


def test_shapes_are_those_sent_to_the_unet():
    shapes = parse_profile("width=256:512:1024,height=384:768:768,batch=1:2:4,tokens=75:100:350").shapes(768)
    assert shapes == {
        "latent": ((1, 4, 48, 32), (4, 4, 96, 64), (8, 4, 96, 128)),
        "context": ((1, 77, 768), (4, 154, 768), (8, 385, 768)),
    }
    assert parse_profile("size=32").shapes(16, scale=2)["latent"].opt == (2, 4, 16, 16)


def test_description_rounds_tokens_to_chunks():
    assert parse_profile("size=512,tokens=100:100:160").describe().endswith("76-225 tokens")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size=768:512:1024", "size has min 768 above opt 512"),
        ("size=512,batch=1:8:4", "batch has opt 8 above max 4"),
        ("size=512,steps=20", "Unknown profile key 'steps'"),
        ("size=512,batch=1,batch=2", "batch twice"),
        ("width=512,height=500", "height 500 is not a multiple of 8; use 496 or 504"),
        ("size=80000", "size 80000 is out of range"),
        ("size=0", "size 0 is out of range"),
        ("size=512,batch=0", "batch 0 is out of range"),
        ("size=512,tokens=1000000", "tokens 1000000 is out of range"),
        ("size=-512", "size is '-512'"),
        ("size=512:768", "three as min:opt:max"),
        ("size=512x768", "give width= and height="),
        ("512", "not key=value"),
        ("", "no size"),
        ("width=512", "no height"),
        ("size=512,width=512,height=512", "drop size"),
        ("name=,size=512", "name ''"),
        ("name=../up,size=512", "name '../up'"),
        ("name=two words,size=512", "name 'two words'"),
        ("name=--force,size=512", "name '--force'"),
        (f"name={'n' * 81},size=512", "1 to 80"),
        ("size=" + "9" * 5000, "at most 1000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(RequestError) as error:
        parse_profile(text)
    assert message in str(error.value)


@quick
@given(profiles(2048, 256, 9600))
def test_spec_round_trips(profile):
    assert parse_profile(profile.spec()) == profile


@quick
@given(st.lists(profiles(2, 2, 2), min_size=2, max_size=12))
def test_different_ranges_get_different_default_names(some):
    assert len({profile.name for profile in some}) == len(set(some))


@quick
@given(st.lists(st.sampled_from(["size=", "name=", "batch=", "width=", "512", "8", "٨", "²", ":", ",", "=", "é", " "])))
def test_any_text_is_parsed_or_refused(pieces):
    try:
        profile = parse_profile("".join(pieces))
    except RequestError:
        return
    assert parse_profile(profile.spec()) == profile


def test_presets():
    assert [profile.spec() for profile in preset("Hires")] == [
        "name=512-768,size=512:512:768,batch=1:1:4,tokens=75:75:150",
        "name=512-1024,size=512:1024:1024,batch=1:1:4,tokens=75:75:150",
    ]
    assert {(1024, 1024), (832, 1216), (1344, 768)} <= {(p.width.opt, p.height.opt) for p in preset("sdxl")}
    everything = {profile for group in PRESETS.values() for profile in group}
    assert len({profile.name for profile in everything}) == len(everything)
    with pytest.raises(RequestError, match=r"'huge'.*512-768"):
        preset("huge")
