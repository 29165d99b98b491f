"""The shared op suite on the kernels that every card has: Triton's, the libraries' and torch's."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import stand_ins
from support.graphs import normed_chain, transformer_block
from support.internals import hide_triton_kernels, leave_products_to_torch
from support.moments import assert_norms_take_moments
from support.op_cases import KINDS, OP_LIMITS, covering_ops, op_error, random_op, transformer_ops
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.values import Value
from impasto.graph.weight import Weight

TRANSFORMER_OPS = transformer_ops(2, 2, 48, 24)


def errors_of(backend, op, precision, **options):
    names = backend.kernels(op, precision)[: None if backend.device.startswith("cuda") else 2]  # interpreting is slow
    errors = {name: op_error(backend, op, name, precision, **options) for name in names}
    # cuDNN may have fewer plans than it is asked for. Any other stand-in would hide a broken kernel.
    assert not [note for note in backend.take_notes() if "takes over" in note and "cuDNN has" not in note]
    return errors


def precision_for(backend, seed):
    choices = ("f16", "f16", "f32", "bf16") if backend.device.startswith("cuda") else ("f16", "f16", "f32")
    return choices[seed // 2 % len(choices)]  # the interpreter cannot multiply bfloat16


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "torch"])
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[] if n in (1, 5) else pytest.mark.full) for n in range(10)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel_equals_the_reference(open_card, kind, seed, triton):
    backend = open_card(triton=triton)
    precision = precision_for(backend, seed)
    op = random_op(kind, seed, backend, precision)
    errors = errors_of(backend, op, precision)
    assert max(errors.values()) < OP_LIMITS[precision], (op, errors)


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_field_equals_the_reference(open_card, kind, triton):
    backend = open_card(triton=triton)
    # Only Triton's and Hopper's kernels are given gates, but torch's stand in for those.
    drawer = ReferenceBackend() if kind == "linear" else backend

    def wanted(op):
        return backend.accepts(replace(op, gate=None) if kind == "linear" else op, "f16")

    for op in covering_ops(kind, drawer, "f16", range(0, 200, 2), wanted):
        errors = errors_of(backend, op, "f16")
        assert max(errors.values()) < OP_LIMITS["f16"], (op, errors)


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "torch"])
def test_a_transformer_block(open_card, triton):
    backend = open_card(triton=triton)
    graph = transformer_block(2, 77, 1100, 4, 128) if backend.device.startswith("cuda") else transformer_block()
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    got, want = run_graph(backend, graph, tensors, inputs, "f16"), run_graph(ReferenceBackend(), graph, tensors, inputs)
    assert not stand_ins(backend)
    assert max(relative_error(got[name], want[name]) for name in want) < LIMITS["f16"]


@pytest.mark.parametrize("name", TRANSFORMER_OPS)
def test_a_transformers_fusions_and_their_last_resort(open_card, name, monkeypatch):
    op = TRANSFORMER_OPS[name]
    errors = errors_of(open_card(), op, "f16")
    leave_products_to_torch(monkeypatch)
    hide_triton_kernels(monkeypatch)
    errors |= errors_of(open_card(), op, "f16")
    assert {"torch", "triton"} <= {kernel.split()[0] for kernel in errors}
    assert max(errors.values()) < OP_LIMITS["f16"], errors


@pytest.mark.parametrize("side", [9, 40])
@pytest.mark.parametrize(("precision", "offset", "limit"), [("f16", 200.0, 1.5e-3), ("f32", 3000.0, 1e-3)])
def test_group_norm_survives_a_large_mean(open_card, side, precision, offset, limit):
    x, gain, bias = Value("x", (1, side, side, 20)), Weight(("gain",), (20,)), Weight(("bias",), (20,))
    op = ops.GroupNorm(out=Value("out", x.shape), x=x, gain=gain, bias=bias, groups=2, eps=1e-5)
    assert max(errors_of(open_card(), op, precision, offset=offset).values()) < limit


@pytest.mark.parametrize(("tokens", "heads", "size"), [(1030, 2, 40), (1100, 1, 512)])
def test_long_attention(open_card, tokens, heads, size):
    backend, width = open_card(), heads * size
    tokens = tokens if backend.device.startswith("cuda") else tokens // 7
    qkv = Value("qkv", (1 + backend.device.startswith("cuda"), tokens, 3 * width))
    q, k, v = (qkv.view(index * width, width) for index in range(3))
    op = ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=heads)
    assert max(errors_of(backend, op, "f16", scale=2.0).values()) < OP_LIMITS["f16"]


@pytest.mark.gpu
def test_long_attention_whose_heads_share_keys():
    backend, qkv = CudaBackend(replace(find_card(0), hopper=False)), Value("qkv", (2, 1100, 8 * 128))
    q, k, v = qkv.view(0, 512), qkv.view(512, 256), qkv.view(768, 256)
    op = ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=4, key_heads=2)
    assert (backend.kernels(op, "f16")[0] == "cudnn") == backend.card.cudnn
    assert max(errors_of(backend, op, "f16", scale=2.0).values()) < OP_LIMITS["f16"]


@pytest.mark.full
def test_norms_from_moments_that_other_kernels_leave(open_card, monkeypatch):
    backend = open_card(hopper=True)
    if not backend.card.hopper:
        pytest.xfail("only Hopper takes these fusions")
    monkeypatch.setattr("impasto.backends.cuda.hopper.product.CANDIDATES", 0)
    graph = normed_chain(1 + backend.device.startswith("cuda"), 32, 32, 8, groups=2)
    assert_norms_take_moments(backend, graph)


def test_a_kernel_that_fails_is_replaced_with_a_note(open_card, monkeypatch):
    backend = open_card()
    op = random_op("norm", 0, backend, "f16")

    def refuse(self):
        raise RuntimeError("out of resources")

    monkeypatch.setattr("impasto.backends.cuda.triton_kernels.common.TritonLaunch.__call__", refuse)
    assert op_error(backend, op, "triton", "f16") < OP_LIMITS["f16"]
    assert "Kernel triton failed for out (out of resources); torch takes over" in backend.take_notes()[-1]
