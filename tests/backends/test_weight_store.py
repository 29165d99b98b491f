"""What the store promises on every back end: formats decide the packing, and no tensor is read as what it is not."""

from dataclasses import replace

import numpy as np
import pytest
from support.running import relative_error

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.reference.backend import ReferenceBackend
from impasto.backends.timing import ROUTINE, one_op_plan
from impasto.errors import ModelError
from impasto.graph.ops import Linear
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import ArrayTensor

STACK = Linear(out=Value("out", (64, 64)), x=Value("x", (64, 64)), weight=Weight(("a", "b"), (64, 64)))


def in_format(weight_format):
    return replace(STACK, weight=replace(STACK.weight, format=weight_format))


def tensor(block_type=None, shape=(32, 64), seed=0):
    floats = ArrayTensor(np.random.default_rng(seed).standard_normal(shape).astype(np.float16))
    return QuantisedTensor(floats, block_type) if block_type else floats


def multiplied(backend, op, weights):
    plan = one_op_plan(op, backend.kernels(op, "f32")[0], 0, "f32")
    backend.resize_arena(plan.arena_bytes)
    program = backend.bind(plan, weights)
    program.write(op.x, np.eye(64, dtype=np.float32))
    program.run(ROUTINE)
    return program.read(op.out).T


@pytest.fixture(params=[lambda: CpuBackend(1), ReferenceBackend], ids=["cpu", "reference"])
def backend(request):
    return request.param()


def test_a_float_weight_widens_whatever_is_stored(backend):
    tensors = {"a": tensor("q8_0"), "b": tensor("q4_1", seed=1)}
    weights = backend.load(tensors, "f32")
    want = np.vstack([part.read() for part in tensors.values()])
    assert relative_error(multiplied(backend, STACK, weights), want) == 0
    assert weights.nbytes == backend.weights_bytes([STACK], "f32", tensors) >= 2 * 64 * 64


@pytest.mark.parametrize("other", [tensor(), tensor("q4_0"), tensor("q8_0", (64, 32))])
def test_a_tensor_that_is_not_in_its_weights_format_is_refused(other):
    backend, op, good = CpuBackend(1), in_format("q8_0"), {"a": tensor("q8_0"), "b": tensor("q8_0", seed=1)}
    with pytest.raises(ModelError, match="b is not stored in rows of q8_0"):
        backend.load(good | {"b": other}, "f32").pack([op])

    weights = backend.load(good, "f32")
    before = multiplied(backend, op, weights)
    assert not weights.replace(good | {"b": other})
    np.testing.assert_array_equal(multiplied(backend, op, weights), before)


def test_memory_follows_from_the_format_alone():
    assert CpuBackend(1).weights_bytes([in_format("q4_0")], "f32", None) == 64 * 64 // 32 * 18


def test_a_failed_read_leaves_nothing_half_packed(backend):
    tensors = {"a": tensor(), "b": tensor(seed=1)}
    weights = backend.load(tensors, "f32")
    tensors["b"].read_into = None
    with pytest.raises(TypeError):
        weights.pack([STACK])
    assert weights.nbytes == 0

    del tensors["b"].read_into
    np.testing.assert_array_equal(multiplied(backend, STACK, weights)[32:], tensors["b"].read())
