import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.text.prompts import Chunk, Embedding, apply_emphasis, parse_prompt
from impasto.text.tokenizer import BOS, EOS, encode

seeded = settings(max_examples=200, derandomize=True, deadline=None)


def tokens_of(text):
    return [token for chunk in parse_prompt(text) for token in chunk.tokens]


def assert_reads_as(text, runs):
    assert tokens_of(text) == [token for words, _ in runs for token in encode(words)]
    weights = [weight for chunk in parse_prompt(text) for weight in chunk.token_weights]
    assert weights == pytest.approx([weight for words, weight in runs for _ in encode(words)])


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("a (red) [cat]", [("a", 1), ("red", 1.1), ("cat", 1 / 1.1)]),
        ("((red: 1.5 ) cat) (dog:-.5)", [("red", 1.65), ("cat", 1.1), ("dog", -0.5)]),
        ("a (red [cat", [("a", 1), ("red", 1.1), ("cat", 1)]),
        ("(a [b) c] d", [("a", 1.1), ("b", 1), ("c", 1 / 1.1), ("d", 1)]),
        ("(sun)(flower)", [("sunflower", 1.1)]),
        ("(sun)flower", [("sun", 1.1), ("flower", 1)]),
        (r"\(a\) \[b\] c\\d e\f", [("(a) [b] c\\d ef", 1)]),
        (r"\\(a)", [("\\", 1), ("a", 1.1)]),
        ("a) b] c:1.2)", [("a) b] c:1.2)", 1)]),
        ("(ratio 16:9 wide) (a:b:2)", [("ratio 16:9 wide", 1.1), ("a:b", 2)]),
        ("break BREAKFAST", [("break breakfast", 1)]),
        ("a <lora:ink wash 1.5:0.6> cat <3", [("a cat <3", 1)]),
    ],
)
def test_emphasis(text, runs):
    assert_reads_as(text, runs)


def bracketed(children):
    brackets = st.sampled_from([("(", ")", 1.1), ("[", "]", 1 / 1.1), ("(", ":0.5)", 0.5), ("", "", 1)])
    return st.builds(
        lambda b, inner: (
            b[0] + "".join(text for text, _ in inner) + b[1],
            [(word, weight * b[2]) for _, runs in inner for word, weight in runs],
        ),
        brackets,
        st.lists(children, max_size=4),
    )


@seeded
@given(st.recursive(st.sampled_from(["red ", "cat ", ", "]).map(lambda word: (word, [(word, 1)])), bracketed))
def test_nested_weights_multiply(tree):
    assert_reads_as(*tree)


@seeded
@given(st.text("ab ()[]\\:1.,|\n"))
def test_escaped_text_is_read_literally(text):
    escaped = re.sub(r"[\\()\[\]]", r"\\\g<0>", text)
    assert_reads_as(escaped, [(text, 1)])


@seeded
@given(st.lists(st.sampled_from([*"()[]\\:.,|<>-", " BREAK ", "1", "cat " * 30, ":2)", "<lora:"])).map("".join))
def test_any_text_gives_whole_chunks_or_a_request_error(text):
    with contextlib.suppress(RequestError):
        assert {(len(chunk.ids(0)), len(chunk.weights)) for chunk in parse_prompt(text)} == {(77, 77)}


def test_padding():
    assert parse_prompt("") == parse_prompt(" \n") == [Chunk()]
    [chunk] = parse_prompt("(a:2)")
    assert chunk.ids(EOS) == [BOS, 320] + [EOS] * 75
    assert chunk.ids(0) == [BOS, 320, EOS] + [0] * 74
    assert chunk.weights == [1, 2] + [1] * 75


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("a " * 75, [75]),
        ("a " * 151, [75, 75, 1]),
        ("a BREAK a a", [1, 2]),
        ("BREAK a BREAK BREAK a BREAK", [0, 1, 0, 1]),
        ("a " * 75 + "BREAK a", [75, 1]),
        ("(a BREAK a)", [1, 1]),
        ("a " * 55 + ", " + "a " * 20, [56, 20]),
        ("a " * 54 + ", " + "a " * 21, [75, 1]),
        ("a " * 60 + ", " + "a " * 14, [75]),
        ("a " * 60 + ", " + "a " * 14 + ", a", [75, 2]),
        ("a " * 60 + ", a a a a , " + "a " * 10, [66, 10]),
        ("a " * 74 + ", a", [75, 1]),
    ],
    ids=lambda value: str(value) if isinstance(value, list) else "",
)
def test_chunk_boundaries(text, lengths):
    assert [len(chunk.tokens) for chunk in parse_prompt(text)] == lengths


def test_a_moved_phrase_keeps_its_weights():
    assert_reads_as(
        "a " * 70 + ", (red fox:2) in deep snow", [("a " * 70 + ",", 1), ("red fox", 2), ("in deep snow", 1)]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a" * 20_001, "20,000"),
        ("a " * 4801, "64 chunks"),
        ("BREAK " * 65, "64 chunks"),
        ("([" * 33, "64 deep"),
        ("(a:1.2.3)", "not a number"),
        ("((a:100):100)", "weight of 10000"),
        ("((a:0):" + "9" * 400 + ")", "weight of nan"),
    ],
    ids=lambda value: value[:16],
)
def test_refusals(text, message):
    with pytest.raises(RequestError, match=message):
        parse_prompt(text)


def test_the_longest_prompt_is_accepted():
    assert len(parse_prompt("a " * 4800)) == 64


WEIGHTS = [1.0, 1.5, 1.5, 0.5] + [1.0] * 73


def encoding(mean):
    return np.random.default_rng(0).normal(mean, 1, (77, 64)).astype(np.float32)


def test_emphasis_scales_rows_and_restores_the_mean():
    hidden = encoding(-0.1)
    result = apply_emphasis(hidden, WEIGHTS)
    gains = result / hidden
    assert result.dtype == np.float32
    np.testing.assert_allclose(gains[:, 0] / gains[0, 0], WEIGHTS, rtol=1e-5)
    assert result.mean() == pytest.approx(hidden.mean(), rel=1e-5)
    assert abs(gains[0, 0] - 1) > 1e-3


def test_no_emphasis_changes_nothing():
    np.testing.assert_array_equal(apply_emphasis(encoding(0), [1.0] * 77), encoding(0))


@pytest.mark.parametrize(("old_sum", "new_sum"), [(0, 0), (0, 5), (5, 0), (5, 0.01), (0.1, 5), (5, -5)])
def test_a_mean_near_zero_is_not_restored(old_sum, new_sum):
    hidden = encoding(0)
    hidden -= hidden.mean(axis=1, keepdims=True)
    hidden[1, 0] += 2 * (new_sum - old_sum)
    hidden[0, 0] += old_sum - 2 * (new_sum - old_sum)
    np.testing.assert_allclose(apply_emphasis(hidden, WEIGHTS), hidden * np.array(WEIGHTS)[:, None], rtol=1e-6)


def embedding(name, count):
    return Embedding(name, (np.arange(count, dtype=np.float32)[:, None] + 1,))


def places(text, *embeddings):
    return [(len(chunk.tokens), [(p, e.name) for p, e in chunk.embeddings]) for chunk in parse_prompt(text, embeddings)]


def test_an_embedding_is_triggered_by_the_tokens_of_its_name():
    short, long, bracketed = embedding("bad-hands", 2), embedding("bad-hands-5", 3), embedding("oil (v2)", 1)
    found = places(r"a BAD-hands-5, bad-hands bad-handsome oil \(v2\)", short, long, bracketed, embedding(" ", 1))
    assert found == [(11, [(1, "bad-hands-5"), (5, "bad-hands"), (10, "oil (v2)")])]


def test_an_embeddings_vectors_take_its_weight_and_their_rows():
    [chunk] = parse_prompt("a (ink:1.5) b", [embedding("ink", 2)])
    assert chunk.token_weights == (1, 1.5, 1.5, 1)
    chunk.insert_embeddings(rows := np.zeros((77, 1), np.float32), 0)
    assert rows[:, 0].tolist() == [0, 0, 1, 2] + [0] * 73


def test_an_embedding_is_never_split_between_chunks():
    ink = embedding("ink", 8)
    assert places("a " * 67 + "ink", ink) == [(75, [(67, "ink")])]
    assert places("a " * 68 + "ink b", ink) == [(68, []), (9, [(0, "ink")])]
    assert places("a " * 60 + ", b ink" + " c" * 6, ink) == [(61, []), (15, [(1, "ink")])]  # it moves with its phrase


@seeded
@given(st.lists(st.sampled_from(["ink ", "oil ", ", ", "a " * 17, " BREAK "]), max_size=30))
def test_chunks_hold_every_embedding_whole(words):
    chunks = parse_prompt("".join(words), [embedding("ink", 8), embedding("oil", 75)])
    placed = [(chunk.tokens[place : place + len(e)], e) for chunk in chunks for place, e in chunk.embeddings]
    assert [e.name for _, e in placed] == [word.strip() for word in words if word in ("ink ", "oil ")]
    assert all(tokens == (0,) * len(e) for tokens, e in placed) and all(len(chunk.tokens) <= 75 for chunk in chunks)
