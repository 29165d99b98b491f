"""The shared op suite. PoCL runs one kernel of each kind by default; a GPU, or --full, runs every tile."""

from dataclasses import replace
from itertools import count, islice

import ml_dtypes
import numpy as np
import pytest
from support.op_cases import KINDS, OP_LIMITS, op_error, random_op

from impasto.backends.opencl.tiles import ATTENTION_TILES, PRODUCT_TILES
from impasto.graph import ops
from impasto.graph.values import Value, Weight

everywhere = pytest.mark.parametrize(
    "where", [pytest.param("pocl", marks=pytest.mark.full), pytest.param("gpu", marks=pytest.mark.gpu)]
)
EVEN, ODD = range(0, 24, 2), range(1, 24, 2)


def assert_passes(backend, kind, seeds, kernel=None, precision="f32", stored=np.float16):
    ran = 0
    for seed in seeds:
        op = random_op(kind, seed, backend, precision)
        if kernel and kernel.startswith("winograd") and op.stride > 1:
            continue
        error = op_error(backend, op, kernel or backend.kernels(op, precision)[0], precision, stored=stored)
        assert error < OP_LIMITS[precision], (kind, seed, kernel, precision)
        ran += 1
    assert ran


def seeds_with_head(backend, size, wanted):
    return list(islice((s for s in count() if random_op("attention", s, backend).head_size == size), wanted))


@pytest.mark.parametrize("kind", KINDS)
def test_default_kernels(backend, kind):
    assert_passes(backend, kind, range(3 if kind == "attention" else 12))


def test_tiled_products(backend):
    assert_passes(backend, "conv", EVEN[:4], "direct 32x64/3")
    assert_passes(backend, "linear", EVEN[:6], "direct 32x64/3")
    assert_passes(backend, "conv", range(5), "winograd4 32x64", "f16", ml_dtypes.bfloat16)


def test_tiled_attention(backend):
    assert_passes(backend, "attention", seeds_with_head(backend, 40, 2), "64x64")


def test_a_group_norm_survives_a_large_mean(backend):
    x, gain, bias = Value("x", (2, 21, 16, 64)), Weight(("gain",), (64,)), Weight(("bias",), (64,))
    op = ops.GroupNorm(out=replace(x, name="out"), x=x, gain=gain, bias=bias, groups=8, eps=1e-5)
    assert op_error(backend, op, backend.kernels(op, "f32")[0], "f32", offset=1000.0) < 2e-4


@everywhere
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_every_untiled_kernel(backend, where, precision):
    for kind in KINDS.keys() - {"conv", "linear"}:
        assert_passes(backend, kind, range(24), "plain" if kind == "attention" else None, precision)


@everywhere
@pytest.mark.parametrize("tile", PRODUCT_TILES)
def test_every_product_tile(backend, where, tile):
    for kind in ("conv", "linear"):
        assert_passes(backend, kind, EVEN, f"direct {tile}")
        assert_passes(backend, kind, EVEN, f"direct {tile}/3")
        assert_passes(backend, kind, ODD, f"direct {tile}/2", "f16", np.float32)
    if PRODUCT_TILES[tile].staged:
        assert_passes(backend, "conv", range(16), f"winograd4 {tile}")
        assert_passes(backend, "conv", range(16), f"winograd2 {tile}", "f16", ml_dtypes.bfloat16)


@everywhere
@pytest.mark.parametrize("size", [7, 40, 64, 80, 160, 512])
def test_every_attention_tile(backend, where, size):
    from impasto.backends.opencl.choices import estimates

    seeds = seeds_with_head(backend, size, 5)
    able = estimates(random_op("attention", seeds[0], backend), backend.chip)
    assert able.keys() & ATTENTION_TILES.keys()
    for tile in able:
        assert_passes(backend, "attention", seeds, tile, "f16" if size == 7 else "f32")
