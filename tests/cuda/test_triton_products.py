"""The products of cards other than Hopper: every tile and split, the norms that they fold, and when they compile."""

from dataclasses import replace

import numpy as np
import pytest
from support.cards import imaginary_card, stand_ins
from support.compiled import compiled_for
from support.internals import offer_only
from support.moments import assert_norms_take_moments
from support.op_cases import OP_LIMITS, op_error, transformer_ops
from support.running import random_inputs, relative_error, run_graph

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.library import cublas
from impasto.backends.cuda.product import Product
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.cuda.triton_kernels import matmul, tiles
from impasto.backends.cuda.triton_kernels.tiles import TritonTiling
from impasto.backends.reference.backend import ReferenceBackend
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder

TWO_BLOCKS = [tiles.SMALL_UNET, pytest.param(tiles.WIDE, marks=pytest.mark.full)]


def error_with(backend, monkeypatch, op, tiling):
    offer_only(monkeypatch, lambda op, precision, card: [matmul.kernel(tiling, op, precision)])
    error = op_error(backend, op, tiling.name, "f16")
    assert not stand_ins(backend)
    return error


def conv(inputs, outputs, sides, out_sides, **fields):
    x, out = Value("x", (2, *sides, inputs)), Value("out", (2, *out_sides, outputs))
    return ops.Conv(
        out=out, x=x, weight=Weight(("w",), (outputs, inputs, 3, 3)), bias=Weight(("b",), (outputs,)), **fields
    )


@pytest.mark.parametrize("tile", TWO_BLOCKS, ids=str)
@pytest.mark.parametrize(("parts", "upsample"), [(1, False), (5, False), (2, True)])
def test_a_convolution_in_parts(open_card, monkeypatch, tile, parts, upsample):
    added = {"residual": Value("residual", (2, 3, 5, 88)), "image_bias": Value("time", (2, 104)).view(8, 88)}
    op = conv(72, 88, (3, 5), (6, 10), upsample=True) if upsample else conv(72, 88, (3, 5), (3, 5), **added)
    assert error_with(open_card(), monkeypatch, op, TritonTiling(tile, parts)) < OP_LIMITS["f16"]


@pytest.mark.parametrize("copies_tiles", [False, True])
@pytest.mark.parametrize("upsample", [True, pytest.param(False, marks=pytest.mark.full)])
def test_tiles_that_lie_in_one_line_of_pixels(open_card, monkeypatch, copies_tiles, upsample):
    backend, op = open_card(), conv(40, 72, (2, 64), (2 << upsample, 64 << upsample), upsample=upsample)
    monkeypatch.setattr(type(backend.card), "copies_tiles", copies_tiles and backend.card.copies_tiles)
    assert error_with(backend, monkeypatch, op, TritonTiling(tiles.SMALL_UNET)) < OP_LIMITS["f16"]


@pytest.mark.parametrize("copies_tiles", [False, True])
def test_a_wide_head_whose_tiles_have_very_different_maxima(open_card, monkeypatch, copies_tiles):
    backend, g = open_card(), Builder()
    monkeypatch.setattr(type(backend.card), "copies_tiles", copies_tiles and backend.card.copies_tiles)
    graph = g.graph(out=g.attention(g.input("q", 1, 40, 384), g.input("k", 1, 260, 384), g.input("v", 1, 260, 384), 1))
    inputs = random_inputs(graph)
    inputs["k"][:, 128:256] *= 64
    inputs = {name: values.astype(np.float16).astype(np.float32) for name, values in inputs.items()}
    assert backend.kernels(graph.ops[0], "f16")[0] == "triton two products"
    got, want = (
        run_graph(each, graph, {}, inputs, kind) for each, kind in ((backend, "f16"), (ReferenceBackend(), "f32"))
    )
    assert not stand_ins(backend)
    assert relative_error(got["out"], want["out"]) < OP_LIMITS["f16"]


@pytest.mark.parametrize("copies_tiles", [False, True])
@pytest.mark.parametrize(
    ("name", "tile"), [("swiglu", tiles.SMALL_UNET), ("rotations", tiles.WIDE), ("tail", tiles.UNET)]
)
def test_a_linear_layer_with_and_without_the_copy_engine(open_card, monkeypatch, tile, copies_tiles, name):
    backend, cases = open_card(), transformer_ops(2, 5, 128, 64)
    monkeypatch.setattr(type(backend.card), "copies_tiles", copies_tiles and backend.card.copies_tiles)
    plain = replace(cases["skip"], skip=0, x=Value("x", (2, 5, 40)), tail=Value("tail", (2, 5, 88)))
    assert error_with(backend, monkeypatch, cases.get(name, plain), TritonTiling(tile)) < OP_LIMITS["f16"]


def test_a_band_of_tiles_that_is_not_whole(open_card, monkeypatch):
    x, weight = Value("x", (1, 2100, 32)), Weight(("w",), (1032, 32))
    op = ops.Linear(out=Value("out", (1, 2100, 1032)), x=x, weight=weight)
    assert error_with(open_card(), monkeypatch, op, TritonTiling(tiles.WIDE)) < OP_LIMITS["f16"]


@pytest.mark.parametrize(("stride", "pad", "out_sides"), [(1, 1, (9, 10)), (1, 0, (7, 8)), (2, 1, (5, 5))])
def test_the_last_convolution_applies_its_norm(open_card, stride, pad, out_sides):
    affine = Value("affine", (2, 2, 72), "f32")
    op, backend = conv(72, 3, (9, 10), out_sides, stride=stride, pad=pad, affine=affine, silu=True), open_card()
    assert backend.accepts(op, "f16")
    assert backend.kernels(op, "f16")[0] == "triton taps"
    assert op_error(backend, op, "triton taps", "f16") < OP_LIMITS["f16"]
    assert not stand_ins(backend)


def test_cublas_leads_a_gated_product_and_a_pass_adds_it(open_card, monkeypatch):
    backend, op = open_card(), transformer_ops(2, 5, 64, 32)["skip"]
    if not backend.card.cublas:  # torch stands in for it

        def product(x, other, out, workspace, *, bias, added, rank):
            assert added is None
            return lambda: out.copy_(x.float() @ other.float() + bias)

        monkeypatch.setattr(cublas, "Matmul", product)
        backend.card = replace(backend.card, cublas=True)
    assert backend.kernels(op, "f16")[0] == "cublas 0"
    assert op_error(backend, op, "cublas 0", "f16") < OP_LIMITS["f16"]
    assert not stand_ins(backend)


def short_chain(images, channels):
    """Each kind of moments is written once and read once, by a convolution's phases too."""
    g = Builder()
    h = g.conv("larger", g.upsample(g.input("x", images, 16, 16, channels), 32, 32), channels)
    t = g.linear("in", g.group_norm("norm1", h, 4, 1e-5), channels)
    h = g.add(h, g.linear("out", g.linear("normed", g.layer_norm("norm2", t), channels), channels))
    return g.graph(out=g.group_norm("norm3", h, 4, 1e-5))


@pytest.mark.parametrize(
    "graph",
    [short_chain(1, 40), pytest.param(short_chain(2, 160), marks=pytest.mark.full)],
)
def test_norms_take_the_moments_that_products_leave(open_card, graph):
    backend = open_card()
    assert_norms_take_moments(backend, graph)


def test_an_odd_count_of_channels_leaves_no_moments():
    g, card = Builder(), imaginary_card((8, 6))
    x = g.input("x", 1, 32, 32, 8)
    graph = g.graph(out=g.group_norm("norm", g.concat(g.conv("first", x, 7), g.conv("second", x, 9)), 2, 1e-5))
    assert {op.out.moments for op in optimise(graph, lambda op: dispatch.accepts(op, "f16", card)).ops} == {None}


def test_float32_keeps_exact_statistics():
    card = imaginary_card((8, 6))
    fused = optimise(short_chain(1, 40), lambda op: dispatch.accepts(op, "f32", card))
    assert {op.out.moments for op in fused.ops} == {None}


@pytest.mark.parametrize("name", ["sd15", pytest.param("sdxl", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("capability", "processors"), [((12, 0), 84), pytest.param((8, 6), 28, marks=pytest.mark.full)]
)
def test_a_new_size_compiles_no_product_and_no_statistics(name, capability, processors):
    """It may call for the norm of a small picture, the attention of few keys, or an upsampler with odd sides."""
    card, model = imaginary_card(capability, cublas=True, cudnn=True, processors=processors), ARCHITECTURES[name]

    def compiled(images, height, width):
        graphs = unet(model.unet, images, height, width, 77, paired=True), vae_decoder(model.vae, 1, height, width)
        keys = {key for graph in graphs for key in compiled_for(graph, card, "f16")}
        return {key for key in keys if key[0].__name__ not in ("_whole", "_attention", "_pointwise")}

    first, *others = (compiled(*size) for size in [(1, 64, 64), (1, 57, 43), (4, 128, 128)])
    assert len(first) > 20
    assert [key for other in others for key in other - first] == []


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_every_tile_is_pipelined_and_its_blocks_fit_a_processor(capability):
    card = imaginary_card(capability)
    usual = tiles.usual_tiles(Product(4096, 2560, 320, 0, 1, 1, 4096, 1, 4096, gated=True), card, in_float32=False)
    for tile in (*usual, tiles.NARROW, tiles.SMALL, tiles.SHORT, tiles.TALL, tiles.SQUARE, tiles.WIDE, tiles.UNET):
        depth, stages = tile.pipeline(card, 2)
        buffers = stages - (capability != (9, 0))
        assert buffers >= 3
        assert tile.blocks_at_once * buffers * 2 * depth * (tile.rows + tile.columns) <= card.shared_bytes


@pytest.mark.parametrize(
    ("capability", "release", "described"),
    [((8, 9), "3.9.0", False), ((9, 0), "3.6.0", True), ((12, 0), "3.6.0", False), ((12, 0), "3.7.1", True)],
)
def test_which_cards_fetch_tiles_through_the_copy_engine(monkeypatch, capability, release, described):
    """On an RTX 50 card, Triton 3.6's form of the copy makes the driver keep gigabytes."""
    monkeypatch.setattr("triton.__version__", release)
    card, op = imaginary_card(capability), conv(128, 128, (64, 128), (64, 128))
    (launch,) = matmul.kernel(TritonTiling(tiles.SQUARE), op, "f16").launches(empty_site(op, "f16", card, 0))
    assert bool(launch.constants["DESCRIBED"]) == described


def test_the_names_that_engines_store_are_still_offered():
    card = imaginary_card((8, 9), cublas=True, cudnn=True)
    names = {kernel.name for kernel in dispatch.candidates(conv(320, 320, (64, 64), (64, 64)), "f16", card)}
    assert names >= {"cudnn 0", "cudnn 2", "triton 128x128", "triton 64x64", "triton 128x64", "triton 128x256"}
    assert "triton 128x16" in [kernel.name for kernel in dispatch.candidates(conv(320, 4, (8, 8), (8, 8)), "f16", card)]
