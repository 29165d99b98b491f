"""The pass that tells a graph how its weights are stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.graph.encoding import WeightEncoding
from impasto.graph.graph import Graph
from impasto.graph.ops import HadamardTransform, Linear, Op
from impasto.graph.values import Value
from impasto.graph.weight import WeightFormat


def assign_formats(graph: Graph, formats: Mapping[str, WeightFormat]) -> Graph:
    """Give each weight the format that `formats` has for its tensor's name; the others stay floats.

    It comes before all other passes, so that only weights of one format are stacked. Layers with rotated weights get
    their input rotated, once for all that share it.
    """
    ops: list[Op] = []
    rotated: dict[tuple[Value, int], Value] = {}
    for op in graph.ops:
        weights = op.weights.items()
        changes: dict[str, Any] = {
            f: replace(w, format=formats[w.names[0]]) for f, w in weights if w.names[0] in formats and w.shape[1:]
        }
        if (
            isinstance(op, Linear)
            and "weight" in changes
            and (size := WeightEncoding.named(changes["weight"].format).rotation)
        ):
            if (op.x, size) not in rotated:
                rotated[op.x, size] = Value(op.x.name, op.x.shape)
                ops.append(HadamardTransform(out=rotated[op.x, size], x=op.x, size=size))
            changes["x"] = rotated[op.x, size]
        ops.append(replace(op, **changes) if changes else op)
    return Graph(tuple(ops), graph.outputs) if formats else graph
