"""Prompts that change while sampling: editing, `[from:to:when]`, and alternation, `[a|b]`, as A1111 times them."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from impasto.errors import RequestError
from impasto.text.prompts import EMBEDDING_PREFIX, check_nesting

MAX_ENTRIES = 128

NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_WHEN = re.compile(rf"\s*{NUMBER}\s*")
_LEXEME = re.compile(rf"(?:\\.?|{EMBEDDING_PREFIX}|[^\\()\[\]:|])+|.", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]"}
_NEVER = 1e9


class Timeline(NamedTuple):
    """One pass of a job. A1111 counts calls of the denoiser, of which a second-order sampler makes two in a step."""

    length: int  # the calls that the pass's steps stand for; a fraction is a share of these
    calls: int  # those that are made, which are fewer when the job starts from a picture
    earlier: int = 0  # in the hires pass, the first pass's length


@dataclass(frozen=True)
class _Edit:
    before: list[_Node]
    after: list[_Node]
    when: str

    def last_before(self, timeline: Timeline) -> int:
        """The last call that gets `before`. Fractions run from 1.0 to 2.0 in the hires pass, and counts go on."""
        when = max(-_NEVER, min(_NEVER, float(self.when)))
        return int((when - bool(timeline.earlier)) * timeline.length if "." in self.when else when - timeline.earlier)


@dataclass(frozen=True)
class _Alternation:
    options: list[list[_Node]]


_Node = str | _Edit | _Alternation


@dataclass
class _Bracket:
    """An open bracket, with the runs of text between its colons and bars."""

    opener: str
    runs: list[list[_Node]] = field(default_factory=lambda: [[]])
    separators: str = ""
    well_formed: bool = True  # false once it holds a stray bracket, or one with colons or bars that mean nothing

    def as_text(self) -> Iterator[_Node]:
        for mark, run in zip([self.opener, *self.separators], self.runs, strict=True):
            yield mark
            yield from run

    def meaning(self) -> _Node | None:
        if self.opener != "[" or not self.well_formed:
            return None
        if set(self.separators) == {"|"}:
            return _Alternation(self.runs)
        *texts, last = self.runs
        if self.separators in (":", "::") and len(last) == 1 and isinstance(last[0], str) and _WHEN.fullmatch(last[0]):
            return _Edit(texts[0] if len(texts) == 2 else [], texts[-1], last[0].strip())
        return None


def schedule(text: str, timelines: Sequence[Timeline]) -> tuple[list[list[str]], list[str]]:
    """For each pass, the text of each call; and notes. A text that never changes is given once."""
    nodes = _parse(text)
    edits = [node for node in _walk(nodes) if isinstance(node, _Edit)]
    periods = {len(node.options) for node in _walk(nodes) if isinstance(node, _Alternation)}
    if not edits and not periods:
        return [[text] for _ in timelines], []
    passes = []
    for timeline in timelines:
        switches = sorted({edit.last_before(timeline) for edit in edits})
        entries: dict[tuple[int, ...], str] = {}
        texts = []
        for call in _counted(timeline):
            if (state := (bisect_left(switches, call), *(call % period for period in periods))) not in entries:
                check_entries(len(entries) + 1)
                entries[state] = "".join(_text_at(nodes, call, timeline))
            texts.append(entries[state])
        passes.append(texts)
    late = (edit for edit in edits if all(edit.last_before(each) >= _counted(each)[-1] for each in timelines))
    notes = [
        f"The prompt's switch at {edit.when[:20]} comes after the last step. For a weight, use round brackets."
        for edit in late
    ]
    return passes, notes[:1]


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise RequestError(
            f"The prompt changes into more than {MAX_ENTRIES} different texts. Use fewer [a|b] and [from:to:when]."
        )


def _counted(timeline: Timeline) -> list[int]:
    """Each call's number. A1111 numbers entries from 1 and looks them up from 0, so the first serves two calls."""
    return [1, *range(1, timeline.calls)]


def _parse(text: str) -> list[_Node]:
    """Brackets that are no edit or alternation stay text, for emphasis to read."""
    stack = [_Bracket("")]

    def fold(closer: str) -> None:
        inner, outer = stack.pop(), stack[-1]
        if closer and (node := inner.meaning()):
            outer.runs[-1].append(node)
            return
        outer.runs[-1] += [*inner.as_text(), closer]
        is_emphasis = bool(closer) and inner.separators in ("", ":" * (closer == ")"))
        outer.well_formed &= inner.well_formed and is_emphasis

    for lexeme in _LEXEME.findall(text):
        top = stack[-1]
        if lexeme in _CLOSERS:
            check_nesting(len(stack))
            stack.append(_Bracket(lexeme))
        elif lexeme in (":", "|"):
            top.separators += lexeme
            top.runs.append([])
        elif lexeme in _CLOSERS.values() and any(_CLOSERS.get(each.opener) == lexeme for each in stack):
            while _CLOSERS[stack[-1].opener] != lexeme:
                fold("")
            fold(lexeme)
        else:
            top.runs[-1].append(lexeme)
            top.well_formed &= lexeme not in _CLOSERS.values()
    while len(stack) > 1:
        fold("")
    return list(stack[0].as_text())


def _walk(nodes: Sequence[_Node]) -> Iterator[_Node]:
    for node in nodes:
        yield node
        if not isinstance(node, str):
            for run in (node.before, node.after) if isinstance(node, _Edit) else node.options:
                yield from _walk(run)


def _text_at(nodes: Sequence[_Node], call: int, timeline: Timeline) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, str):
            yield node
        elif isinstance(node, _Edit):
            yield from _text_at(node.before if call <= node.last_before(timeline) else node.after, call, timeline)
        else:
            yield from _text_at(node.options[(call - 1) % len(node.options)], call, timeline)
