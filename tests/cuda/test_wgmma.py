"""Every tiling of the Hopper kernels against the reference."""

import math

import numpy as np
import pytest
from support.graphs import normed_chain, small_transformers, transformer_block
from support.op_cases import OP_LIMITS, op_error, random_op, transformer_ops
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.cuda.hopper.product import supports
from impasto.backends.cuda.hopper.tiling import TILES, Tiling
from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.passes import optimise
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.pipeline.devices import open_backend

pytestmark = pytest.mark.gpu

TILINGS = [Tiling(tile, paired) for tile in TILES for paired in (False, True)]
TILINGS += [
    Tiling(tile, splits=n) for tile in TILES if tile.slabs == 1 and not (tile.alternate or tile.halo) for n in (2, 3, 8)
]


@pytest.fixture
def backend(monkeypatch):
    backend = open_backend("cuda")
    if backend.card.capability != (9, 0):
        pytest.xfail("needs a Hopper card")
    monkeypatch.setattr("impasto.backends.cuda.hopper.product.CANDIDATES", 1000)
    yield backend
    assert not backend.take_notes()


def check(backend, op, precision="f16", **options):
    names = [name for name in backend.kernels(op, precision) if name.startswith("wgmma")]
    assert names
    errors = {name: op_error(backend, op, name, precision, **options) for name in names}
    assert not {name: error for name, error in errors.items() if not error < OP_LIMITS[precision]}, op


@pytest.mark.parametrize("seed", range(0, 32, 2))
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_products(backend, kind, seed):
    while not supports(op := random_op(kind, seed, backend, "f16"), "f16"):
        seed += 32
    check(backend, op)


@pytest.mark.parametrize(("outputs", "normed", "precision"), [(3, True, "f16"), (4, False, "f16"), (136, True, "bf16")])
def test_halo_convolution(backend, outputs, normed, precision):
    x, tail = Value("x", (2, 48, 24, 72)), Value("tail", (2, 48, 24, 16))
    fused = {"affine": Value("affine", (2, 2, 88), "f32"), "silu": True} if normed else {}
    weight, bias = Weight(("w",), (outputs, 88, 3, 3)), Weight(("bias",), (outputs,))
    op = ops.Conv(out=Value("out", (2, 48, 24, outputs)), x=x, tail=tail, weight=weight, bias=bias, **fused)
    assert any("halo" in name for name in backend.kernels(op, precision))
    check(backend, op, precision)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("gated", [False, True], ids=["tanh gelu", "gate"])
def test_the_transformers_epilogues(backend, gated, precision):
    """Tiles straddle the images, and the depth allows a split."""
    x, out, gate = Value("x", (3, 201, 1032)), Value("out", (3, 201, 328)), Value("gates", (3, 1000)).view(336, 328)
    fused = {"gate": gate, "residual": Value("residual", out.shape)} if gated else {"activation": "gelu_tanh"}
    op = ops.Linear(out=out, x=x, weight=Weight(("w",), (328, 1032)), bias=Weight(("bias",), (328,)), **fused)
    assert backend.accepts(op, precision)
    check(backend, op, precision)


@pytest.mark.parametrize(
    "name", ["swiglu", "gated tanh gelu", "rotations", "fewer keys", "gelu", "lead", "skip", "sum"]
)
@pytest.mark.parametrize(("tokens", "precision"), [(37, "f16"), (1200, "bf16")])
def test_wide_products(backend, name, tokens, precision):
    """Few tokens allow a split. Many give each block several tiles, in two bands with an odd count of rows."""
    check(backend, transformer_ops(2, tokens, 2304, 128)[name], precision)


@pytest.mark.parametrize("name", ["flux1", "flux2", "z-image"])
def test_transformers_with_heads_of_128(backend, name):
    graph = small_transformers(images=2, size=128, tokens=300, text=77)[name]
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    inputs = {name: np.sin(array) if "rotations" in name else array for name, array in inputs.items()}
    got, want = run_graph(backend, graph, tensors, inputs, "f16"), run_graph(ReferenceBackend(), graph, tensors, inputs)
    assert relative_error(got["prediction"], want["prediction"]) < LIMITS["f16"]


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_transformer_block(backend, precision):
    graph = transformer_block(2, 77, 1100, 4, 128)
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    got, want = (
        run_graph(backend, graph, tensors, inputs, precision),
        run_graph(ReferenceBackend(), graph, tensors, inputs),
    )
    assert max(relative_error(got[name], want[name]) for name in want) < LIMITS[precision]


@pytest.mark.parametrize("size", [40, 64, 80, 128, 160, 512])
@pytest.mark.parametrize(
    ("queries", "keys", "cross"),
    [
        (1, 1, False),
        (64, 64, False),
        (1030, 1030, False),
        (200, 77, True),
        (130, 385, True),
        (130, 385, False),
        (700, 9, False),
    ],
)
def test_attention(backend, size, queries, keys, cross):
    q, both = Value("q", (2, queries, 3 * size)), Value("both", (2, keys, 6 * size + 8))
    k, v = both.view(8, 3 * size), both.view(8 + 3 * size, 3 * size)
    check(
        backend,
        ops.Attention(
            out=Value("out", q.shape), q=q, k=k, v=v, heads=3, cross=cross, scale=0.1 if size == 128 else None
        ),
        scale=2.0,
    )


@pytest.mark.parametrize(("images", "queries", "keys"), [(2, 300, 333), (1, 1900, 1153)])
def test_heads_that_share_keys(backend, images, queries, keys):
    """The second has an odd count of tiles, which are shared out by keys."""
    q, (k, v) = Value("q", (images, queries, 9 * 128)), (Value(name, (images, keys, 3 * 128)) for name in "kv")
    op = ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=9, key_heads=3)
    assert bool(backend.scratch_bytes(op, backend.kernels(op, "bf16")[0], "bf16")) == (images == 1)
    check(backend, op, "bf16")


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(("size", "heads"), [(40, 2), (64, 33), (128, 33), (160, 2)])
def test_attention_whose_late_scores_dwarf_the_first(backend, size, heads, precision):
    """Exponentials then overflow unless the maximum is raised. 33 heads are several rounds of blocks."""
    q, k, v = (Value(name, (1, 1090, heads * size)) for name in "qkv")
    check(backend, ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=heads), precision, scale=3.5)


@pytest.mark.parametrize("level", [-16, 16])
@pytest.mark.parametrize("spread", [1, 4])
def test_narrow_heads_whose_scores_lie_far_from_zero(backend, level, spread):
    """They are about 600 from it, and the late ones are highest. This scale does not round the queries again."""
    q, k, v = (Value(name, (1, 1090, 80)) for name in "qkv")
    op = ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=2, scale=math.log(2) / 4)
    inputs = random_inputs(graph := Graph((op,), {"out": op.out}))
    inputs["q"] += 4
    inputs["k"] = spread * inputs["k"] + level + np.linspace(0, 2, 1090)[:, None]
    inputs = {name: values.astype(np.float16).astype(np.float32) for name, values in inputs.items()}
    got = run_graph(backend, graph, {}, inputs, "f16", kernel=lambda op: "wgmma 256x128")["out"]
    assert relative_error(got, run_graph(ReferenceBackend(), graph, {}, inputs)["out"]) < OP_LIMITS["f16"]


@pytest.mark.parametrize("shape", [(3, 96, 64, 168, 12), (2, 32, 32, 200, 10), (3, 9, 7, 520, 4)], ids=str)
def test_chains_with_fused_norms(backend, shape):
    """The first shape gives each block several tiles, the second allows a split, and the third has ragged rows."""
    graph = normed_chain(*shape)
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    want = run_graph(ReferenceBackend(), graph, tensors, inputs)["out"]
    errors = {}
    for tiling in TILINGS:

        def kernel(op, name=tiling.name):
            offered = backend.kernels(op, "f16")
            return name if name in offered else offered[0]

        first, again = (run_graph(backend, graph, tensors, inputs, "f16", kernel=kernel)["out"] for _ in range(2))
        errors[tiling.name] = relative_error(first, want) if np.array_equal(first, again) else "does not repeat"
    assert not {name: error for name, error in errors.items() if isinstance(error, str) or error > LIMITS["f16"]}


def test_a_layer_norm_with_more_moments_than_a_thread_holds(backend):
    g = Builder()
    graph = g.graph(out=g.linear("after", g.layer_norm("norm", g.linear("before", g.input("x", 2, 90, 64), 1544)), 72))
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    assert optimise(graph, lambda op: backend.accepts(op, "f16")).ops[-1].norm_gain
    got, want = run_graph(backend, graph, tensors, inputs, "f16"), run_graph(ReferenceBackend(), graph, tensors, inputs)
    assert relative_error(got["out"], want["out"]) < LIMITS["f16"]
