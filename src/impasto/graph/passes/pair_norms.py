"""The pass that joins the norm which closes a branch to the one that opens the next, so the sum is not read back."""

from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import Norm, Op
from impasto.graph.passes.fuse import Accepts


def pair_norms(graph: Graph, accepts: Accepts) -> Graph:
    """Only the memory planner knows of a second result, so this comes after every other pass."""
    paired: list[Op] = []
    for op in graph.ops:
        if paired and (both := _pair(paired[-1], op)) and accepts(both):
            paired[-1] = both
        else:
            paired.append(op)
    return graph if len(paired) == len(graph.ops) else replace(graph, ops=tuple(paired))


def _pair(first: Op, second: Op) -> Norm | None:
    if not (isinstance(first, Norm) and isinstance(second, Norm) and second.x is first.out):
        return None
    closes = first.options == {"rms", "gain", "gate", "residual"}
    opens = second.options - {"hadamard"} == {"rms", "gain", "scale"} and second.eps == first.eps
    if not (closes and opens) or first.out.moments or second.out.moments:
        return None
    return replace(first, next_gain=second.gain, next_scale=second.scale, next_out=second.out, hadamard=second.hadamard)
