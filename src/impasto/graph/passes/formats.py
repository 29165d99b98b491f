"""The pass that tells a graph how its weights are stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.weight import WeightFormat


def assign_formats(graph: Graph, formats: Mapping[str, WeightFormat]) -> Graph:
    """Give each weight the format that `formats` has for its tensor's name; the others stay floats.

    It comes before all other passes, so that only weights of one format are stacked.
    """

    def assigned(op: Op) -> Op:
        weights = op.weights.items()
        changes: dict[str, Any] = {
            f: replace(w, format=formats[w.names[0]]) for f, w in weights if w.names[0] in formats
        }
        return replace(op, **changes) if changes else op

    return Graph(tuple(map(assigned, graph.ops)), graph.outputs) if formats else graph
