"""Prompts as AUTOMATIC1111's web UI reads them: emphasis, BREAK, and chunks of 75 tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from impasto.errors import RequestError
from impasto.text.tokenizer import BOS, EOS, encode

CHUNK_TOKENS = 75
MAX_CHARACTERS = 20_000
MAX_CHUNKS = 64
MAX_NESTING = 64
MAX_WEIGHT = 1000

_COMMA = 267
_COMMA_REACH = 20  # a full chunk is cut at a comma among its last this many tokens
_BRACKET_WEIGHTS = {"(": 1.1, "[": 1 / 1.1}
_OPENERS = {")": "(", "]": "["}

_LEXEME = re.compile(
    r"""
      \\ (?P<escaped> [\\()\[\]]? )
    | (?P<open> [(\[] )
    | : \s* (?P<weight> [+-]? [.\d]+ ) \s* \)
    | (?P<close> [)\]] )
    | (?P<break> \bBREAK\b )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_NETWORK_TAG = re.compile(r"<(?:lora|lyco|hypernet):[^<>]+>")
_SCHEDULING = re.compile(r"\\.|(?P<switch>:\s*[+-]?[.\d]+\s*\])|[()\[\]|]", re.DOTALL)


@dataclass(frozen=True)
class Chunk:
    """What a text encoder sees in one call: up to 75 tokens, each with its weight."""

    tokens: tuple[int, ...] = ()
    token_weights: tuple[float, ...] = ()

    def ids(self, pad: int) -> list[int]:
        """77 ids. CLIP-L pads with EOS, OpenCLIP with 0."""
        return [BOS, *self.tokens, EOS, *[pad] * (CHUNK_TOKENS - len(self.tokens))]

    @property
    def weights(self) -> list[float]:
        """77 weights, one for each of `ids`."""
        return [1.0, *self.token_weights, *[1.0] * (CHUNK_TOKENS + 1 - len(self.tokens))]


@dataclass
class _Piece:
    text: str | None  # None is a BREAK
    weight: float = 1.0


def parse_prompt(text: str) -> list[Chunk]:
    """At least one chunk. Network tags are left out; see `unsupported_syntax`."""
    _check_length(text)
    chunks = []
    for chunk in _chunks(_weighted_pieces(_NETWORK_TAG.sub("", text))):
        chunks.append(chunk)
        if len(chunks) > MAX_CHUNKS:
            raise RequestError(
                f"The prompt needs more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens. "
                "Shorten it or use fewer BREAKs."
            )
    return chunks or [Chunk()]


def unsupported_syntax(text: str) -> list[str]:
    """A note for each kind of syntax that A1111 would act on and `parse_prompt` does not."""
    _check_length(text)
    notes = [
        f"{tag} is ignored: LoRAs and other extra networks are not supported."
        for tag in dict.fromkeys(_NETWORK_TAG.findall(text))
    ]
    text = _NETWORK_TAG.sub("", text)
    notes += [f"{kind} is not supported: it is read as text in square brackets." for kind in _scheduling_kinds(text)]
    if re.search(r"\bAND\b", text):
        notes.append('Combining prompts with AND is not supported: it is read as the word "and".')
    return notes


def apply_emphasis(hidden: NDArray[np.float32], weights: Sequence[float]) -> NDArray[np.float32]:
    """Scale each row of one chunk's [77, width] encoding by its weight, then restore the mean of the whole.

    Near a mean of zero the restoring factor is arbitrary and could flip or blow up the prompt, so it is left out.
    """
    if all(weight == 1 for weight in weights):
        return hidden
    original = hidden.astype(np.float64)
    weighted = original * np.asarray(weights)[:, None]
    old_size, new_size = np.abs(original).mean(), np.abs(weighted).mean()
    old_mean, new_mean = original.mean(), weighted.mean()
    if abs(old_mean) > 1e-5 * old_size and new_mean != 0:  # a smaller mean is rounding error
        factor = old_mean / new_mean
        if 0.1 <= factor * new_size / old_size <= 10:
            weighted *= factor
    return np.asarray(weighted, hidden.dtype)


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_CHARACTERS:,}.")


def _weighted_pieces(text: str) -> list[_Piece]:
    """The text without its markup. The two kinds of bracket nest independently, as in A1111."""
    pieces: list[_Piece] = []
    starts: dict[str, list[int]] = {"(": [], "[": []}

    def close(opener: str, weight: float) -> None:
        for piece in pieces[starts[opener].pop() :]:
            piece.weight *= weight

    for lexeme in _LEXEME.finditer(text):
        kind, written = lexeme.lastgroup, lexeme[0]
        if kind == "open":
            starts[written].append(len(pieces))
            if sum(map(len, starts.values())) > MAX_NESTING:
                raise RequestError(
                    f"The prompt nests brackets more than {MAX_NESTING} deep. "
                    "Write a weight as (word:1.5), and a literal bracket as \\( or \\[."
                )
        elif kind == "weight" and starts["("]:
            close("(", _number(lexeme["weight"]))
        elif kind == "close" and starts[opener := _OPENERS[written]]:
            close(opener, _BRACKET_WEIGHTS[opener])
        elif kind == "break":
            pieces.append(_Piece(None))
        else:
            pieces.append(_Piece(lexeme["escaped"] if kind == "escaped" else written))
    for opener, unclosed in starts.items():
        while unclosed:
            close(opener, _BRACKET_WEIGHTS[opener])
    return pieces


def _number(written: str) -> float:
    try:
        return float(written)
    except ValueError:
        raise RequestError(f"The prompt weight {written[:20]!r} is not a number. Write it as (word:1.2).") from None


def _weighted_tokens(pieces: list[_Piece]) -> Iterator[tuple[int, float] | None]:
    """Each run of equal weight is tokenized alone. None is a BREAK."""
    for weight, run in groupby(pieces, key=lambda piece: None if piece.text is None else piece.weight):
        if weight is None:
            yield from (None for _ in run)
        elif abs(weight) <= MAX_WEIGHT:
            yield from ((token, weight) for token in encode("".join(piece.text or "" for piece in run)))
        else:
            raise RequestError(f"The prompt has a weight of {weight:g}. Keep weights within {MAX_WEIGHT} of zero.")


def _chunks(pieces: list[_Piece]) -> Iterator[Chunk]:
    tokens: list[int] = []
    weights: list[float] = []

    def take(count: int) -> Chunk:
        chunk = Chunk(tuple(tokens[:count]), tuple(weights[:count]))
        del tokens[:count], weights[:count]
        return chunk

    for item in _weighted_tokens(pieces):
        if item is None:
            yield take(len(tokens))
            continue
        token, weight = item
        if len(tokens) == CHUNK_TOKENS:
            # Keep a phrase whole by moving it to the next chunk, unless this token ends it anyway.
            tail = tokens[-_COMMA_REACH:][::-1]
            yield take(CHUNK_TOKENS - (tail.index(_COMMA) if token != _COMMA and _COMMA in tail else 0))
        tokens.append(token)
        weights.append(weight)
    if tokens:
        yield take(len(tokens))


def _scheduling_kinds(text: str) -> list[str]:
    kinds = set()
    brackets: list[str] = []
    for mark in _SCHEDULING.finditer(text):
        written, inside = mark[0], brackets[-1] if brackets else ""
        if written in _BRACKET_WEIGHTS:
            brackets.append(written)
        elif written == "|" and inside == "[":
            brackets[-1] = "[|"
        elif written == ")" and inside == "(":
            brackets.pop()
        elif (written == "]" or mark["switch"]) and inside.startswith("["):
            brackets.pop()
            if mark["switch"]:
                kinds.add("Prompt editing, [from:to:when],")
            if inside == "[|":
                kinds.add("Alternation, [a|b],")
    return sorted(kinds)
