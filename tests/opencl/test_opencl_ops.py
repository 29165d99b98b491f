"""The shared op suite. PoCL runs one kernel of each kind by default; a GPU, or --full, runs every tile."""

from dataclasses import replace
from itertools import count, islice
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from support.graphs import transformer_block
from support.kept_formats import kept_error
from support.op_cases import KINDS, OP_LIMITS, covering_ops, op_error, random_op
from support.running import in_formats, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.opencl.choices import estimates
from impasto.backends.opencl.lowering import Form
from impasto.backends.opencl.self_test import Trials
from impasto.backends.opencl.tiles import PRODUCT_TILES
from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.graph.weight import BlockType, QuantisedFormat, Weight
from impasto.tensors.quantised import quantised

everywhere = pytest.mark.parametrize(
    "where", [pytest.param("pocl", marks=pytest.mark.full), pytest.param("gpu", marks=pytest.mark.gpu)]
)
EVEN, ODD = range(0, 24, 2), range(1, 24, 2)


def cases(backend, kind, seeds, kernel=None, precision="f32", stored=np.float16):
    drawn = (random_op(kind, seed, backend, precision) for seed in seeds)
    able = [op for op in drawn if not (kernel and kernel.startswith("winograd") and op.stride > 1)]
    assert able
    return [(op, kernel or backend.kernels(op, precision)[0], precision, stored) for op in able]


def assert_pass(backend, *lists):
    """The trials are held together: a process for each would cost more than the kernels' building."""
    every = [case for cases in lists for case in cases]
    Trials(backend.chip).hold(
        Form.of(op, kernel, precision, random_tensors(Graph((op,), {}), dtype=stored))
        for op, kernel, precision, stored in every
    )
    for op, kernel, precision, stored in every:
        assert op_error(backend, op, kernel, precision, stored=stored) < OP_LIMITS[precision], (op, kernel, precision)


def seeds_with_head(backend, size, wanted):
    return list(islice((s for s in count() if random_op("attention", s, backend).head_size == size), wanted))


@pytest.mark.parametrize("kind", KINDS)
def test_default_kernels(backend, kind):
    """Ragged norms, attention and token copies are left to test_every_untiled_kernel."""
    drawn = cases(backend, kind, range(4 if kind == "attention" else 12))
    drawn += [
        (op, backend.kernels(op, "f32")[0], "f32", np.float16)
        for op in covering_ops(kind, backend, seeds=range(0, 200, 2))
    ]
    if kind in ("attention", "group_norm", "norm", "copy_tokens"):
        drawn = [case for case in drawn if not Form.of(*case[:3], None).ragged]
    assert len(drawn) > 1
    assert_pass(backend, drawn)


def test_a_transformer_block(backend):
    graph = transformer_block()
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    got, want = (run_graph(each, graph, tensors, inputs) for each in (backend, ReferenceBackend()))
    assert max(relative_error(got[name], want[name]) for name in want) < 2e-5


def test_tiled_kernels(backend, unoptimised):
    biased = covering_ops(
        "attention", backend, seeds=range(0, 400, 2), wanted=lambda op: op.head_size == 40 and op.bias
    )
    assert_pass(
        backend,
        cases(backend, "conv", EVEN[:3], "direct 32x64/3"),
        cases(backend, "linear", EVEN[:4], "direct 32x64/3"),
        cases(backend, "conv", range(4), "winograd4 32x64", "f32", ml_dtypes.bfloat16),
        [(op, "64x64", "f32", np.float16) for op in biased],
    )


def assert_reads_blocks(backend, kernels, block_type):
    """Against the gguf package's own widening. The weights stay as small as they were."""
    g = Builder()
    x = g.input("x", 2, 5, 6, 64)
    graph = g.graph(filtered=g.conv("conv", x, 20), gated=g.activate(g.linear("linear", x, 40), "geglu"))
    tensors, inputs = quantised(random_tensors(graph), block_type), random_inputs(graph)
    kept = in_formats(backend, graph, tensors)
    assert backend.weights_bytes(kept.ops, "f32", tensors) < 0.6 * backend.weights_bytes(graph.ops, "f32", None)
    want = run_graph(ReferenceBackend(), graph, tensors, inputs)
    got = run_graph(backend, graph, tensors, inputs, kernel=lambda op: kernels[isinstance(op, ops.Linear)])
    assert all(relative_error(got[name], want[name]) < 4e-4 for name in want)


@pytest.mark.parametrize(
    "block_type", [pytest.param(name, marks=[pytest.mark.full] * name.startswith("q4")) for name in get_args(BlockType)]
)
def test_quantised_weights(backend, unoptimised, block_type):
    assert_reads_blocks(backend, ["direct plain"] * 2, block_type)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * (n != "convrot256")) for n in get_args(QuantisedFormat)]
)
def test_a_format_keeps_its_size_and_its_exact_values(backend, unoptimised, name, tmp_path):
    assert kept_error(backend, tmp_path, name) < 2e-6


@everywhere
@pytest.mark.parametrize("name", ["q4_k", "convrot64"])
def test_a_format_in_tiles_and_16_bits(backend, unoptimised, where, name, tmp_path):
    def kernel(op):
        return "direct 32x64/2" if isinstance(op, ops.Linear) else "opencl"

    assert kept_error(backend, tmp_path, name, "f16", kernel) < OP_LIMITS["f16"]


@everywhere
@pytest.mark.parametrize("block_type", ["q8_0", "q4_0"])
def test_quantised_weights_in_tiles(backend, unoptimised, where, block_type):
    for kernel in ("direct 64x64/2", "winograd4 64x64"):
        assert_reads_blocks(backend, [kernel, "direct 64x64"], block_type)


def test_a_group_norm_survives_a_large_mean(backend):
    x, gain, bias = Value("x", (2, 21, 16, 64)), Weight(("gain",), (64,)), Weight(("bias",), (64,))
    op = ops.GroupNorm(out=replace(x, name="out"), x=x, gain=gain, bias=bias, groups=8, eps=1e-5)
    assert op_error(backend, op, backend.kernels(op, "f32")[0], "f32", offset=1000.0) < 2e-4


@everywhere
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_every_untiled_kernel(backend, unoptimised, where, precision):
    kernels = {kind: "plain" if kind == "attention" else None for kind in KINDS if kind not in ("conv", "linear")}
    assert_pass(backend, *(cases(backend, kind, range(24), kernel, precision) for kind, kernel in kernels.items()))


@everywhere
@pytest.mark.parametrize("tile", PRODUCT_TILES)
def test_every_product_tile(backend, unoptimised, where, tile):
    ways = [(EVEN, f"direct {tile}"), (EVEN, f"direct {tile}/3"), (ODD, f"direct {tile}/2", "f16", np.float32)]
    lists = [cases(backend, kind, *way) for kind in ("conv", "linear") for way in ways]
    if PRODUCT_TILES[tile].staged:
        lists.append(cases(backend, "conv", range(16), f"winograd4 {tile}"))
        lists.append(cases(backend, "conv", range(16), f"winograd2 {tile}", "f16", ml_dtypes.bfloat16))
    assert_pass(backend, *lists)


@everywhere
@pytest.mark.parametrize("size", [7, 40, 64, 80, 160, 512])
def test_every_attention_tile(backend, unoptimised, where, size):
    seeds, precision = seeds_with_head(backend, size, 5), "f16" if size == 7 else "f32"
    able = estimates(random_op("attention", seeds[0], backend), backend.chip)
    assert able
    assert_pass(backend, *(cases(backend, "attention", seeds, tile, precision) for tile in able))
