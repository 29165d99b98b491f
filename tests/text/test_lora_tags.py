import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.text.lora_tags import LoraTag, check_tags, format_tag, parse_tag, written_tags
from impasto.text.prompts import parse_prompt


def lora_tags(prompt):
    return [parse_tag(written) for written in written_tags(prompt)]


@pytest.mark.parametrize(
    ("tag", "want"),
    [
        ("<lora:ink>", ("ink", 1, 1)),
        ("<lora:ink wash 1.5:0.6>", ("ink wash 1.5", 0.6, 0.6)),
        ("<LoRA: ink : -.5 : 2 >", ("ink", -0.5, 2)),
        ("<lyco:[a] (b) 墨:1e-1>", ("[a] (b) 墨", 0.1, 0.1)),
        ("<lora:ink:te=0.3>", ("ink", 0.3, 0.3)),
        ("<lora:ink:unet=0.3>", ("ink", 1, 0.3)),
        ("<lora:ink:unet=0.3:0.5>", ("ink", 0.5, 0.3)),
        ("<lora:ink:1:2:te=3>", ("ink", 3, 2)),
        ("<lora:lr=1e-4:0>", ("lr=1e-4", 0, 0)),
        ("<lora:ink:lbw=MIDD>", ("ink", 1, 1, "MIDD")),
        ("<lora:ink:0.5:OUTS>", ("ink", 0.5, 0.5, "OUTS")),
        ("<lyco:ink:1:2:1,0, 0.5,1>", ("ink", 1, 2, "1,0, 0.5,1")),
    ],
)
def test_forms(tag, want):
    assert lora_tags(f"a (cat {tag}) <3") == [LoraTag(*want)]
    assert parse_prompt(f"a (cat {tag}) <3") == parse_prompt("a (cat ) <3")
    assert check_tags(tag, negative=False) == []
    assert parse_tag(format_tag(*want)) == LoraTag(*want)


@pytest.mark.parametrize(
    "text",
    ["<lora::1>", "<lora:a:0,8>", "<lora:a:>", "<lora:a:nan>", "<lora:a:1:inf>", r"<lora:C:\a>", "<lora:a>" * 65],
)
def test_malformed(text):
    with pytest.raises(RequestError):
        lora_tags(text)


@pytest.mark.parametrize("field", ["8", "dyn=8", "stop=10", "lbwe=ATTNON"])
def test_a_field_that_would_have_no_effect_is_refused(field):
    with pytest.raises(RequestError, match=f", {field} is not supported"):
        parse_tag(f"<lora:a:1:1:{field}>")


def test_a_hypernetwork_is_refused_and_a_tag_in_the_negative_loads_nothing():
    with pytest.raises(RequestError, match="Remove <hypernet:b:1>"):
        check_tags("<lora:a><hypernet:b:1>", negative=False)
    [note] = check_tags("<lora:a:1>", negative=True)
    assert note.startswith("<lora:a:1> is ignored in the negative prompt")


@pytest.mark.parametrize("slip", ["<lora:a:0.5", "< lora:a:0.5>", "<lyco :a>", "<lora:>", "<lora:a <lora:b>"])
def test_a_tag_with_a_slip_is_refused(slip):
    with pytest.raises(RequestError, match="not a whole LoRA tag"):
        check_tags(f"a cat {slip}", negative=False)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<lora:", "<lora:a:", "te", "unet", "1e9", *"<>:=1-. "])).map("".join))
def test_any_text_gives_usable_tags_or_a_request_error(text):
    with contextlib.suppress(RequestError):
        assert all(tag.name and abs(tag.text) <= 1000 and abs(tag.unet) <= 1000 for tag in lora_tags(text))
