"""Prompts as AUTOMATIC1111's web UI reads them: emphasis, BREAK, embeddings, and chunks of 75 tokens."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from impasto.errors import RequestError
from impasto.text.lora_tags import without_tags
from impasto.text.tokenizer import BOS, EOS, encode

CHUNK_TOKENS = 75
MAX_CHARACTERS = 20_000
MAX_CHUNKS = 64
MAX_NESTING = 64
MAX_WEIGHT = 1000

# ComfyUI's mark of an embedding. Before a number and a closing bracket it is only a word that has a weight.
EMBEDDING_PREFIX = r"\bembedding:(?![+-]?[.\d]+\s*[)\]])(?=[^\s,:()\[\]|.])"

_PLACEHOLDER = 0  # the token that an embedding's vector replaces
_COMMA = 267
_COMMA_REACH = 20  # a full chunk is cut at a comma if one is among this many last tokens
_BRACKET_WEIGHTS = {"(": 1.1, "[": 1 / 1.1}
_OPENERS = {")": "(", "]": "["}

_LEXEME = re.compile(
    rf"""
      \\ (?P<escaped> [\\()\[\]]? )
    | (?P<open> [(\[] )
    | : \s* (?P<weight> [+-]? [.\d]+ ) \s* \)
    | (?P<close> [)\]] )
    | {EMBEDDING_PREFIX} (?P<embedding> (?: \\[()\[\]] | [^\s,:()\[\]|] )+ (?<!\.) )
    | (?P<break> \bBREAK\b )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, eq=False)
class Embedding:
    """Textual inversion: vectors that stand where `name` is written."""

    name: str
    vectors: tuple[NDArray[np.float32], ...]  # [count, width] for each text encoder; the count is at most 75
    digest: str | None = None  # the hash that is recorded in a PNG
    aliases: tuple[str, ...] = ()  # what else may follow `embedding:`, such as its path in its folder

    def __len__(self) -> int:
        return len(self.vectors[0])


@dataclass(frozen=True)
class Chunk:
    """What a text encoder sees in one call: up to 75 tokens, each with its weight."""

    tokens: tuple[int, ...] = ()
    token_weights: tuple[float, ...] = ()
    embeddings: tuple[tuple[int, Embedding], ...] = ()  # each with the place in `tokens` where it starts

    def ids(self, pad: int) -> list[int]:
        """The chunk's 77 token ids, with BOS, EOS and padding. CLIP-L pads with EOS, and OpenCLIP with 0."""
        return [BOS, *self.tokens, EOS, *[pad] * (CHUNK_TOKENS - len(self.tokens))]

    @property
    def weights(self) -> list[float]:
        """The chunk's 77 weights, one for each of `ids`."""
        return [1.0, *self.token_weights, *[1.0] * (CHUNK_TOKENS + 1 - len(self.tokens))]

    def insert_embeddings(self, rows: NDArray[np.float32], encoder: int) -> None:
        """Write the vectors for that text encoder over `rows`, the token table's rows for `ids`."""
        for place, embedding in self.embeddings:
            rows[1 + place : 1 + place + len(embedding)] = embedding.vectors[encoder]


@dataclass
class _Piece:
    text: str | None  # None is a BREAK
    weight: float = 1.0
    is_embedding: bool = False


_Word = tuple[int | str, float]  # a token or an embedding's name, and its weight


def parse_prompt(text: str, embeddings: Sequence[Embedding] = ()) -> list[Chunk]:
    """Split a prompt into chunks, of which there is at least one. Tags such as `<lora:name>` are left out."""
    check_length(text)
    chunks = []
    by_name = {embedding.name: embedding for embedding in embeddings}
    marked = {marked_name(each.name): each for each in embeddings}
    marked |= {marked_name(alias): each for each in embeddings for alias in each.aliases}
    for chunk in _chunks(_words(text, by_name), by_name | marked):
        chunks.append(chunk)
        if len(chunks) > MAX_CHUNKS:
            raise RequestError(
                f"The prompt needs more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens. "
                "Shorten it or use fewer BREAKs."
            )
    return chunks or [Chunk()]


def names_in(text: str, names: Iterable[str]) -> set[str]:
    """The embeddings' names, among `names`, that the prompt uses, and the `marked_name` of each `embedding:name`."""
    check_length(text)
    return {word[0] for word in _words(text, names) if word and isinstance(word[0], str)}


def marked_name(name: str) -> str:
    """`embedding:name`, in the one form that its spellings share."""
    return "embedding:" + unicodedata.normalize("NFC", name).replace("\\", "/").lower()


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


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_CHARACTERS:,}.")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise RequestError(
            f"The prompt nests brackets more than {MAX_NESTING} deep. "
            "Write a weight as (word:1.5), and a literal bracket as \\( or \\[."
        )


def _weighted_pieces(text: str) -> list[_Piece]:
    """Split the text into weighted pieces, without its markup. Round and square brackets nest independently.

    That is how A1111 reads them.
    """
    pieces: list[_Piece] = []
    starts: dict[str, list[int]] = {"(": [], "[": []}

    def close(opener: str, weight: float) -> None:
        for piece in pieces[starts[opener].pop() :]:
            piece.weight *= weight

    for lexeme in _LEXEME.finditer(text):
        kind, written = lexeme.lastgroup, lexeme[0]
        if kind == "open":
            starts[written].append(len(pieces))
            check_nesting(sum(map(len, starts.values())))
        elif kind == "weight" and starts["("]:
            close("(", _number(lexeme["weight"]))
        elif kind == "close" and starts[opener := _OPENERS[written]]:
            close(opener, _BRACKET_WEIGHTS[opener])
        elif kind == "embedding":
            pieces.append(_Piece(marked_name(re.sub(r"\\(?=[()\[\]])", "", lexeme[kind])), is_embedding=True))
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


def _words(text: str, names: Iterable[str]) -> Iterator[_Word | None]:
    """The prompt's tokens and embeddings with their weights, and None for each BREAK.

    Each run of equal weight is tokenized by itself.
    """
    spellings = {tuple(encode(name)): name for name in names}
    pieces = _weighted_pieces(without_tags(text))
    runs = groupby(pieces, key=lambda piece: (None if piece.text is None else piece.weight, piece.is_embedding))
    for (weight, is_embedding), run in runs:
        if weight is None:
            yield from (None for _ in run)
        elif not abs(weight) <= MAX_WEIGHT:
            raise RequestError(f"The prompt has a weight of {weight:g}. Keep weights within {MAX_WEIGHT} of zero.")
        elif is_embedding:
            yield from ((piece.text or "", weight) for piece in run)
        else:
            tokens = tuple(encode("".join(piece.text or "" for piece in run)))
            yield from ((word, weight) for word in _with_names(tokens, spellings))


def _with_names(tokens: tuple[int, ...], spellings: Mapping[tuple[int, ...], str]) -> Iterator[int | str]:
    """Replace each run of tokens that spells an embedding's name with that name. The longest name wins.

    Matching by tokens means that case does not matter, and that part of a word is no match.
    """
    lengths = sorted({len(spelling) for spelling in spellings} - {0}, reverse=True)
    place = 0
    while place < len(tokens):
        spelling = next((run for length in lengths if (run := tokens[place : place + length]) in spellings), None)
        yield spellings[spelling] if spelling else tokens[place]
        place += len(spelling) if spelling else 1


def _chunks(words: Iterable[_Word | None], embeddings: Mapping[str, Embedding]) -> Iterator[Chunk]:
    tokens: list[int] = []
    weights: list[float] = []
    starts: list[Embedding | None] = []

    def take(count: int) -> Chunk:
        placed = tuple((place, start) for place, start in enumerate(starts[:count]) if start is not None)
        chunk = Chunk(tuple(tokens[:count]), tuple(weights[:count]), placed)
        del tokens[:count], weights[:count], starts[:count]
        return chunk

    for item in words:
        if item is None:
            yield take(len(tokens))
            continue
        word, weight = item
        if len(tokens) == CHUNK_TOKENS:
            # Keep a phrase whole by moving it to the next chunk, unless this token ends it anyway.
            tail = tokens[-_COMMA_REACH:][::-1]
            yield take(CHUNK_TOKENS - (tail.index(_COMMA) if word != _COMMA and _COMMA in tail else 0))
        new, embedding = ([word], None) if isinstance(word, int) else _placeholders(word, embeddings)
        if len(tokens) + len(new) > CHUNK_TOKENS:  # an embedding is never split
            yield take(len(tokens))
        tokens += new
        weights += [weight] * len(new)
        starts += [embedding, *[None] * (len(new) - 1)]
    if tokens:
        yield take(len(tokens))


def _placeholders(name: str, embeddings: Mapping[str, Embedding]) -> tuple[list[int], Embedding | None]:
    if name not in embeddings:
        raise RequestError(
            f"There is no file for {name[:200]}. Put it in the folder of embeddings, or remove it from the prompt."
        )
    return [_PLACEHOLDER] * len(embeddings[name]), embeddings[name]
