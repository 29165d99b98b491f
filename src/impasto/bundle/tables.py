"""What the library looks up in place of code: the tokenizer's tables, Unicode's, and every schedule's sigmas."""

from __future__ import annotations

import gzip
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import groupby

import numpy as np

from impasto.errors import RequestError
from impasto.sampling.levels import NoiseLevels
from impasto.sampling.schedules import SCHEDULES, schedule
from impasto.text.tokenizer import BYTE_SYMBOLS

_CHARACTERS = 0x40000  # the later planes hold no letter, number, space or combining mark
_HANGUL = range(0xAC00, 0xD7A4)  # its syllables are composed by a formula
_OTHER, _SPACE, _LETTER, _NUMBER = range(4)  # as in tokenizer.cpp


def _rows(rows: Iterable[Sequence[int]], width: int) -> bytes:
    """Sorted rows of 32-bit numbers, filled up with zeros."""
    return np.array(sorted((*row, *[0] * (width - len(row))) for row in rows), "<u4").tobytes()


@cache
def text_tables() -> dict[str, bytes]:
    characters = [chr(code) for code in range(_CHARACTERS)]
    runs = groupby(characters, _kind)
    lower = ((each, small) for each in characters if (small := each.lower()) != each)
    marks = ((ord(each), rank) for each in characters if (rank := unicodedata.combining(each)))
    composed = [each for each in characters if not unicodedata.is_normalized("NFD", each) and ord(each) not in _HANGUL]
    return {
        "text/bytes": _rows(_byte_ids(), 2),
        "text/merges": _rows(_merges(), 3),
        "text/kinds": _rows(((ord(next(run)), kind) for kind, run in runs), 2),
        "text/lower": _rows(([*map(ord, each + small)] for each, small in lower), 3),
        "text/marks": _rows(marks, 2),
        "text/decompositions": _rows(([*map(ord, each + unicodedata.normalize("NFD", each))] for each in composed), 5),
        "text/compositions": _rows(_compositions(composed), 3),
    }


def _kind(character: str) -> int:
    if character in " \t\n\r\f\v" if character.isascii() else character.isspace():
        return _SPACE
    return {"L": _LETTER, "N": _NUMBER}.get(unicodedata.category(character)[0], _OTHER)


def _compositions(composed: Iterable[str]) -> Iterator[tuple[int, ...]]:
    for each in composed:
        if unicodedata.is_normalized("NFC", each):
            yield *(int(code, 16) for code in unicodedata.decomposition(each).split()), ord(each)


def _byte_ids() -> Iterator[tuple[int, int]]:
    """The bytes that do not stand for themselves have the last ids, in order."""
    printable = [ord(symbol) for symbol in BYTE_SYMBOLS if ord(symbol) < 256]
    return ((byte, token) for token, byte in enumerate([*printable, *sorted(set(range(256)) - set(printable))]))


def _merges() -> Iterator[tuple[int, int, int]]:
    """Each pair of tokens, and the token that they make."""
    ids = {symbol: token for token, symbol in enumerate([*BYTE_SYMBOLS, *(f"{each}</w>" for each in BYTE_SYMBOLS)])}
    lines = gzip.decompress((files("impasto.text") / "clip_merges.txt.gz").read_bytes()).decode().split("\n")
    for token, line in enumerate(lines, len(ids)):
        left, right = line.split(" ")
        ids[left + right] = token
        yield ids[left], ids[right], token


def schedule_tables(folder: str, levels: NoiseLevels, most_steps: int) -> dict[str, bytes]:
    """The logarithm of each trained sigma, and for each schedule its sigmas for one step, then for two, and so on."""
    tables = {f"{folder}/log_sigmas": np.log([*map(levels.sigma, range(levels.train_steps))]).astype("<f8").tobytes()}
    for name in SCHEDULES:
        sigmas = []
        with suppress(RequestError):  # a schedule may have fewer steps
            for steps in range(1, most_steps + 1):
                sigmas += schedule(name, levels, steps)[:-1]
        tables[f"{folder}/schedules/{name}"] = np.array(sigmas, "<f4").tobytes()
    return tables
