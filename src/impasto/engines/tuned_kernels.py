"""The kernels that won when an engine was tuned, and how far from the tuned size they are trusted."""

import math
from collections.abc import Iterator, Mapping, Sequence

from impasto.graph.ops import Op
from impasto.graph.signature import Signature, signature

# Beyond this ratio of work, the back end's default, which sees the real size, is a better guess than a tuned choice.
MAX_WORK_RATIO = 1.3


class KernelChoices(Mapping[Signature, str]):
    def __init__(self, winners: Mapping[Signature, str] | None = None) -> None:
        self._winners = dict(winners or {})
        self._sizes: dict[str, list[tuple[int, ...]]] = {}
        for family, size in self._winners:
            self._sizes.setdefault(family, []).append(size)

    def __getitem__(self, key: Signature) -> str:
        return self._winners[key]

    def __iter__(self) -> Iterator[Signature]:
        return iter(self._winners)

    def __len__(self) -> int:
        return len(self._winners)

    def __hash__(self) -> int:
        return hash(frozenset(self._winners.items()))

    def __repr__(self) -> str:
        return f"<{len(self)} kernel choices>"

    def lookup(self, wanted: Signature) -> str | None:
        """The choice for this signature, else for the nearest size of its family that does about as much work."""
        if wanted in self._winners:
            return self._winners[wanted]
        near = [size for size in self._sizes.get(wanted.family, ()) if _comparable(size, wanted.size)]
        if not near:
            return None
        nearest = min(near, key=lambda size: (math.prod(map(_ratio, size, wanted.size)), size))
        return self._winners[Signature(wanted.family, nearest)]

    def kernel(self, op: Op, offered: Sequence[str]) -> str:
        """What to run, of the kernels that the back end offers for this op: a neighbour's may not be among them.

        An engine serves every checkpoint of its architecture, so a choice for floats stands in for other formats.
        """
        chosen = self.lookup(signature(op)) or self.lookup(signature(op, formats=False))
        return chosen if chosen is not None and chosen in offered else offered[0]


def _ratio(first: int, second: int) -> float:
    return max(first, second) / min(first, second)


def _comparable(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return len(first) == len(second) and _ratio(math.prod(first), math.prod(second)) <= MAX_WORK_RATIO
