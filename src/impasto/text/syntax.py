"""The syntax of a prompt above its tokens. A family chooses between none at all and that of the web UIs."""

import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from impasto.errors import RequestError
from impasto.text.editing import Timeline, check_entries, schedule
from impasto.text.lora_tags import without_tags
from impasto.text.preprocessing import cut_comments, make_choices
from impasto.text.prompts import MAX_WEIGHT, check_length, check_nesting

MAX_PARTS = 16
MAX_SCHEDULED_CHARACTERS = 200_000

_AND = re.compile(r"(?<!\\)((?:\\\\)*)\bAND\b")
_PART_WEIGHT = re.compile(r"(?<!\\):\s*([+-]?(?:\d+(?:\.\d*)?|\.\d+))\s*\Z")


class PromptPart(NamedTuple):
    """A text that the denoiser is run on. AND makes several of one prompt."""

    texts: Sequence[Sequence[str]]  # for each pass, the text of each call; the last holds from there on
    weight: float = 1.0

    @property
    def entries(self) -> list[str]:
        """The part's different texts, in the order of their first use."""
        return list(dict.fromkeys(text for texts in self.texts for text in texts))


class PromptSyntax:
    """Prompts are read as they are typed. Only LoRA tags are taken out."""

    as_typed = True

    def resolve(self, text: str, random: Random) -> tuple[str, list[str]]:
        """The text as a PNG records it, still with its LoRA tags, and notes. Resolving that again changes nothing."""
        check_length(text)
        return text, []

    def is_comment(self, text: str) -> bool:
        """Whether the text holds comments and nothing else."""
        return False

    def parts(self, text: str, timelines: Sequence[Timeline], *, negative: bool) -> tuple[list[PromptPart], list[str]]:
        """The parts of a resolved text, and notes."""
        bare = without_tags(text)
        return [PromptPart([[text if bare == text else bare.strip()]] * len(timelines))], []


class WebUiSyntax(PromptSyntax):
    """A1111's comments, AND, editing and alternation, and ComfyUI's comments and choices."""

    as_typed = False

    def resolve(self, text: str, random: Random) -> tuple[str, list[str]]:
        check_length(text)
        comments, rounds = [], 0
        while True:  # a cut can bring two marks together
            uncommented, cut = cut_comments(text)
            comments += cut
            if (chosen := make_choices(uncommented, random)) == text:
                break
            check_nesting(rounds := rounds + 1)
            text = chosen
        if not comments:
            return text, []
        first, more = comments[0].strip(), f" and {len(comments) - 1} more are" if len(comments) > 1 else " is"
        return text.strip(), [f"The comment {first[:60]!r}{more} cut from the prompt. Write \\{first[0]} to keep it."]

    def is_comment(self, text: str) -> bool:
        rest, comments = cut_comments(text)
        return bool(comments) and not rest.strip()

    def parts(self, text: str, timelines: Sequence[Timeline], *, negative: bool) -> tuple[list[PromptPart], list[str]]:
        bare = without_tags(text)
        split, notes = _weighted_parts(bare) if not negative else [(bare, 1.0)], []
        if negative and _AND.search(bare):
            notes.append('In the negative prompt AND is the word "and", as it is in A1111.')
        parts: list[PromptPart] = []
        for own, weight in split:
            texts, own_notes = schedule(own, timelines)
            parts.append(PromptPart(texts, weight))
            notes += own_notes
            entries = [entry for part in parts for entry in part.entries]
            check_entries(len(entries))
            if sum(map(len, entries)) > MAX_SCHEDULED_CHARACTERS:
                raise RequestError(
                    f"The texts that the prompt changes into have over {MAX_SCHEDULED_CHARACTERS:,} characters in all. "
                    "Shorten it, or use fewer [a|b] and [from:to:when]."
                )
        return parts, notes


def _weighted_parts(text: str) -> list[tuple[str, float]]:
    """A1111 also reads a weight at the end of a prompt without AND, which turns `16:9` into nine times the guidance."""
    *pieces, last = _AND.split(text)
    if not pieces:
        return [(text, 1.0)]
    texts = [*map(str.__add__, pieces[::2], pieces[1::2]), last]
    if len(texts) > MAX_PARTS:
        raise RequestError(f"The prompt has {len(texts):,} parts, and AND joins at most {MAX_PARTS}. Use fewer.")
    parts = []
    for own in texts:
        written = _PART_WEIGHT.search(own)
        if abs(weight := float(written[1]) if written else 1.0) > MAX_WEIGHT:
            raise RequestError(f"A part of the prompt has a weight of {weight:g}. Keep it within {MAX_WEIGHT} of zero.")
        parts.append((own[: written.start()] if written else own, weight))
    return parts
