"""Selects the profile that best fits a set of named input shapes. It knows nothing of pictures, engines or devices."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Distances this close are equal. Rounding leaves about 1e-16; one more row of an SDXL context makes 5e-4.
_TIE = 1e-12


class ShapeRange(NamedTuple):
    """The smallest, the preferred and the largest shape of one input."""

    min: Sequence[int]
    opt: Sequence[int]
    max: Sequence[int]


class Candidate(NamedTuple):
    name: str
    ranges: Mapping[str, ShapeRange]
    memory_bytes: int = 0


@dataclass(frozen=True)
class Miss:
    """An axis of an input whose length, `value`, is outside a candidate's `min` and `max`."""

    input: str
    axis: int
    value: int
    min: int
    max: int


@dataclass(frozen=True)
class Verdict:
    name: str
    covers: bool
    distance: float | None  # None unless the candidate covers the shapes
    memory_bytes: int
    misses: tuple[Miss, ...]


@dataclass(frozen=True)
class Selection:
    winner: str | None
    verdicts: tuple[Verdict, ...]  # the winner, the others that cover from best to worst, then the rest by name


def select_profile(shapes: Mapping[str, Sequence[int]], candidates: Iterable[Candidate]) -> Selection:
    """Choose among the candidates whose min and max contain every shape. Their order does not matter.

    The winner has the least sum, over the inputs, of |shape - opt| / |opt| in the Euclidean norm; on a tie, the least
    memory; then the first name. Raises ValueError if two candidates share a name, or if one lacks a valid range of the
    right rank for an input.

    >>> small = Candidate("small", {"x": ShapeRange((1, 32), (1, 64), (4, 96))})
    >>> large = Candidate("large", {"x": ShapeRange((1, 32), (1, 128), (4, 128))})
    >>> select_profile({"x": (2, 80)}, [large, small]).winner
    'small'
    """
    verdicts: dict[str, Verdict] = {}
    for candidate in candidates:
        if candidate.name in verdicts:
            raise ValueError(f"Two candidates are named {candidate.name!r}; give each its own name.")
        verdicts[candidate.name] = _evaluate(shapes, candidate)

    distances = {name: verdict.distance for name, verdict in verdicts.items() if verdict.distance is not None}
    levels: dict[str, float] = {}  # each distance, or the least one that it ties with
    level = -math.inf
    for name in sorted(distances, key=distances.__getitem__):
        levels[name] = level = level if is_tie(level, distances[name]) else distances[name]
    ranked = sorted(levels, key=lambda name: (levels[name], verdicts[name].memory_bytes, name))
    names = [*ranked, *sorted(verdicts.keys() - levels.keys())]
    return Selection(ranked[0] if ranked else None, tuple(verdicts[name] for name in names))


def is_tie(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TIE, abs_tol=_TIE)


def _evaluate(shapes: Mapping[str, Sequence[int]], candidate: Candidate) -> Verdict:
    misses, terms = [], []
    for name, shape in shapes.items():
        if name not in candidate.ranges:
            raise ValueError(f"Candidate {candidate.name!r} has no range for the input {name!r}.")
        lows, opts, highs = candidate.ranges[name]
        if not len(shape) == len(lows) == len(opts) == len(highs):
            raise ValueError(f"The input {name!r} has {len(shape)} axes, but its range in {candidate.name!r} has not.")
        for axis, (value, low, opt, high) in enumerate(zip(shape, lows, opts, highs, strict=True)):
            if not low <= opt <= high:
                raise ValueError(f"Candidate {candidate.name!r} needs min <= opt <= max on axis {axis} of {name!r}.")
            if not low <= value <= high:
                misses.append(Miss(name, axis, value, low, high))
        terms.append(math.dist(shape, opts) / (math.hypot(*opts) or 1))  # a scalar's shape has no length
    distance = None if misses else math.fsum(terms)
    return Verdict(candidate.name, not misses, distance, candidate.memory_bytes, tuple(misses))
