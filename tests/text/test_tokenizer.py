import gzip
import json
import random
from importlib.resources import files

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.shared import shared_file

from impasto.errors import RequestError
from impasto.text.tokenizer import BOS, EOS, encode

MERGES = gzip.decompress(files("impasto.text").joinpath("clip_merges.txt.gz").read_bytes()).decode().split("\n")
# Scripts whose categories are the same in every Unicode version that Python and transformers may carry.
CHARACTERS = st.one_of(
    st.characters(max_codepoint=0x7F),
    st.characters(max_codepoint=0x36F),
    st.sampled_from("ΣΟΔЖж猫の한٣Ⅷ½🚀❤\ufe0f\u200b\u2003\u2028\u3000\u2019"),
)
# Special tokens in mixed case are left out: we read them as plain text, and transformers splits around them.
FRAGMENTS = st.sampled_from(["'s", "'re", "'LL", " ", "aaa", "!!!", "photo", "ing", "<|endoftext|>", "<|startoftext|>"])


@pytest.fixture(scope="module")
def oracle():
    from transformers import CLIPTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    symbols = list(bytes_to_unicode().values())
    tokens = [*symbols, *(s + "</w>" for s in symbols), *(merge.replace(" ", "") for merge in MERGES)]
    vocabulary = {token: i for i, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[tuple(merge.split(" ")) for merge in MERGES])
    return lambda text: tokenizer(text, add_special_tokens=False)["input_ids"]


def test_merge_list_is_stable_diffusions():
    published = gzip.decompress(shared_file("vectors", "clip_merges.txt.gz").read_bytes()).decode()
    assert published.rstrip("\n").split("\n")[1:] == MERGES


def test_matches_the_vectors():
    vectors = json.loads(shared_file("vectors", "clip_tokens.json").read_text(encoding="utf-8"))
    assert (vectors["bos"], vectors["eos"]) == (BOS, EOS)
    assert [encode(case["text"]) for case in vectors["cases"]] == [case["ids"] for case in vectors["cases"]]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(text=st.lists(st.one_of(st.text(CHARACTERS, max_size=6), FRAGMENTS)).map("".join))
@example(text="ΟΔΟΣ İ a\x1cb\x85c!<|endoftext|>")
def test_matches_transformers(oracle, text):
    assert encode(text) == oracle(text)


def test_a_very_long_word_matches_transformers(oracle):
    word = "".join(random.Random(0).choices("aaeeiostnrl", k=20_000))
    assert encode(word) == oracle(word)


def test_undecodable_bytes_from_a_command_line_are_refused():
    with pytest.raises(RequestError, match="UTF-8"):
        encode(b"caf\xe9".decode(errors="surrogateescape"))
