"""What the passes that fuse ops ask about a graph."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeGuard

from impasto.graph.graph import Graph
from impasto.graph.ops import Linear, Op
from impasto.graph.values import Value

Accepts = Callable[[Op], bool]


class Sources:
    """Finds the op that wrote a value. A pass enters each op in `writers` as it goes through the graph."""

    def __init__(self, graph: Graph) -> None:
        self.writers: dict[Value, Op] = {}
        self._graph = graph

    @cached_property
    def readers(self) -> dict[Value, list[Op | None]]:
        return self._graph.readers()

    def any(self, value: Value) -> Op | None:
        return self.writers.get(value)

    def sole(self, value: Value, reads: int = 1) -> Op | None:
        """The writer, if only one op reads the value, so that fusing repeats no work."""
        return self.writers.get(value) if len(self.readers[value]) == reads else None


def is_plain(op: Op | None) -> TypeGuard[Linear]:
    """Whether it is a linear layer with nothing fused."""
    return isinstance(op, Linear) and op.options <= {"bias"}
