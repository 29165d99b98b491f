"""Passes that move work out of the sampling loop."""

from collections.abc import Collection

from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.values import Value


def hoist(graph: Graph, varying: Collection[Value]) -> tuple[Graph, Graph]:
    """Split a graph into the work that does not depend on the `varying` inputs, and the rest.

    The first graph's outputs are the values that it hands to the second, and any outputs that do not vary.
    """
    changing = set(varying)
    once: list[Op] = []
    each: list[Op] = []
    for op in graph.ops:  # in dependency order, so one sweep is enough
        if changing.isdisjoint(value.root for value in op.operands.values()):
            once.append(op)
        else:
            changing.add(op.out)
            each.append(op)
    rest = Graph(tuple(each), {name: value for name, value in graph.outputs.items() if value in changing})
    needed = {*rest.inputs, *graph.outputs.values()}
    handed = [op.out for op in once if op.out in needed]
    return Graph(tuple(once), {f"{value.name}#{index}": value for index, value in enumerate(handed)}), rest


def repeat_batch(graph: Graph, times: int) -> Graph:
    """The same graph for `times` as many images, to do several steps' work in one call."""
    return graph.mapped(lambda value: value.with_images(times * value.images))
