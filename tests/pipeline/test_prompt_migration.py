"""Recorded prompts mean what they meant to the program that drew them."""

import contextlib
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.pipeline.png_text.migrate import migrated, version_field
from impasto.text.editing import Timeline
from impasto.text.lora_tags import check_tags, without_tags
from impasto.text.prompts import parse_prompt
from impasto.text.syntax import WebUiSyntax

RELEASE = {"Version": "Impasto 0.1.0"}
MARKS = [*"()[]{}|:#/*\\\n, ", "a", "2", ".5", "AND", " BREAK ", "<lora:a>", "<lora:", "embedding:"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MARKS), max_size=20).map("".join))
def test_any_released_prompt_keeps_its_tokens_and_weights(text):
    want = None
    with contextlib.suppress(RequestError):  # the release read emphasis alone, and did not know this word
        want = parse_prompt(without_tags(text).replace("embedding", "Embedding"))
    if want:
        prompt, _, _ = migrated(text, "", RELEASE)
        assert WebUiSyntax().resolve(prompt, Random(0)) == (prompt, []) and check_tags(prompt, negative=False) == []
        [part], _ = WebUiSyntax().parts(prompt, [Timeline(4, 4)], negative=False)
        assert [parse_prompt(entry) for entry in part.entries] == [want]


@pytest.mark.parametrize(
    ("tag", "now"),
    [
        ("<lyco:a:0.50:unet=1>", "<lyco:a:0.50:unet=1>"),
        ("<lora:a:0.5:1:8:lbw=MIDD>", "<lora:a:0.5:1>"),
        ("<lora:a:1:MIDD>", ""),
        ("<lora:gone:1>", ""),
        ("<hypernet:a:1>", ""),
    ],
)
def test_a_released_tag_keeps_only_what_was_applied(tag, now):
    assert migrated(f"fox{tag}", "", RELEASE | {"Lora hashes": "a: 12ab"})[0] == f"fox{now}"


def test_a_new_record_is_marked_only_if_it_has_to_be():
    assert version_field("a (fox:1.2) <lora:a:1>", "[blur]", "a: 12ab") == {}
    for prompts in (("[a|b]", ""), ("a", "[b:c:2]"), ("<lora:a:1:lbw=MIDD>", "")):
        assert migrated(*prompts, RELEASE | version_field(*prompts, "a: 12ab")) == (*prompts, RELEASE)


TEXT = "[a:b:2] AND {c|d} // embedding:e # f"


@pytest.mark.parametrize(
    ("fields", "now"),
    [
        ({"Version": "v1.10.1"}, r"[a:b:2] AND \{c|d} \// embedding\:e # f"),
        ({"Version": "f2.0.1v1.10.1"}, r"[a:b:2] AND \{c|d} \// embedding\:e # f"),
        ({"Version": "v1.6.0"}, r"[a:b:2] AND \{c|d} \// embedding\:e \# f"),
        ({"Version": "ComfyUI"}, r"\[a:b:2\] and \{c|d} \// embedding:e \# f"),
        ({"Version": "f2.0.1v1.10.1", "Distilled CFG Scale": "3.5"}, TEXT),
        ({}, TEXT),
    ],
)
def test_other_programs_prompts(fields, now):
    assert migrated(TEXT, TEXT, fields) == (now, now, fields)
