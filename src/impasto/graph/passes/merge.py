"""Passes that do in one op what the network wrote as several."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import CopyTokens, Linear, Op, Pointwise
from impasto.graph.values import Value
from impasto.graph.weight import Weight

# A streamed stack needs a slot of its size, and a product this large gains nothing by growing.
MAX_STACK_ELEMENTS = 1 << 27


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
    cross-attention's keys and values. A gate and its value are stacked by themselves, so that their wide result need
    not be alive beside q, k and v, and so that they can be fused.
    """
    readers = graph.readers()

    siblings: dict[tuple[Hashable, ...], list[Linear]] = defaultdict(list)
    for op in graph.ops:
        if isinstance(op, Linear) and _read_only_as_view(op.out, readers):
            layer = across_layers or op.name.rpartition(".")[0]
            gating = next((each for each in readers[op.out] if isinstance(each, Pointwise) and each.times), None)
            siblings[op.x, op.weight.format, op.bias is None, layer, gating].append(op)

    merged: dict[Op, Op] = {}
    views: dict[Value, Value] = {}
    # A gate and its value may be twice as large together, since their fusion saves a pass over both results.
    runs = (_stacks(linears, MAX_STACK_ELEMENTS * (2 if key[-1] else 1)) for key, linears in siblings.items())
    for group in (run for own in runs for run in own if len(run) > 1):
        weight = Weight.stack([op.weight for op in group])
        biases = [op.bias for op in group if op.bias]
        out = Value(f"{group[0].name}+{len(group) - 1}", (*group[0].out.shape[:-1], weight.shape[0]))
        merged[group[0]] = replace(group[0], out=out, weight=weight, bias=Weight.stack(biases) if biases else None)
        start = 0
        for op in group:
            views[op.out] = out.view(start, op.out.channels)
            start += op.out.channels
    return _with_views(graph, merged, views)


def merge_maps(graph: Graph) -> Graph:
    """Where several parts of a stacked vector are activated or scaled alike, do that once, to all of it.

    A transformer's gates then reach each step as one value, and not as one for each branch of each block.
    """
    readers = graph.readers()
    siblings: dict[Hashable, list[Pointwise]] = defaultdict(list)
    for op in graph.ops:
        if not isinstance(op, Pointwise) or not op.options <= {"activation", "y", "factor"}:
            continue
        if op.x.base and op.x.tokens == 1 and op.y in (None, op.x) and _read_only_as_view(op.out, readers):
            siblings[op.x.root, op.activation, op.y is None, op.factor].append(op)

    merged: dict[Op, Op] = {}
    views: dict[Value, Value] = {}
    for first, *others in (group for group in siblings.values() if len(group) > 1):
        whole = first.x.root
        merged[first] = replace(first, out=(out := Value(whole.name, whole.shape)), x=whole, y=first.y and whole)
        views |= {op.out: out.view(op.x.start, op.x.channels) for op in (first, *others)}
    return _with_views(graph, merged, views)


def merge_joins(graph: Graph) -> Graph:
    """Where the same parts of two stacked results are joined along tokens, join the stacks, once.

    A stack can then be written where the join needs it, and its parts cannot. That holds only for a single image.
    """
    readers = graph.readers()
    siblings: dict[Hashable, list[CopyTokens]] = defaultdict(list)
    for op in graph.ops:
        if isinstance(op, CopyTokens) and op.options == {"more"} and op.more and op.x.base and op.out.images == 1:
            alike = (op.x.start, op.x.stride) == (op.more.start, op.more.stride) and not op.x.is_reshaped
            if alike and _read_only_as_view(op.out, readers):
                siblings[op.x.root, op.more.root, op.out.tokens].append(op)

    merged: dict[Op, Op] = {}
    views: dict[Value, Value] = {}
    for first, *others in (group for group in siblings.values() if len(group) > 1):
        out = Value(first.name, (*first.out.shape[:-1], first.x.stride))
        merged[first] = replace(first, out=out, x=first.x.root, more=first.more and first.more.root)
        views |= {op.out: out.view(op.x.start, op.x.channels) for op in (first, *others)}
    return _with_views(graph, merged, views)


def _with_views(graph: Graph, merged: Mapping[Op, Op], views: Mapping[Value, Value]) -> Graph:
    """The first op of each group is replaced, the others are dropped, and all their results are read as views."""
    ops = tuple(merged.get(op, op) for op in graph.ops if op in merged or op.out not in views)
    return Graph(ops, graph.outputs).mapped(lambda value: views.get(value, value)) if views else graph


def _read_only_as_view(value: Value, readers: Mapping[Value, list[Op | None]]) -> bool:
    return all(
        reader and all(_suits_view(reader, field) for field, read in reader.operands.items() if read.root is value)
        for reader in readers[value]
    )


def _suits_view(reader: Op, field: str) -> bool:
    """A result that is only activated, added or joined stays whole, since fusion then saves more than stacking."""
    if reader.operands[field].base:
        return not reader.operands[field].is_reshaped
    fusable = isinstance(reader, Pointwise) and field in ("x", "tail", "y") and reader.options and not reader.times
    return field in reader.takes_views and not fusable


def _stacks(linears: list[Linear], most_elements: int) -> Iterator[list[Linear]]:
    """Runs of the linears, each as long as the limit allows."""
    run: list[Linear] = []
    for op in linears:
        if run and sum(each.weight.size for each in (*run, op)) > most_elements:
            yield run
            run = []
        run.append(op)
    yield run
