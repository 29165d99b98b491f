"""The pass that gives a transformer's wide products FP8 operands, where their size is known without calibration."""

from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import Linear, Norm, Op
from impasto.graph.passes.fuse import Accepts

_LEAST_WIDENING = 3  # a narrower product gains less than the norm's own pass costs


def use_fp8(graph: Graph, accepts: Accepts) -> Graph:
    """A layer norm's result has a known size, and so has a GEGLU of it, which is then also stored in FP8."""
    writers, readers = {op.out: op for op in graph.ops}, graph.readers()
    changed: dict[Op, Op] = {}
    for op in graph.ops:
        if not isinstance(op, Linear) or op.weight.shape[0] < _LEAST_WIDENING * op.x.channels:
            continue
        if not isinstance(norm := writers.get(op.x), Norm) or not norm.is_layer_norm or len(readers[op.x]) > 1:
            continue
        first = replace(op, x=norm.x, norm_gain=norm.gain, norm_bias=norm.bias, norm_eps=norm.eps, fp8=True)
        ways: dict[Op, Op] = {op: first}
        if op.activation == "geglu":
            second, *others = readers[op.out]
            if others or not isinstance(second, Linear) or second.x is not op.out:
                continue
            gated = replace(op.out, dtype="fp8")
            ways = {op: replace(first, out=gated), second: replace(second, x=gated, fp8=True)}
        if all(map(accepts, ways.values())):
            changed |= ways
    return graph.with_ops(changed.get(op, op) for op in graph.ops)
