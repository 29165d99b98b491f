"""The pass that lets a norm's statistics come from the product that wrote its input."""

from dataclasses import replace
from typing import Literal

from impasto.graph.graph import Graph
from impasto.graph.ops import Conv, GroupOp, Linear, Norm, Op
from impasto.graph.passes.fuse import Accepts
from impasto.graph.values import Value


def carry_moments(graph: Graph, accepts: Accepts) -> Graph:
    """A group norm then reads its input once and not twice, and a layer norm disappears into the linear after it."""
    writers, readers = {op.out: op for op in graph.ops}, graph.readers()
    carrying: dict[Value, Value] = {}

    def carrier(value: Value, kind: Literal["channel", "row"]) -> Value | None:
        marked = carrying.get(value) or replace(value, moments=kind)
        writer = writers.get(value)
        able = isinstance(writer, Conv | Linear) and marked.moments == kind and accepts(replace(writer, out=marked))
        return marked if able else None

    def rewritten(op: Op) -> Op:
        if isinstance(op, GroupOp) and op.image_bias is None:
            marked = {value: carrier(value, "channel") for value in (op.x, op.tail) if value}
            if all(marked.values()) and accepts(op.mapped(lambda value: marked.get(value) or value)):
                carrying.update({value: mark for value, mark in marked.items() if mark})
        elif isinstance(op, Linear) and (op.byte_type or op.weight.format != "float"):  # codes cannot take a gain
            return op
        elif isinstance(op, Linear) and isinstance(norm := writers.get(op.x), Norm) and len(readers[op.x]) == 1:
            folded = replace(op, x=norm.x, norm_gain=norm.gain, norm_bias=norm.bias, norm_eps=norm.eps)
            if norm.is_layer_norm and (mark := carrier(norm.x, "row")) and accepts(replace(folded, x=mark)):
                carrying[norm.x], writers[op.out] = mark, folded
                return folded
        return op

    return graph.with_ops([rewritten(op) for op in graph.ops]).mapped(lambda value: carrying.get(value, value))
