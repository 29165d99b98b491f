"""Passes that move work out of the sampling loop."""

from impasto.graph.graph import Graph
from impasto.graph.values import Rate


def hoist(graph: Graph) -> dict[Rate, Graph]:
    """Split a graph by how often its work has to be done, slowest first. A rate that has no work is left out.

    An op changes as often as its fastest input. Each graph's outputs are the values that it hands to faster ones. The
    timestep's graph is run for many steps at once, so it repeats the little slower work that it needs. It takes
    only vectors: so many steps' worth of a prompt's tokens would outweigh all the rest of the arena.
    """
    rates, results = {value: value.rate for value in graph.inputs}, set(graph.outputs.values())
    for op in graph.ops:  # in dependency order, so one sweep is enough
        rates[op.out] = Rate.STEP if op.out in results else max(rates[value.root] for value in op.operands.values())
        if rates[op.out] == Rate.TIMESTEP and op.out.tokens > 1:
            rates[op.out] = Rate.STEP

    step = Graph(tuple(op for op in graph.ops if rates[op.out] == Rate.STEP), graph.outputs)
    graphs, needed = {Rate.STEP: step}, set(step.inputs)
    for rate in (Rate.TIMESTEP, Rate.PROMPT, Rate.JOB):
        own = [op for op in graph.ops if rates[op.out] == rate]
        if handed := [op.out for op in own if op.out in needed]:
            outputs = {f"{value.name}#{index}": value for index, value in enumerate(handed)}
            graphs[rate] = Graph((), outputs).with_ops(graph.ops if rate == Rate.TIMESTEP else own)
            needed.update(() if rate == Rate.TIMESTEP else graphs[rate].inputs)
    return dict(sorted(graphs.items()))


def repeat_batch(graph: Graph, times: int) -> Graph:
    """The same graph for `times` as many images, to do several steps' work in one call."""
    return graph.mapped(lambda value: value.with_images(times * value.images))
