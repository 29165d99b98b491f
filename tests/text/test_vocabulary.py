import json
import sys

import pytest
import tokenizers

from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.families.common.tokens import read_vocabulary
from impasto.text.vocabulary import QWEN_VOCABULARY, T5_VOCABULARY


def test_published_ids():
    chat = QWEN_VOCABULARY.chat("Hello world", thinking=False)
    ids = (151644, 872, 198, 9707, 1879, 151645, 198, 151644, 77091, 198, 151667, 271, 151668, 271)
    assert QWEN_VOCABULARY.tokens(chat, 512) == ((ids, 151643), ())
    assert T5_VOCABULARY.tokens("Hello world", 512) == (((8774, 296, 1), 0), ())
    assert T5_VOCABULARY.tokens("", 512)[0].padded(3) == (1, 0, 0)


def test_a_prompt_that_is_cut_short_keeps_its_end_mark_and_gets_a_note():
    assert T5_VOCABULARY.tokens("Hello world", 3)[1] == ()
    tokens, (note,) = T5_VOCABULARY.tokens("Hello world, and all", 3)
    assert tokens.ids == (8774, 296, 1) and "6 tokens" in note and "', and all'" in note


def test_text_that_is_not_unicode_is_named():
    with pytest.raises(RequestError, match="not valid Unicode"):
        T5_VOCABULARY.tokens("a \udc80", 512)


@pytest.fixture
def folder(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "fox": 1, "user": 2, "PAD": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"pad_token": {"content": "PAD"}, "chat_template": "{{ messages[0].role }} {{ messages[0].content }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_a_folders_own_tokenizer_and_template(folder):
    vocabulary = read_vocabulary(folder, QWEN_VOCABULARY)
    assert vocabulary.tokens(vocabulary.chat("fox {{", thinking=True), 9)[0] == ((2, 1, 0), 3)
    (folder / "chat_template.jinja").write_text("{{ enable_thinking }}")
    assert read_vocabulary(folder, QWEN_VOCABULARY).chat("", thinking=False) == "False"
    assert read_vocabulary(folder / "absent", T5_VOCABULARY) == T5_VOCABULARY


def test_a_folder_with_only_words_and_merges(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"ab": 0, "b": 1, "a": 2}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    added = {"4": {"content": "<x>"}, "3": {"content": "<|endoftext|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    assert read_vocabulary(tmp_path, QWEN_VOCABULARY).tokens("bab<x>", 9)[0] == ((1, 0, 4), 3)


def test_what_is_broken_or_missing_is_named(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{% if")
    (folder / "tokenizer.json").write_text("{}")
    vocabulary = read_vocabulary(folder, QWEN_VOCABULARY)
    with pytest.raises(ModelError, match="chat template fails"):
        vocabulary.chat("fox", thinking=True)
    with pytest.raises(ModelError, match=r"tokenizer\.json as a tokenizer"):
        vocabulary.tokens("fox", 9)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImpastoError, match="pip install tokenizers"):
        vocabulary.tokens("fox", 9)
