import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.pipeline.png_text.syntax import format_parameters, parse_parameters

AWKWARD = st.sampled_from(["Negative prompt:", "\n", "\r\n", " ", '"', "\\", ", ", ": ", "Steps: 1, Seed: 2, Size: 3"])
TEXT = st.lists(st.one_of(AWKWARD, st.text(max_size=4)), max_size=8).map("".join)
KEYS = st.sampled_from(["Steps", "Sampler", "CFG scale", "Model hash", "Hires upscaler", "X/Y-plot", "Version"])


def test_writes_a1111s_layout():
    fields = {"Steps": 20, "CFG scale": 7.5, "Clip skip": None, "Model": "é, b:1", "Size": "512x768"}
    settings_line = 'Steps: 20, CFG scale: 7.5, Model: "é, b:1", Size: 512x768'
    assert format_parameters("a\nb", "c", fields) == f"a\nb\nNegative prompt: c\n{settings_line}"
    assert format_parameters("a", "", fields) == f"a\n{settings_line}"
    assert format_parameters("", "c", fields) == f"Negative prompt: c\n{settings_line}"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXT, TEXT, st.dictionaries(KEYS, TEXT, min_size=3))
def test_round_trip(prompt, negative, fields):
    assert parse_parameters(format_parameters(prompt, negative, fields)) == (prompt, negative, fields)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("", "", {})),
        ("a cat\nstyle: ink, mood: calm", ("a cat\nstyle: ink, mood: calm", "", {})),
        ("a cat\nNegative prompt: blur\ndark", ("a cat", "blur\ndark", {})),
        (
            'a cat\nSteps: 4, Lora hashes: "a: 1, b: 2", Odd: "\\q", Seed: 1\n',
            ("a cat", "", {"Steps": "4", "Lora hashes": "a: 1, b: 2", "Odd": '"\\q"', "Seed": "1"}),
        ),
    ],
)
def test_reads_other_tools_text(text, expected):
    assert parse_parameters(text) == expected


def test_refuses_an_enormous_text():
    with pytest.raises(RequestError, match="limit"):
        parse_parameters("a" * 1_000_001)
