"""FP8 and int8 products against the same rounding in plain torch, with and without outliers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.cards import imaginary_card, stand_ins
from support.eight_bits import torch_rounded
from support.graphs import small_transformers
from support.internals import (
    hide_triton_kernels,
    leave_products_to_torch,
    replace_reference_products,
    round_products_of_any_size,
)
from support.running import random_inputs, random_tensors, relative_error, run_graph
from torch.nn import functional

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.reference.backend import ReferenceBackend
from impasto.families.base import DENOISER, VAE
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.values import Value
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.tensors.files.scaled import rotation
from impasto.tensors.stored import ArrayTensor

KINDS = ["fp8", "int8"]
MORE_OUTLIERS = ["none", "rows", "channels", "tokens"]
NOISE = 1.08  # two draws of one rounding differ by a few percent on so few numbers


def block(rows, channels):
    g = Builder()
    x = g.input("x", 1, rows, channels)
    wide = g.linear("qkv", g.layer_norm("norm1", x), 3 * channels, bias=False)
    gated = g.activate(g.linear("gate", g.layer_norm("norm2", x), 8 * channels), "geglu")
    return g.graph(wide=wide, fed=g.linear("down", gated, channels))


def block_in_torch(arrays, x, linear):
    t, x = {name: torch.from_numpy(array).float() for name, array in arrays.items()}, torch.from_numpy(x)
    first, second = (functional.layer_norm(x, x.shape[-1:], t[f"norm{n}.weight"], t[f"norm{n}.bias"]) for n in (1, 2))
    value, gate = linear(second, t["gate.weight"], t["gate.bias"]).chunk(2, -1)
    fed = linear(value * functional.gelu(gate), t["down.weight"], t["down.bias"])
    return {"wide": linear(first, t["qkv.weight"]).numpy(), "fed": fed.numpy()}


def rounded_graph(backend, graph, kind, precision="f16"):
    return optimise(graph, lambda op: backend.accepts(op, precision), eight_bits=EightBits(kind))


def opened(open_card, monkeypatch, kernels):
    if kernels == "torch":
        leave_products_to_torch(monkeypatch)
    return open_card(hopper=kernels == "default" and torch.cuda.is_available())


@pytest.mark.parametrize("kernels", ["default", "triton", "torch"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("outliers", ["gates", *(pytest.param(each, marks=pytest.mark.full) for each in MORE_OUTLIERS)])
def test_the_error_is_that_of_plain_torch(open_card, monkeypatch, kernels, kind, outliers):
    backend = opened(open_card, monkeypatch, kernels)
    on_card = backend.device.startswith("cuda")
    if kernels == "default" and not on_card:
        pytest.skip("the interpreter's default is Triton's")
    graph = block(300, 336) if on_card else block(32, 64)
    arrays = {name: tensor.read().copy() for name, tensor in random_tensors(graph, dtype=np.float16).items()}
    x = random_inputs(graph)["x"].astype(np.float16).astype(np.float32)
    if outliers == "rows":
        arrays["gate.weight"][:: 97 if on_card else 23] *= 40
        arrays["qkv.weight"][::23] *= 40
    if outliers == "gates":  # both halves of a few gates are strong, and the next matrix makes up for it
        arrays["gate.weight"].reshape(2, -1, x.shape[-1])[:, ::97] *= 24
        arrays["down.weight"][:, ::97] /= 24 * 24
    if outliers == "channels":
        x[..., ::29] *= 64
        arrays["norm2.weight"][::17] *= 8
    if outliers == "tokens":  # their gates are wide open, so that their products dwarf those of the others
        x[:, ::5] += 8 * np.sign(arrays["gate.weight"][[0, len(arrays["gate.weight"]) // 2]].sum(0))
    narrowed = rounded_graph(backend, graph, kind)
    assert [op.byte_type for op in narrowed.ops if isinstance(op, ops.Linear)] == [kind] * 3

    tensors = {name: ArrayTensor(array) for name, array in arrays.items()}
    got = run_graph(backend, narrowed, tensors, {"x": x}, "f16", passes=False)
    want, plain = (
        block_in_torch(arrays, x, linear) for linear in (functional.linear, partial(torch_rounded, kind=kind))
    )
    assert not stand_ins(backend)
    for name in want:
        assert 0.03 < relative_error(got[name], want[name]) / relative_error(plain[name], want[name]) < NOISE, name


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize(
    ("kind", "channels", "tail", "size"),
    [("fp8", 48, 0, 0), ("fp8", 304, 528, 0), ("int8", 80, 0, 16), ("int8", 192, 128, 64), ("int8", 256, 2048, 256)],
)
def test_each_token_is_rotated_and_rounded_to_the_nearest(open_card, monkeypatch, kernels, kind, channels, tail, size):
    if kernels == "torch":
        hide_triton_kernels(monkeypatch)
    backend, g = open_card(), Builder()
    x, more = g.input("x", 2, 3, channels), g.input("tail", 2, 3, tail) if tail else None
    rounder = ops.Quantise(out=Value("out", (2, 3, channels + tail), kind), x=x, tail=more, hadamard=size)
    graph = replace(g.graph(), ops=(rounder,), outputs={"out": rounder.out})
    inputs = {name: values.astype(np.float16).astype(np.float32) for name, values in random_inputs(graph).items()}
    inputs["x"][0, 1] *= 512
    got = run_graph(backend, graph, {}, inputs, "f16", passes=False)["out"]

    rows = np.concatenate([inputs[name] for name in ("x", "tail") if name in inputs], -1)
    rows = (rows.reshape(-1, size) @ rotation(size)).reshape(rows.shape) if size else rows
    want = rows / np.abs(rows).max(-1, keepdims=True) * (127 if kind == "int8" else 448)
    half_steps = 0.5 if kind == "int8" else np.maximum(np.abs(want) / 16, 2.0**-10)
    assert (np.abs(got - want) <= 1.001 * half_steps).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("flux2", "fp8"),
        *(pytest.param(*each, marks=pytest.mark.full) for each in [("flux1", "int8"), ("z-image", "fp8")]),
    ],
)
def test_a_transformer_keeps_its_fusions(open_card, monkeypatch, name, kind):
    """Every product is rounded here, so that gates, rotations, joined streams and skipped rows all meet 8 bits."""
    round_products_of_any_size(monkeypatch)
    on_card = torch.cuda.is_available()
    backend = open_card(hopper=on_card)
    graph = small_transformers(2, *((128, 2, 300, 64) if on_card else ()))[name]
    narrowed = rounded_graph(backend, graph, kind)
    fused = set().union(*(op.options for op in narrowed.ops if getattr(op, kind, False)))
    assert {"rotations", "activation"} <= fused
    assert any(isinstance(op, ops.Norm) and op.out.dtype == kind for op in narrowed.ops)

    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    inputs = {name: values * (0.5 if "rotations" in name else 1) for name, values in inputs.items()}
    got = run_graph(backend, narrowed, tensors, inputs, "f16", passes=False)
    want = run_graph(ReferenceBackend(), graph, tensors, inputs)
    assert not stand_ins(backend)

    def plain_product(x, weight):
        operands = torch.tensor(x), torch.tensor(weight)
        return (
            torch_rounded(*operands, kind=kind) if x[0].size > x.shape[-1] else functional.linear(*operands)
        ).numpy()

    replace_reference_products(monkeypatch, plain_product)
    plain = run_graph(ReferenceBackend(), graph, tensors, inputs, passes=False)
    errors = [relative_error(each["prediction"], want["prediction"]) for each in (got, plain)]
    assert errors[0] < 1.3 * errors[1] < 0.4  # a whole network scatters its error more than one layer does


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("model", "around", "share"), [("sdxl", "f16", 0.4), ("flux2-klein-4b", "bf16", 0.8)])
def test_only_the_denoiser_is_rounded_and_the_rest_runs_as_usual(model, around, share, kind):
    backend = CudaBackend(imaginary_card((8, 9), cublas=True, cudnn=True))
    setup = ModelOnDevice.open(Model.named(model), DeviceOptions("cuda", kind), backend)
    assert (setup.precision, setup.safe_precision(DENOISER), setup.safe_precision(VAE)) == (kind, around, "bf16")
    stage = DenoiserStage(setup.model.architecture, around, 1, 128, 128, (DenoiserCall(512, False),))
    step = [call.op for call in setup.planner.plan(replace(stage, eight_bits=setup.eight_bits)).step_calls]
    assert sum(op.flops for op in step if getattr(op, kind, False)) > share * sum(op.flops for op in step)


@pytest.mark.parametrize(
    ("capability", "precision", "stored", "kind"),
    [
        ((8, 9), "auto", "fp8", "FP8"),
        ((8, 6), "auto", "convrot256", "int8"),
        ((8, 6), "auto", "fp8", None),
        ((8, 9), "auto", "wide_fp8", None),
        ((8, 9), "f32", "fp8", None),
    ],
)
def test_a_file_in_8_bits_is_multiplied_so_where_it_can_be_and_says_so(capability, precision, stored, kind):
    backend = CudaBackend(imaginary_card(capability, cublas=True, cudnn=True, nvrtc=True))
    setup = ModelOnDevice.open(Model.named("flux2-klein-4b"), DeviceOptions("cuda", precision), backend)
    call = DenoiserCall(512, False)
    stage = DenoiserStage(setup.model.architecture, setup.working_precision, 1, 32, 32, (call,))
    names = (weight.names[0] for weight in stage.parts()[0].graph.weights if weight.size > 1 << 22)
    formats = frozenset({(stage.slots[0], frozenset((name, stored) for name in names))})
    notes = setup.rounding_notes([setup.planner.plan(replace(stage, eight_bits=setup.eight_bits), formats)])
    assert notes == [f"The file's {kind} weights are multiplied in {kind}, as it intends."] * bool(kind)
