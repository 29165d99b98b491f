"""A list of ops in dependency order, with named inputs and outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from impasto.graph.ops import Op
from impasto.graph.values import Value
from impasto.graph.weight import Weight


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]

    @property
    def inputs(self) -> list[Value]:
        """The values that are read and that no op of this graph writes."""
        written = {op.out for op in self.ops}
        read = [value.root for op in self.ops for value in op.operands.values()] + list(self.outputs.values())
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
    return value if value.base is root else replace(root.view(value.start, value.channels), name=value.name)
