"""Comments, choices, AND and schedules. The expected schedules are those of A1111's parser."""

import contextlib
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.text.editing import Timeline, schedule
from impasto.text.prompts import parse_prompt
from impasto.text.syntax import PromptSyntax, WebUiSyntax

SYNTAX, TEN, HIRES = WebUiSyntax(), Timeline(10, 11), Timeline(10, 11, earlier=10)


def numbered(text, timeline=TEN):
    """The text at A1111's steps 1 to 10."""
    [texts], _ = schedule(text, [timeline])
    return texts[1:] or texts * 10


def parts(text, negative=False):
    return [(*part.entries, part.weight) for part in SYNTAX.parts(text, [TEN], negative=negative)[0]]


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("a [cat:dog:0.5] b", [(5, "a cat b"), (5, "a dog b")]),
        ("[cat:dog:0.39]", [(3, "cat"), (7, "dog")]),
        ("[snow: 4 ]", [(4, ""), (6, "snow")]),
        ("[snow::.7]", [(7, "snow"), (3, "")]),
        ("[cat:dog:0]", [(10, "dog")]),
        ("[cat:dog:1]", [(1, "cat"), (9, "dog")]),
        ("[cat:dog:1.0]", [(10, "cat")]),
        ("[cat:dog:-1e999]", [(10, "dog")]),
        ("([(cat:1.2):[dog]:2]:0.5)", [(2, "((cat:1.2):0.5)"), (8, "([dog]:0.5)")]),
        ("[a:[b:c:6]:2]", [(2, "a"), (4, "b"), (4, "c")]),
        ("[a|b|]", [(1, "a"), (1, "b"), (1, "")] * 3 + [(1, "a")]),
        ("[[a|b]:c:3]", [(1, "a"), (1, "b"), (1, "a"), (7, "c")]),
        ("((x][:y:z [d:3]", [(3, "((x][:y:z "), (7, "((x][:y:z d")]),
        ("[embedding:ink:4]", [(4, ""), (6, "embedding:ink")]),
        (r"[a\:b:c\]:4]", [(4, r"a\:b"), (6, r"c\]")]),
    ],
)
def test_schedules(text, runs):
    assert numbered(text) == [entry for count, entry in runs for _ in range(count)]


@pytest.mark.parametrize(
    "text",
    ["[a:b]", "[a:b:c:2]", r"\[a:b:2]", r"[a\|b]", "(a|b) |", "[a:b:2", "[a (b:2]", "[[a:b]:2]", "1:9]", "a\\"],
)
def test_what_is_no_schedule_stays_as_written(text):
    assert schedule(text, [TEN]) == ([[text]], [])


def test_the_first_entry_serves_two_calls_as_in_a1111():
    assert schedule("[a|b]", [Timeline(5, 5)])[0] == [list("aabab")]
    assert schedule("[a:b:0.5]", [Timeline(4, 4)])[0] == [list("aaab")]


@pytest.mark.parametrize(("when", "before"), [("0.5", 0), ("1.0", 0), ("1.5", 5), ("4", 0), ("13", 3), ("2.0", 10)])
def test_the_hires_pass_goes_on_counting(when, before):
    assert numbered(f"[a:b:{when}]", HIRES) == ["a"] * before + ["b"] * (10 - before)


def test_a_switch_that_never_comes_is_noted():
    assert "1.2 comes after the last step" in schedule("[blurry:1.2]", [TEN])[1][0]
    assert schedule("[blurry:1.2]", [TEN, HIRES])[1] == []


def test_and():
    assert parts("a:1.2 AND (b:2) : -.5 <lora:c AND d:1>AND e") == [("a", 1.2), (" (b:2) ", -0.5), (" e", 1)]
    assert parts("[a:b:3] AND c") == [("a ", "b ", 1), (" c", 1)]
    assert parts(r"a\\AND 16\:9") == [(r"a\\", 1), (r" 16\:9", 1)]
    for text in ("SAND and ANDES", r"a \AND b", "ratio 16:9"):
        assert parts(text) == [(text, 1)]
    assert parts("a AND b:2", negative=True) == [("a AND b:2", 1)]


@pytest.mark.parametrize(
    ("text", "kept", "comment"),
    [
        ("a cat # or a dog\n# [b|c] AND <lora:d>\nsnow", "a cat \n\nsnow", "'# or a dog' and 1 more"),
        ("a coat in #ff8800, wool", "a coat in", "'#ff8800, wool'"),
        ("a, // b\nc /* d\ne */f", "a, \nc f", "'// b' and 1 more"),
        (r"a \\# b", r"a \\", "'# b'"),
        (r"\#1 <lora:c#2:1> https://a.b/c \// /* open", None, None),
    ],
)
def test_comments(text, kept, comment):
    resolved, notes = SYNTAX.resolve(text, Random(0))
    assert resolved == (kept or text) and [comment in note for note in notes] == [True] * bool(comment)


def test_an_escaped_mark_is_text():
    assert parse_prompt(r"\#1 \AND \{a\|b\}") == parse_prompt("#1 and {a|b}")


@pytest.mark.parametrize(
    ("text", "outcomes"),
    [
        ("a {red|{blue|}} {{cat}}", {"a red {{cat}}", "a blue {{cat}}", "a  {{cat}}"}),
        ("{[a|b]|<lora:c|d>}", {"[a|b]", "<lora:c|d>"}),
        (r"{[a|b]} \{c|d} e|f {g|h", {r"{[a|b]} \{c|d} e|f {g|h"}),
    ],
)
def test_choices(text, outcomes):
    assert {SYNTAX.resolve(text, Random(seed))[0] for seed in range(30)} == outcomes


def test_a_family_without_syntax_loses_only_the_tags():
    text, syntax = "[a|b] AND {c|d} #ff8800 (e:2) // f", PromptSyntax()
    assert syntax.resolve(text, Random(0)) == (text, [])
    [part], notes = syntax.parts(f"{text} <lora:x:1>", [TEN, HIRES], negative=False)
    assert (part.entries, part.weight, notes) == ([text], 1, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a:" * 65, "more than 64 deep"),
        ("{a|" * 65, "more than 64 deep"),
        ("a AND " * 16, "at most 16"),
        ("a AND b:1001", "weight of 1001"),
        ("".join(f"[{'|'.join('abcdefg'[:n])}]" for n in (5, 6, 7)), "more than 128"),
        ("cat " * 4000 + f"[{'|'.join(map(str, range(20)))}]", "200,000 characters"),
    ],
)
def test_limits(text, message):
    with pytest.raises(RequestError, match=message):
        SYNTAX.parts(SYNTAX.resolve(text, Random(0))[0], [Timeline(999, 999)], negative=False)


MARKS = [*"()[]{}|:#/*\\\n ", "a", "2", ".5", " AND ", "<lora:a>", "embedding:"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MARKS), max_size=30).map("".join))
def test_the_recorded_text_resolves_to_itself(text):
    with contextlib.suppress(RequestError):
        resolved, _ = SYNTAX.resolve(text, Random(0))
        assert SYNTAX.resolve(resolved, Random(1)) == (resolved, [])
        assert all(part.entries for part in SYNTAX.parts(resolved, [TEN, HIRES], negative=False)[0])
