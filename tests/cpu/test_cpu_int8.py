"""--precision int8, and the formats that stay as they are stored. native/tests has the kernels' awkward shapes."""

from typing import get_args

import numpy as np
import pytest
import torch
from support.eight_bits import torch_rounded
from support.kept_formats import INPUTS, kept_error
from support.op_cases import OP_LIMITS, op_error
from support.running import relative_error, run_graph

import impasto
from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.extension import ISA_VARIABLE, choose_isa
from impasto.errors import DeviceError
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.values import Value
from impasto.graph.weight import QuantisedFormat, Weight
from impasto.pipeline.devices import DeviceOptions
from impasto.tensors.stored import ArrayTensor

FORMATS = get_args(QuantisedFormat)
needs_int8 = pytest.mark.skipif(not choose_isa().has_int8, reason="this CPU cannot multiply bytes")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def multiplied(x, weight, threads=2):
    g = Builder()
    graph = g.graph(out=g.linear("w", g.input("x", *x.shape), len(weight), bias=False))
    return run_graph(CpuBackend(threads), graph, {"w.weight": ArrayTensor(weight)}, {"x": x}, "int8")["out"]


def with_outliers(array):
    """A few channels are large in every row, and a few single numbers are huge."""
    array = array.copy()
    array[..., 5::61] *= 30
    array.reshape(-1)[::997] *= 100
    return array


ACTIVATIONS = {"normal": lambda x: x, "outliers": with_outliers, "rectified": np.abs, "large mean": lambda x: x + 10}


@needs_int8
@pytest.mark.parametrize("inputs", [128, 320, 3072])
@pytest.mark.parametrize("weights", ["normal", "outliers"])
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_it_is_no_worse_than_plain_torch(activations, weights, inputs):
    x, weight = ACTIVATIONS[activations](normal(1, 64, inputs)), ACTIVATIONS[weights](normal(256, inputs))
    want = x.astype(np.float64) @ weight.T
    theirs = relative_error(torch_rounded(torch.from_numpy(x), torch.from_numpy(weight)), want)
    assert 10 * OP_LIMITS["f32"] < relative_error(multiplied(x, weight), want) < theirs


@needs_int8
def test_the_largest_products_do_not_saturate():
    signs = np.tile(np.float32([[1, 1], [1, -1], [-1, 1], [-1, -1]]), (8, 2048))
    np.testing.assert_allclose(multiplied(signs[None], signs)[0], signs @ signs.T, rtol=0.01, atol=1e-2)


@needs_int8
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_any_size_keeps_its_digits_and_zero_stays_zero(size):
    x, weight = normal(1, 5, 128) * np.float32(size), normal(32, 128)
    x[0, 1] = weight[2] = 0
    got = multiplied(x, weight)
    assert relative_error(got, x.astype(np.float64) @ weight.T) < 0.01
    assert not got[0, 1].any() and not got[..., 2].any()


@needs_int8
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_number_reaches_its_results_and_no_others(broken):
    x, weight = normal(1, 5, 128), normal(32, 128)
    x[0, 1, 77] = weight[2, 40] = broken
    rows, columns = np.ogrid[:5, :32]
    np.testing.assert_array_equal(np.isfinite(multiplied(x, weight)[0]), (rows != 1) & (columns != 2))


@needs_int8
def test_bits_depend_neither_on_the_threads_nor_on_the_batch():
    x, weight = normal(2, 301, 800), normal(70, 800)
    np.testing.assert_array_equal(multiplied(x, weight, 7)[1:], multiplied(x[1:], weight, 1))


@needs_int8
def test_winograd_keeps_the_convolutions_that_it_runs_faster(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "avx2" if choose_isa().panel_width == 32 else choose_isa().name)
    weights = {"weight": Weight(("w",), (128, 128, 3, 3)), "bias": Weight(("bias",), (128,))}
    x, backend = Value("x", (2, 24, 24, 128)), CpuBackend(2)
    halving = ops.Conv(out=Value("out", (2, 12, 12, 128)), x=x, stride=2, **weights)
    assert backend.kernels(halving, "int8")[0] == "int8" not in backend.kernels(halving, "f32")
    assert 1e-3 < op_error(backend, halving, "int8", "int8") < 0.01
    assert backend.measure(halving, ["int8"], "int8")["int8"] > 0
    if "avx2" in backend.description:
        assert backend.kernels(ops.Conv(out=Value("out", x.shape), x=x, **weights), "int8")[0].startswith("winograd")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_size_and_its_exact_values(isa, name, tmp_path):
    assert kept_error(CpuBackend(2), tmp_path, name) < 1e-6


@pytest.mark.parametrize("precision", ["f16", "bf16", pytest.param("int8", marks=needs_int8)])
@pytest.mark.parametrize("name", ["q4_1", "q3_k", "q4_k", "convrot256"])
def test_a_format_keeps_its_size_in_every_precision(name, precision, tmp_path):
    assert kept_error(CpuBackend(2), tmp_path, name, precision) < OP_LIMITS.get(precision, 0.01)


@needs_int8
@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0", "int8"])
def test_int8_takes_signed_codes_as_they_are(name, tmp_path):
    x = np.random.default_rng(0).integers(128, size=(1, 9, INPUTS)).astype(np.float32)
    x[..., ::32] = 127  # so that bytes hold it exactly
    assert kept_error(CpuBackend(2), tmp_path, name, "int8", x=x) < 2e-6


@needs_int8
def test_a_job_says_so_and_stays_near_float32():
    results = []
    for precision in ("f32", "int8"):
        with impasto.Pipeline.load(device="cpu", precision=precision, conv="im2col") as pipe:
            results.append(pipe.generate("a red circle", steps=2, seed=0))
    exact, rounded = (np.asarray(result.images[0], float) for result in results)
    assert 0 < np.abs(rounded - exact).mean() < 1
    assert any("run in int8" in note for note in results[1].notes)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_what_cannot_multiply_bytes_refuses_by_name(device, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    with pytest.raises(DeviceError, match=f"{device} has no int8. Choose from: f32"):
        DeviceOptions(device, "int8").open()
