"""Single ops against the reference back end, on every kernel, stored type and instruction set within reach."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special
from support.op_cases import KINDS, OP_LIMITS, op_error, random_op
from support.running import random_inputs, random_tensors, run_graph

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.program import dtype_of
from impasto.errors import ModelError
from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.tensors.stored import ArrayTensor

STORED = (np.float16, np.float32, ml_dtypes.bfloat16)
LIMIT = OP_LIMITS["f32"]


def every_kernel(op):
    if isinstance(op, ops.Linear):
        return ["native", "strassen"]
    modes = ("winograd", "direct", "im2col")
    return sorted({kernel for mode in modes for kernel in CpuBackend(conv=mode).kernels(op, "f32")})


def run_op(op, inputs, tensors=None, kernel=None, *, precision="f32", threads=2):
    choose = (lambda _: kernel) if kernel else None
    graph = Graph((op,), {"out": op.out})
    return run_graph(CpuBackend(threads), graph, tensors or {}, inputs, precision, passes=False, kernel=choose)["out"]


@pytest.mark.parametrize("kind", KINDS)
def test_op_suite(isa, kind):
    backend = CpuBackend(2)
    assert isa in backend.description
    for seed in range(60):
        op = random_op(kind, seed, backend)
        for kernel in every_kernel(op):
            assert op_error(backend, op, kernel, "f32", stored=STORED[seed % 3]) < LIMIT, (seed, kernel)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_op_suite_in_16_bits(isa, kind, precision):
    backend = CpuBackend(2)
    for seed in range(24):
        op = random_op(kind, seed, backend, precision)
        for kernel in every_kernel(op):
            assert op_error(backend, op, kernel, precision, stored=STORED[seed % 3]) < OP_LIMITS[precision], (
                seed,
                kernel,
            )


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_16_bit_results_are_rounded_as_numpy_rounds(isa, precision):
    """Every number of the type, plus a half, a quarter and three quarters of a step: ties, subnormals and overflow."""
    dtype, shape = dtype_of(precision), (3, 1 << 16)
    with np.errstate(all="ignore"):
        x, following = ((np.arange(1 << 16) + n).astype(np.uint16).view(dtype).astype(np.float32) for n in (0, 1))
        step = np.where(np.isinf(following), x - np.roll(x, 1), following - x)
        y = (step * np.float32([[0.25], [0.5], [0.75]])).astype(dtype).astype(np.float32)
        want = (x + y).astype(dtype).astype(np.float32)
        op = ops.Pointwise(out=Value("out", shape), x=Value("x", shape), y=Value("y", shape))
        np.testing.assert_array_equal(run_op(op, {"x": x, "y": y}, precision=precision), want)


@pytest.mark.parametrize("activation", [None, "geglu"])
def test_strassen_takes_a_large_layer_and_its_bits_ignore_the_thread_count(isa, activation):
    x, tail, out = Value("x", (2, 150, 400)), Value("tail", (2, 150, 272)), Value("out", (2, 150, 640))
    outputs = 1280 if activation else 640
    weights = {"weight": Weight(("w",), (outputs, 672)), "bias": Weight(("bias",), (outputs,))}
    op = ops.Linear(out=out, x=x, tail=tail, activation=activation, **weights)
    assert CpuBackend(2).kernels(op, "f32") == ["strassen", "native"]
    assert op_error(CpuBackend(2), op, "strassen", "f32") < LIMIT

    graph = Graph((op,), {"out": out})
    given = op, random_inputs(graph), random_tensors(graph)
    alone = run_op(*given, "strassen", threads=1)
    np.testing.assert_array_equal(run_op(*given, "strassen", threads=7), alone)
    assert not np.array_equal(run_op(*given, "native"), alone)


@pytest.mark.parametrize("kind", ["group_norm", "norm"])
def test_norms_survive_a_large_mean(isa, kind):
    """At a mean of 1000 deviations, a float32 sum of squares is off by some percent. Rounding alone gives 6e-5."""
    backend = CpuBackend(2)
    for seed in range(0, 40, 2):
        assert op_error(backend, random_op(kind, seed, backend), "native", "f32", offset=1000.0) < 3e-4, seed


def test_sharp_softmax(isa):
    """Scores of several hundred, whose exponentials overflow float32."""
    backend = CpuBackend(2)
    for seed in range(20):
        assert op_error(backend, random_op("attention", seed, backend), "native", "f32", scale=12.0) < 1e-4


@pytest.mark.parametrize(
    ("activation", "gate"),
    [
        ("silu", special.expit),
        ("quick_gelu", lambda x: special.expit(1.702 * x)),
        ("gelu", special.ndtr),
        ("gelu_tanh", lambda x: special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ],
)
def test_activations_over_the_whole_range(isa, activation, gate):
    sizes = np.concatenate([np.linspace(0, 20, 4001), np.geomspace(1e-20, 1e20, 400)])
    x = np.stack([sizes, -sizes]).astype(np.float32)
    got = run_op(ops.Pointwise(out=Value("out", x.shape), x=Value("x", x.shape), activation=activation), {"x": x})
    assert (np.abs(got - x * gate(x.astype(np.float64))) <= 5e-7 * np.abs(x)).all()


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_weight_is_widened_exactly(isa, stored):
    weights = np.arange(1 << 16, dtype=np.uint16).view(stored).reshape(-1, 1)
    op = ops.Linear(out=Value("out", (1, 1 << 16)), x=Value("x", (1, 1)), weight=Weight(("w",), weights.shape))
    got = run_op(op, {"x": np.ones((1, 1))}, {"w": ArrayTensor(weights)})
    np.testing.assert_array_equal(got, weights.T.astype(np.float32))


@pytest.mark.parametrize("kind", KINDS)
def test_nan_reaches_the_result(isa, kind):
    """A kernel that swallowed NaN would turn a broken checkpoint into a wrong picture, not an error."""
    for seed in range(12):
        op = random_op(kind, seed, CpuBackend(1))
        if getattr(op, "first", 0):  # the first token is then not read
            continue
        graph = Graph((op,), {"out": op.out})
        for field in {"x", "q", "k", "v"} & op.operands.keys():
            inputs, value = random_inputs(graph), op.operands[field]
            inputs[value.name].flat[value.start] = np.nan
            for kernel in every_kernel(op):
                got = run_op(op, inputs, random_tensors(graph), kernel, precision=("f32", "f16", "bf16")[seed % 3])
                assert np.isnan(got).any(), (seed, field, kernel)


def test_a_head_too_wide_for_the_scratch_is_refused():
    q = Value("q", (1, 2, 4096))
    with pytest.raises(ModelError, match="4,096 channels per head"):
        run_op(ops.Attention(out=Value("out", q.shape), q=q, k=q, v=q, heads=1), {"q": np.zeros(q.shape)})
