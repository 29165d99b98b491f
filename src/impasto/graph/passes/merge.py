"""Passes that do in one op what the network wrote as several."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import Linear, Op, Pointwise
from impasto.graph.values import Value
from impasto.graph.weight import Weight

# Kernels index a weight with 32-bit integers, and a device may have to hold a stack in one allocation. SDXL's keys and
# values, at 341 million, stay whole.
MAX_STACK_ELEMENTS = 1 << 29


def merge_duplicates(graph: Graph) -> Graph:
    """Activate each value once: every residual block asks for silu of the same time embedding."""
    first: dict[Hashable, Value] = {}
    same: dict[Value, Value] = {}
    for op in graph.ops:
        if isinstance(op, Pointwise) and op.options == {"activation"}:
            earlier = first.setdefault((op.x, op.activation), op.out)
            if earlier is not op.out:
                same[op.out] = earlier
    kept = Graph(tuple(op for op in graph.ops if op.out not in same), graph.outputs)
    return kept.mapped(lambda value: same.get(value, value))


def merge_linears(graph: Graph, *, across_layers: bool = True) -> Graph:
    """Stack the weights of linears that share an input, and hand out views of the one result.

    That fuses q, k and v. Across layers it also makes one product of every block's time projection, and one of every
    cross-attention's keys and values.
    """
    readers = graph.readers()

    def read_only_as_view(value: Value) -> bool:
        return all(
            reader and all(_suits_view(reader, field) for field, read in reader.operands.items() if read.root is value)
            for reader in readers[value]
        )

    siblings: dict[Hashable, list[Linear]] = defaultdict(list)
    for op in graph.ops:
        if isinstance(op, Linear) and read_only_as_view(op.out):
            layer = across_layers or op.name.rpartition(".")[0]
            siblings[op.x, op.weight.format, op.bias is None, layer].append(op)

    merged: dict[Op, Op] = {}
    views: dict[Value, Value] = {}
    for group in (run for linears in siblings.values() for run in _stacks(linears) if len(run) > 1):
        weight = Weight.stack([op.weight for op in group])
        biases = [op.bias for op in group if op.bias]
        out = Value(f"{group[0].name}+{len(group) - 1}", (*group[0].out.shape[:-1], weight.shape[0]))
        merged[group[0]] = replace(group[0], out=out, weight=weight, bias=Weight.stack(biases) if biases else None)
        start = 0
        for op in group:
            views[op.out] = out.view(start, op.out.channels)
            start += op.out.channels

    ops = tuple(merged.get(op, op) for op in graph.ops if op in merged or op.out not in views)
    return Graph(ops, graph.outputs).mapped(lambda value: views.get(value, value))


def _suits_view(reader: Op, field: str) -> bool:
    """A result that is only activated, added or joined stays whole, since fusion then saves more than stacking."""
    if reader.operands[field].base:
        return True
    fusable = isinstance(reader, Pointwise) and field in ("x", "tail", "y") and not reader.times
    return field in reader.takes_views and not fusable


def _stacks(linears: list[Linear]) -> Iterator[list[Linear]]:
    """Runs of the linears, each as long as the limit allows."""
    run: list[Linear] = []
    for op in linears:
        if run and sum(each.weight.size for each in (*run, op)) > MAX_STACK_ELEMENTS:
            yield run
            run = []
        run.append(op)
    yield run
