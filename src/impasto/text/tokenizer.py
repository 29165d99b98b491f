"""CLIP's byte-pair tokenizer, shared by SD 1, SD 2 and both SDXL encoders.

It is written here because the libraries that carry CLIP's vocabulary need torch or lack wheels for ARM.
"""

import gzip
import heapq
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

from impasto.errors import RequestError

BOS = 49406
EOS = 49407

_SPECIAL_IDS = {"<|startoftext|>": BOS, "<|endoftext|>": EOS}
_SPECIAL = re.compile(r"(<\|startoftext\|>|<\|endoftext\|>)")
_WORD = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|[0-9]|[^\sa-z0-9]+", re.ASCII)

# Ids are 256 bytes, the same 256 at the end of a word, then one per merge. The merge list spells printable bytes
# as themselves and the others as U+0100 upward.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_IDS = {byte: i for i, byte in enumerate([*_PRINTABLE, *sorted(set(range(256)) - set(_PRINTABLE))])}
BYTE_SYMBOLS = [chr(code) for code in [*_PRINTABLE, *range(256, 512 - len(_PRINTABLE))]]
_END_OF_WORD = 256
_FIRST_MERGE = 512
_LONGEST_COMMON_WORD = 32


def encode(text: str) -> list[int]:
    """The text's token ids, without BOS and EOS."""
    ids = []
    for part in _SPECIAL.split(text):
        if part in _SPECIAL_IDS:
            ids.append(_SPECIAL_IDS[part])
            continue
        # str.lower() would pick the word-final sigma, which transformers does not.
        part = unicodedata.normalize("NFC", part).replace("\u03a3", "\u03c3").lower()
        for word in _WORD.finditer("".join(map(_ascii_equivalent, part))):
            spelled = utf8(part[word.start() : word.end()])
            ids += _merge_common(spelled) if len(spelled) <= _LONGEST_COMMON_WORD else _merge(spelled)
    return ids


def _ascii_equivalent(character: str) -> str:
    """An ASCII character of the same kind, because `re` knows no Unicode categories."""
    if character.isascii():
        return character
    if character.isspace():
        return " "
    return {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "?")


def utf8(word: str) -> bytes:
    try:
        return word.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt holds {word[error.start]!a}, which is not valid Unicode. Pass it as UTF-8."
        ) from None


@cache
def _merge_ids() -> dict[str, int]:
    """The id of the joined token for each "left right" pair. Lower ids merge first."""
    merges = gzip.decompress(Path(__file__).with_name("clip_merges.txt.gz").read_bytes()).decode().split("\n")
    return dict(zip(merges, range(_FIRST_MERGE, BOS), strict=True))


@lru_cache(4096)
def _merge_common(word: bytes) -> tuple[int, ...]:
    return tuple(_merge(word))


def _merge(word: bytes) -> list[int]:
    """A word's token ids, found by merging neighbours, best first. A heap over a linked list keeps long words quick."""
    merge_ids = _merge_ids()
    ids = [_BYTE_IDS[byte] for byte in word]
    symbols = [BYTE_SYMBOLS[i] for i in ids]
    ids[-1] += _END_OF_WORD
    symbols[-1] += "</w>"
    end = len(ids)
    before, after = list(range(-1, end)), list(range(1, end + 1))

    def merged_id(left: int) -> int | None:
        return merge_ids.get(f"{symbols[left]} {symbols[after[left]]}") if left >= 0 and after[left] < end else None

    queue = sorted((token, left) for left in range(end) if (token := merged_id(left)))
    while queue:
        token, left = heapq.heappop(queue)
        if merged_id(left) != token:  # one side has been merged since
            continue
        right = after[left]
        ids[left], symbols[left], symbols[right] = token, symbols[left] + symbols[right], ""
        after[left], before[after[right]] = after[right], left
        for neighbour in (before[left], left):
            if token := merged_id(neighbour):
                heapq.heappush(queue, (token, neighbour))
    return [token for token, symbol in zip(ids, symbols, strict=True) if symbol]
