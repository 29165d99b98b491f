"""The check that a card's norms take their statistics from the products before them."""

import numpy as np

from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.passes import optimise
from support.cards import stand_ins
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph


def assert_norms_take_moments(backend, graph):
    fused = optimise(graph, lambda op: backend.accepts(op, "f16"))
    assert {op.out.moments for op in fused.ops} == {None, "row", "channel"}
    assert not any(isinstance(op, ops.Norm) for op in fused.ops)
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    got = run_graph(backend, graph, tensors, inputs, "f16")["out"]
    assert not stand_ins(backend)
    assert relative_error(got, run_graph(ReferenceBackend(), graph, tensors, inputs)["out"]) < LIMITS["f16"]
