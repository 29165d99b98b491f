"""FP8 against float32, on a transformer block."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.internals import leave_products_to_torch
from support.running import random_inputs, random_tensors, relative_error, run_graph

from impasto import RequestError
from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.tensors.stored import ArrayTensor


def block(rows, channels):
    g = Builder()
    x = g.input("x", 1, rows, channels)
    wide = g.linear("qkv", g.layer_norm("norm1", x), 3 * channels, bias=False)
    gated = g.activate(g.linear("gate", g.layer_norm("norm2", x), 8 * channels), "geglu")
    narrow = g.linear("q", g.layer_norm("norm3", x), channels)
    return g.graph(wide=wide, fed=g.add(narrow, g.linear("down", gated, channels)))


def rounding_error():
    values = np.random.default_rng(0).standard_normal(10_000)
    return relative_error(values.astype(ml_dtypes.float8_e4m3fn), values)


@pytest.mark.parametrize("kernels", ["default", "triton", "torch"])
@pytest.mark.parametrize(("size", "strength"), [(1.0, 1.0), (2000.0, 6.0), (0.05, 0.02)])
def test_the_error_is_that_of_rounding_whatever_the_sizes(open_card, monkeypatch, kernels, size, strength):
    """No scale is calibrated, so neither the input's size nor the weights' may matter."""
    backend = open_card(hopper=kernels == "default" and torch.cuda.is_available())
    on_card = backend.device.startswith("cuda")
    if "fp8" not in backend.precisions:
        pytest.xfail("needs a card with FP8")
    if kernels == "torch":
        leave_products_to_torch(monkeypatch)
    graph = block(300, 336) if on_card else block(9, 48)
    tensors = {
        name: ArrayTensor(tensor.read() * np.float16(1 if name.startswith("norm") else strength))
        for name, tensor in random_tensors(graph, dtype=np.float16).items()
    }
    inputs = {"x": (size * (random_inputs(graph)["x"] + 3)).astype(np.float16).astype(np.float32)}
    narrowed = optimise(graph, lambda op: backend.accepts(op, "fp8"), fp8=True)
    assert sorted(op.name for op in narrowed.ops if getattr(op, "fp8", False)) == ["down", "gate", "qkv"]

    got = run_graph(backend, narrowed, tensors, inputs, "fp8", passes=False)
    want = run_graph(ReferenceBackend(), graph, tensors, inputs)
    assert not [note for note in backend.take_notes() if "takes over" in note]
    # A product rounds two operands. The feed-forward half has three products, and the gate's error counts a bit more.
    assert 1.0 < relative_error(got["wide"], want["wide"]) / rounding_error() < 1.7
    assert relative_error(got["fed"], want["fed"]) / rounding_error() < 3.0


def test_a_transformer_is_refused_by_name():
    with pytest.raises(RequestError, match="Z-Image cannot run in FP8"):
        ModelOnDevice.open(Model.named("z-image"), DeviceOptions("cuda", "fp8"), ReferenceBackend())
