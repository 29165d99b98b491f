"""A list of ops in dependency order, with named inputs and outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from impasto.graph.ops import Op
from impasto.graph.values import Value
from impasto.graph.weight import Weight


class Band(NamedTuple):
    """Some rows of a picture or some tokens, from `first` on. To ops and kernels a band is a value like any other."""

    whole: Value
    first: int

    @property
    def start(self) -> int:
        """The elements of the whole that lie before the band."""
        return self.first * math.prod(self.whole.shape[2:])


class Overlay(NamedTuple):
    """A value written in bands may lie over a donor that is read in bands, if it starts `lead` elements before."""

    donor: Value
    lead: int


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]
    # The rest is set by the passes in bands.py, for the memory planner.
    bands: Mapping[Value, Band] = field(default_factory=dict)
    overlays: Mapping[Value, Overlay] = field(default_factory=dict)
    spilled: frozenset[Value] = frozenset()  # these lie in a file, and only their bands in memory

    def whole(self, value: Value) -> Value:
        """The value that this one is a band or a view of, or else itself."""
        band = self.bands.get(value.root)
        return band.whole if band else value.root

    @property
    def inputs(self) -> list[Value]:
        """The values that are read and that no op of this graph writes."""
        written = {self.whole(value) for op in self.ops for value in op.results}
        read = [self.whole(value) for op in self.ops for value in op.operands.values()] + list(self.outputs.values())
        return [value for value in dict.fromkeys(read) if value not in written]

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights.values()))

    def readers(self) -> dict[Value, list[Op | None]]:
        """For each value, one entry per read of it or of a view of it. None stands for the graph's caller."""
        readers: dict[Value, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for value in op.operands.values():
                readers[value.root].append(op)
        for value in self.outputs.values():
            readers[value].append(None)
        return readers

    def with_ops(self, ops: Iterable[Op]) -> Graph:
        """A graph of those of `ops` that the outputs depend on."""
        needed, kept = set(self.outputs.values()), []
        for op in reversed(list(ops)):
            if op.out in needed:
                kept.append(op)
                needed.update(value.root for value in op.operands.values())
        return Graph(tuple(reversed(kept)), self.outputs)

    def mapped(self, change: Callable[[Value], Value]) -> Graph:
        """The graph with each value replaced by `change(value)`, called once per value; views follow their base."""
        changed: dict[Value, Value] = {}

        def lookup(value: Value) -> Value:
            if value not in changed:
                changed[value] = rebased(value, lookup(value.base)) if value.base else change(value)
            return changed[value]

        ops = tuple(op.mapped(lookup) for op in self.ops)
        return Graph(ops, {name: lookup(value) for name, value in self.outputs.items()})


def rebased(value: Value, root: Value) -> Value:
    """The channels of `root` that `value` is of its own root."""
    if value.base is None:
        return root
    if value.is_reshaped:
        assert root.shape == value.base.shape, (value, root)
        return replace(value, base=root)
    return value if value.base is root else replace(root.view(value.start, value.channels), name=value.name)
