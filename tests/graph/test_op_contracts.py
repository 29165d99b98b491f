"""The reference back end against torch, the op suite's reach, and the refusal of what has no kernel."""

import dataclasses
from typing import get_args

import numpy as np
import pytest
import torch
from support.cards import InterpretedBackend
from support.graphs import transformer_block
from support.op_cases import KINDS, covering_ops, op_arrays, random_op, traits
from support.opencl import H100
from support.running import random_inputs, random_tensors, relative_error, run_graph
from torch.nn import functional

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.extension import native
from impasto.backends.cuda.library import torch_ops
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.opencl.backend import OpenClBackend
from impasto.backends.reference.backend import ReferenceBackend
from impasto.backends.reference.kernels import evaluate
from impasto.export.lowering import lower
from impasto.export.onnx_graph import OnnxGraph
from impasto.graph import ops
from impasto.graph.activations import CODES, Activation, Function
from impasto.graph.coverage import UnsupportedOpError
from impasto.graph.graph import Graph
from impasto.graph.values import Value

FUNCTIONS = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
    "geglu": lambda x: x.chunk(2, -1)[0] * functional.gelu(x.chunk(2, -1)[1]),
}
# Only passes make these, and tests/cuda and test_bands.py run them in whole graphs.
FROM_PASSES = {(ops.Linear, field) for field in ("norm_gain", "norm_bias", "norm_eps", "fp8", "int8", "hadamard")}
FROM_PASSES |= {(ops.Norm, "hadamard"), *((ops.Quantise, field) for field in (None, "tail", "hadamard"))}
FROM_PASSES |= {(ops.Linear, field) for field in ("skip", "glu", "q_gain", "k_gain", "head_eps", "rotations", "lead")}
FROM_PASSES |= {(ops.Linear, "key_channels"), (ops.Linear, "gain_offset")}
FROM_PASSES |= {(ops.Norm, field) for field in ("gate", "view gate", "residual")}
FROM_PASSES |= {(ops.Norm, field) for field in ("next_gain", "next_scale", "view next_scale", "next_out")}
FROM_PASSES |= {(ops.Conv, "band"), (ops.Conv, "above"), (ops.GroupStats, "earlier"), (ops.GroupStats, "running")}
FROM_PASSES |= {(ops.Attention, "eight_bit")}  # see cuda/test_eight_bit_attention.py
FROM_PASSES |= {(ops.HadamardTransform, None)}  # see support/kept_formats.py


def everywhere(t, name, like, absent):
    """An operand with one row for each image, shaped to apply at every pixel."""
    return t[name].view(len(like), *[1] * (like.ndim - 2), -1) if name in t else absent


def joined(t):
    return torch.cat([t[name] for name in ("x", "tail") if name in t], -1)


def by_head(x, size):
    return x.unflatten(-1, (-1, size))


def rotated(x, rotations, halves=False):
    """As diffusers' Z-Image does it, with complex numbers, or as transformers' Llama does."""
    x, table = by_head(x, rotations.shape[-1]), rotations.repeat_interleave(len(x) // len(rotations), 0)[:, :, None]
    if halves:
        cos, sin = (torch.cat([table[..., first::2]] * 2, -1) for first in (0, 1))
        return (x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin).flatten(-2)
    x, table = (torch.view_as_complex(by_head(each, 2).contiguous()) for each in (x, table))
    return torch.view_as_real(x * table).flatten(-3)


def attended(q, k, v, size, bias, scale):
    q, k, v = (by_head(each, size).transpose(1, 2) for each in (q, k, v))
    return (
        functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True).transpose(1, 2).flatten(2)
    )


def _linear(op, t):
    x = joined(t)
    if op.affine:
        x = x * everywhere({"": t["affine"][:, 0]}, "", x, 1) + everywhere({"": t["affine"][:, 1]}, "", x, 0)
    x = FUNCTIONS[op.activation](functional.linear(functional.silu(x) if op.silu else x, t["weight"], t.get("bias")))
    return x * everywhere(t, "gate", x, 1) + t.get("residual", 0)


def _norm(op, t):
    x = (functional.rms_norm if op.rms else functional.layer_norm)(
        by_head(t["x"], op.head_size), (op.head_size,), t.get("gain"), eps=op.eps
    )
    x = (x + t.get("bias", 0)).flatten(-2)
    return x * (1 + everywhere(t, "scale", x, 0)) + everywhere(t, "shift", x, 0)


def _attention(op, t):
    bias = t["bias"] if op.bias else torch.zeros(1, dtype=torch.float64)
    if op.causal:
        bias = bias + torch.full((op.queries, op.keys), -torch.inf).triu(1)
    return attended(
        t["q"], t["k"], t["v"], op.head_size, bias.expand(op.q.images, op.heads, op.queries, op.keys), op.scale
    )


def _pointwise(op, t):
    x = joined(t).repeat_interleave(2 if op.repeat else 1, 0)
    if op.upsample:
        x = functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)
        x = x[:, : op.out.shape[1], : op.out.shape[2]]
    x = FUNCTIONS[op.activation](x)
    x = functional.prelu(x.transpose(1, -1), t["slopes"]).transpose(1, -1) if op.slopes else x
    x = x if op.slope is None else functional.leaky_relu(x, op.slope)
    x = x * t.get("times", 1) * (1 + everywhere(t, "scale", x, 0)) + everywhere(t, "shift", x, 0)
    return x + t.get("y", 0) * everywhere(t, "gate", x, 1) * op.factor * t.get("gain", 1)


def _emphasis(op, t):
    means = t["x"].mean(-1, keepdim=True)
    return t["x"] * torch.stack([(each - each.min()) / (each.max() - each.min()) for each in means])


ORACLES = {
    "emphasis": _emphasis,
    "linear": _linear,
    "norm": _norm,
    "rope": lambda op, t: rotated(t["x"], t["rotations"], op.halves),
    "attention": _attention,
    "pointwise": _pointwise,
    "copy_tokens": lambda op, t: torch.cat(list(t.values()), 1).narrow(1, op.first, op.out.tokens),
}


@pytest.mark.parametrize("kind", ORACLES)
def test_the_reference_equals_torch(kind):
    """Convolutions and group norms meet torch in whole networks, in tests/models."""
    backend = ReferenceBackend()
    for op in (*covering_ops(kind, backend), *(random_op(kind, seed, backend) for seed in range(20))):
        *_, given = op_arrays(op)
        want = ORACLES[kind](op, {field: torch.from_numpy(array).double() for field, array in given.items()})
        assert relative_error(evaluate(op, given), want) < 5e-6, op


def _block_in_torch(t):
    def linear(name, x):
        return functional.linear(x, t[f"{name}.weight"], t[f"{name}.bias"])

    def rms(x, gain):
        return functional.rms_norm(by_head(x, len(gain)), gain.shape, gain, 1e-6).flatten(-2)

    x, time, width = t["x"], functional.silu(t["time"])[:, None], t["x"].shape[-1]
    shift, scale, gate = linear("modulation", time).chunk(3, -1)
    both = torch.cat([t["prompt"], functional.layer_norm(x, (width,), eps=1e-6) * (1 + scale) + shift], 1)
    q, k = (rotated(rms(linear(name, both), t[f"{name}_norm.weight"]), t["rotations"]) for name in "qk")
    mixed = attended(q, k, linear("v", both), t["rotations"].shape[-1], t["bias"], 0.2)
    x = x + gate * linear("out", mixed[:, t["prompt"].shape[1] :])
    h = rms(x, t["norm.weight"]) * (1 + linear("scale", time))
    first, second = FUNCTIONS["gelu_tanh"](linear("wide", functional.silu(linear("w1", h)) * linear("w3", h))).chunk(
        2, -1
    )
    return {"x": x + gate.tanh() * functional.rms_norm(linear("w2", first), (width,), eps=1e-6), "second": second}


@pytest.mark.parametrize("passes", [False, True])
@pytest.mark.parametrize("backend", [ReferenceBackend, CpuBackend])
def test_a_transformer_block_equals_torch(backend, passes):
    graph = transformer_block()
    tensors, inputs = random_tensors(graph), random_inputs(graph)
    arrays = inputs | {name: tensor.read() for name, tensor in tensors.items()}
    want = _block_in_torch({name: torch.from_numpy(array).double() for name, array in arrays.items()})
    got = run_graph(backend(), graph, tensors, inputs, passes=passes)
    assert max(relative_error(got[name], want[name]) for name in want) < 2e-5


def _leaves(kind):
    children = [child for child in kind.__subclasses__() if child.__module__.startswith("impasto.")]
    return [leaf for child in children for leaf in _leaves(child)] if children else [kind]


def test_the_op_suite_leaves_out_no_op_field_view_or_activation():
    wanted = {(ops.Linear, name) for name in get_args(Activation)} | {(ops.Pointwise, n) for n in get_args(Function)}
    for kind in _leaves(ops.Op):
        optional = (field.name for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING)
        wanted |= {(kind, trait) for trait in (None, *optional, *(f"view {field}" for field in kind.takes_views))}
    drawn = [op for kind in KINDS for op in covering_ops(kind, ReferenceBackend())]
    assert wanted - set().union(*map(traits, drawn)) == FROM_PASSES


def test_the_native_kernels_use_the_same_codes():
    assert {code.name: code.value for code in native.Activation} == {name or "none": n for name, n in CODES.items()}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Softplus(ops.Pointwise):
    """Even a subclass of a known op is not known."""


X = Value("x", (1, 3, 8))
OUT = Value("out", X.shape)


def _with_a_new_field(monkeypatch):
    """Pointwise as it would be if a field were added to it, and to no kernel."""
    op, known = ops.Pointwise(out=OUT, x=X), ops.Pointwise.options.fget
    monkeypatch.setattr(ops.Pointwise, "options", property(lambda self: known(self) | {"clamp"}))
    return op


NEWCOMERS = {
    "op Softplus": lambda _: Softplus(out=OUT, x=X),
    "Pointwise with clamp": _with_a_new_field,
    "Pointwise with the activation mish": lambda _: ops.Pointwise(out=OUT, x=X, activation="mish"),
    "Pointwise with y in f32": lambda _: ops.Pointwise(out=OUT, x=X, y=Value("y", X.shape, "f32")),
    "Pointwise with a view as gain": lambda _: ops.Pointwise(out=OUT, x=X, gain=Value("g", (1, 2), "f32").view(1, 1)),
}


def _run_on(backend):
    def run(op):
        assert not backend.accepts(op, "f32")
        graph = Graph((op,), {"out": op.out})
        run_graph(backend, graph, {}, random_inputs(graph), passes=False)

    return run


def _cuda(**sources):
    backend = InterpretedBackend()
    backend.card = dataclasses.replace(backend.card, **sources)
    return backend


def _export(op):
    graph = Graph((op,), {"out": op.out})
    lower(OnnxGraph("model", "f32"), graph, {value.name: value.name for value in graph.inputs})


RUNNERS = {
    "reference": lambda op: _run_on(ReferenceBackend())(op),
    "cpu": lambda op: _run_on(CpuBackend(1))(op),
    "opencl": lambda op: OpenClBackend(H100).compile([(op, "opencl")], "f32"),
    "triton": lambda op: _run_on(_cuda(triton=True))(op),
    "nvrtc": lambda op: _run_on(_cuda(triton=False, nvrtc=True))(op),
    "torch": lambda op: list(torch_ops.KERNEL.launches(empty_site(op, "f32", _cuda().card, 0))),
    "onnx": _export,
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("what", NEWCOMERS)
def test_what_has_no_kernel_is_refused_by_name(monkeypatch, runner, what):
    with pytest.raises(UnsupportedOpError, match=f"does not implement the .*{what}, which 'out' needs"):
        RUNNERS[runner](NEWCOMERS[what](monkeypatch))


@pytest.mark.parametrize(
    ("kind", "field"),
    [("rope", None), ("norm", "rms"), ("attention", "bias"), ("linear", "residual"), ("conv", "tail")],
)
def test_onnx_refuses_what_only_impastos_own_kernels_do(kind, field):
    op = next(op for op in covering_ops(kind, ReferenceBackend()) if not field or field in op.options)
    with pytest.raises(
        UnsupportedOpError, match=f"ONNX export does not implement the op {type(op).__name__}.*{field or ''}"
    ):
        _export(op)


def test_a_source_of_cuda_kernels_leaves_what_it_lacks_to_another():
    backend, plain = _cuda(triton=False, nvrtc=True), ops.Pointwise(out=OUT, x=X, y=X)
    assert backend.kernels(plain, "f16") == ["nvrtc"]
    assert backend.kernels(dataclasses.replace(plain, slope=0.0), "f16") == ["torch"]

    backend, q = _cuda(hopper=True, cudnn=True), Value("q", (1, 2048, 128))
    plain = ops.Attention(out=Value("out", q.shape), q=q, k=q, v=q, heads=2)
    biased = dataclasses.replace(plain, bias=Value("bias", (1, 1, 1, 2048), "f32"))
    sources = [{name.split()[0] for name in backend.kernels(op, "f16")} for op in (plain, biased)]
    assert sources == [{"wgmma"}, {"triton"}]


def test_nan_in_a_bias_reaches_the_result():
    op = next(op for op in covering_ops("attention", ReferenceBackend()) if op.bias)
    tensors, inputs, _ = op_arrays(op)
    inputs["bias"][..., 0] = np.nan
    assert np.isnan(run_graph(CpuBackend(1), Graph((op,), {"out": op.out}), tensors, inputs)["out"]).all()
