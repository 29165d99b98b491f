"""Z-Image's closing and opening norms as one op, against the same norms apart."""

from functools import partial

import numpy as np
import pytest
from support.cards import stand_ins
from support.internals import hide_triton_kernels
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.passes.pair_norms import pair_norms
from impasto.graph.values import Value
from impasto.graph.weight import Weight

SHAPE = (2, 5, 320)


def sandwich(kind=None, eps=1e-2):
    """The layer after the norms reads the second's result, and adds the first's."""
    branch, stream, total, out = (Value(name, SHAPE) for name in ("branch", "stream", "total", "out"))
    normed, rows, hadamard = Value("normed", SHAPE, kind), Value("rows", (2, 960)), 64 * (kind == "int8")
    norm, gains = partial(ops.Norm, rms=True), [Weight((name,), SHAPE[-1:]) for name in ("closing", "opening")]
    closing = norm(out=total, x=branch, eps=1e-2, gain=gains[0], gate=rows.view(0, 320), residual=stream)
    opening = norm(out=normed, x=total, eps=eps, gain=gains[1], scale=rows.view(640, 320), hadamard=hadamard)
    types = {kind: True, "hadamard": hadamard} if kind else {}
    layer = ops.Linear(out=out, x=normed, weight=Weight(("matrix",), (320, 320)), residual=total, **types)
    return Graph((closing, opening, layer), {"out": out})


@pytest.mark.parametrize("kernel", ["triton", "torch"])
@pytest.mark.parametrize("kind", [None, "fp8", "int8"])
def test_a_pair_gives_what_its_norms_give_apart(open_card, monkeypatch, kind, kernel):
    backend, apart = open_card(), sandwich(kind)
    paired = pair_norms(apart, lambda op: backend.accepts(op, "f16"))
    assert len(paired.ops) == 2
    assert set(paired.inputs) == set(apart.inputs)
    if kernel == "torch":
        hide_triton_kernels(monkeypatch)
    tensors, inputs = random_tensors(apart, dtype=np.float16), random_inputs(apart)
    got, want = (run_graph(backend, graph, tensors, inputs, "f16", passes=False)["out"] for graph in (paired, apart))
    assert relative_error(got, want) < 1e-3
    if kind is None:
        assert relative_error(got, run_graph(ReferenceBackend(), apart, tensors, inputs)["out"]) < LIMITS["f16"]
    assert not stand_ins(backend)


def test_norms_stay_apart_if_they_differ_or_the_back_end_refuses():
    assert len(pair_norms(sandwich(eps=1e-6), lambda op: True).ops) == 3
    assert len(pair_norms(sandwich(), lambda op: ReferenceBackend().accepts(op, "f32")).ops) == 3
