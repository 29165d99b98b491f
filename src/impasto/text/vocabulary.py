"""Prompts to token ids for T5 and Qwen, through the `tokenizers` library. No character of a prompt is syntax."""

import gzip
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from impasto.errors import ImpastoError, ModelError
from impasto.text.tokenizer import BYTE_SYMBOLS, utf8

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_FILE_BYTES = 100_000_000  # Qwen3's tokenizer.json has 11 million

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_ADDED = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
    <tool_response> </tool_response> <think> </think>
"""


class Tokens(NamedTuple):
    """A prompt's ids, and the id that fills the rest of an encoder's call."""

    ids: tuple[int, ...]
    pad: int

    def padded(self, length: int) -> tuple[int, ...]:
        return self.ids + (self.pad,) * (length - len(self.ids))


@dataclass(frozen=True)
class Vocabulary:
    """Where a tokenizer comes from, and its settings. The file is read when it is first needed."""

    path: Path  # a tokenizer.json, or the merges.txt of a byte-level BPE that splits words as Qwen's does
    pad_token: str
    added_tokens: tuple[str, ...] = ()  # for a merges.txt, in the order of their ids
    chat_template: str | None = None  # in Jinja; None for Qwen3's own
    pads_left: bool = False

    def tokens(self, text: str, limit: int) -> tuple[Tokens, tuple[str, ...]]:
        """At most `limit` ids, with any end mark that the tokenizer adds, and a note if the text was cut short."""
        utf8(text)
        tokenizer = _tokenizer(self.path, self.added_tokens)
        if (pad := tokenizer.token_to_id(self.pad_token)) is None:
            raise ModelError(f"{self.path} lacks its padding token, {self.pad_token[:40]!a}. Download it again.")
        encoding = tokenizer.encode(text, add_special_tokens=False)
        marks, notes = tokenizer.num_special_tokens_to_add(False), []
        if (count := len(encoding) + marks) > limit:
            lost = text[encoding.offsets[limit - marks][0] :].strip()
            notes.append(f"A prompt of {count} tokens was cut short to {limit}. All from {lost[:40]!r} on is lost.")
            encoding.truncate(limit - marks)
        return Tokens(tuple(tokenizer.post_process(encoding).ids), pad), tuple(notes)

    def chat(self, prompt: str, *, thinking: bool) -> str:
        """The prompt as a user's only message, followed by the start of the answer."""
        if self.chat_template is None:
            no_thoughts = "" if thinking else "<think>\n\n</think>\n\n"
            return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{no_thoughts}"
        messages = [{"role": "user", "content": prompt}]
        try:
            template = _template(self.chat_template)
            return str(template.render(messages=messages, add_generation_prompt=True, enable_thinking=thinking))
        except Exception as error:  # a template can fail with any of Python's errors
            raise ModelError(f"The model's chat template fails ({str(error)[:200]}). Download it again.") from error


T5_VOCABULARY = Vocabulary(Path(__file__).with_name("t5_tokenizer.json.gz"), "<pad>")
QWEN_VOCABULARY = Vocabulary(
    Path(__file__).with_name("qwen_merges.txt.gz"), "<|endoftext|>", tuple(_QWEN_ADDED.split())
)


@lru_cache(4)
def _template(source: str) -> Any:
    """Jinja's sandbox lets a template reach only the values that it is given. The settings are transformers'."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    options = ["jinja2.ext.loopcontrols"]
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=options).from_string(source)


def _tokenizer(path: Path, added_tokens: Sequence[str]) -> "Tokenizer":
    try:
        return _loaded(path, path.stat().st_mtime_ns, added_tokens)
    except ImportError as error:
        raise ImpastoError(
            "This model's prompts need the tokenizers package, which is not installed. Run `pip install tokenizers`; "
            "in Termux, `pkg install rust` first."
        ) from error
    except Exception as error:  # the library raises the base class
        raise ModelError(f"Cannot read {path} as a tokenizer ({str(error)[:200]}). Download it again.") from error


@lru_cache(4)
def _loaded(path: Path, modified: int, added_tokens: Sequence[str]) -> "Tokenizer":
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(_text(path)) if ".json" in path.suffixes else _byte_pairs(path, added_tokens)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _byte_pairs(path: Path, added_tokens: Iterable[str]) -> "Tokenizer":
    """Without a vocab.json beside the merges, the ids are the 256 bytes and then one for each merge."""
    from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

    if (words := path.with_name("vocab.json")).is_file():
        model = models.BPE.from_file(str(words), str(path))
    else:
        merges = [line.partition(" ")[::2] for line in _text(path).split("\n") if line]
        model = models.BPE({word: n for n, word in enumerate([*BYTE_SYMBOLS, *map("".join, merges)])}, merges)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), to_bytes])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added_tokens])
    return tokenizer


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode("utf-8-sig")
