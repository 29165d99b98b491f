"""Running a graph on a back end, with nothing between the test and the plan."""

import numpy as np

from impasto.graph.passes import optimise
from impasto.graph.passes.formats import assign_formats
from impasto.graph.plan import make_plan
from impasto.graph.ring import with_ring
from impasto.tensors.stored import ArrayTensor, formats_of

# Relative L2 error of one network call against float32.
LIMITS = {"f32": 1e-4, "f16": 5e-3, "bf16": 2e-2}


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want) if np.isfinite(got).all() else np.inf


def random_tensors(graph, seed=0, dtype=np.float32):
    """Seeded weights for a graph whose weights are not stacked yet. Gains and biases are far from 1 and 0."""
    random = np.random.default_rng(seed)
    tensors = {}
    for weight in graph.weights:
        (name,) = weight.names
        values = random.standard_normal(weight.shape, np.float32)
        if len(weight.shape) > 1:
            values /= np.sqrt(weight.size / weight.shape[0])
        else:
            values = 0.3 * values + (0 if name.endswith("bias") else 1)
        tensors[name] = ArrayTensor(values.astype(dtype))
    return tensors


def random_inputs(graph, seed=0):
    random = np.random.default_rng(seed)
    inputs = sorted(graph.inputs, key=lambda value: value.name)
    return {value.name: random.standard_normal(value.shape, np.float32) for value in inputs}


def in_formats(backend, graph, tensors):
    """The graph with its weights in the formats that the back end keeps of these tensors."""
    return assign_formats(graph, formats_of(tensors or {}, backend.weight_formats))


def run_graph(backend, graph, tensors, inputs, precision="f32", *, passes=True, kernel=None, streamed=None):
    """The graph's outputs by name. `kernel(op)` picks a kernel; the default is the back end's.

    `streamed(op)` says whether an op's weights are streamed.
    """
    graph = in_formats(backend, graph, tensors)
    if passes:
        graph = optimise(graph, lambda op: backend.accepts(op, precision))

    def choose(op):
        name = kernel(op) if kernel else backend.kernels(op, precision)[0]
        return name, backend.scratch_bytes(op, name, precision)

    plan = make_plan({"main": graph}, backend.storage(precision), choose, chunk_bytes=backend.largest_allocation)
    if streamed:
        ops = (op for op in graph.ops if op.weights and streamed(op))
        plan = with_ring(plan, {op: backend.weights_bytes([op], precision, tensors) for op in ops})
    with backend.active():
        backend.resize_arena(plan.arena_bytes)
        program = backend.bind(plan, backend.load(tensors, precision))
        for value in graph.outputs.values():  # so that an element that is never written shows
            program.write(value, backend.upload(np.full(value.shape, np.nan, np.float32)))
        for value in graph.inputs:
            program.write(value, backend.upload(np.ascontiguousarray(inputs[value.name], np.float32)))
        program.run("main")
        return {name: backend.download(program.read(value)) for name, value in graph.outputs.items()}
