"""Quantised weights stay in their blocks. The gguf package says which numbers those hold."""

from typing import get_args

import gguf
import ml_dtypes
import numpy as np
import pytest
from support.internals import packed_places
from support.running import in_formats, random_inputs, run_graph

from impasto.backends.cpu.backend import CpuBackend
from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.graph.weight import BlockType, Weight
from impasto.tensors.files.gguf import GgufFile
from impasto.tensors.patches import Patch, PatchedTensor
from impasto.tensors.quantised import QuantisedTensor, quantised
from impasto.tensors.stored import ArrayTensor, assumed_tensors

TYPES = get_args(BlockType)


def kind(block_type):
    return gguf.GGMLQuantizationType[block_type.upper()]


def round_trip(rows, block_type):
    blocks = gguf.quantize(np.ascontiguousarray(rows, np.float32), kind(block_type))
    return gguf.dequantize(blocks, kind(block_type))


def in_file(folder, arrays, types):
    writer = gguf.GGUFWriter(folder / "weights.gguf", "sd")
    for (name, array), block_type in zip(arrays.items(), types, strict=True):
        writer.add_tensor(name, gguf.quantize(array, kind(block_type)), raw_dtype=kind(block_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GgufFile(folder / "weights.gguf").tensors


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def linear(outputs, inputs, names=("w",)):
    x, out = Value("x", (inputs, inputs)), Value("out", (inputs, outputs))
    return ops.Linear(out=out, x=x, weight=Weight(names, (outputs, inputs)))


def run(op, tensors, kernel="native", inputs=None):
    graph = Graph((op,), {"out": op.out})
    given = inputs or random_inputs(graph)
    return run_graph(CpuBackend(2), graph, tensors, given, "f32", passes=False, kernel=lambda _: kernel)["out"]


def as_multiplied(op, tensors):
    return run(op, tensors, inputs={"x": np.eye(op.x.channels)}).T


def as_kept(op, tensors):
    return in_formats(CpuBackend(1), Graph((op,), {}), tensors).ops


def packed(op, tensors):
    weights = CpuBackend(2).load(tensors, "f32")
    weights.pack(as_kept(op, tensors))
    return weights


def bits(weights):
    return [memory.tobytes() for _, memory in packed_places(weights)]


@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("block_type", TYPES)
def test_quantising_on_load_equals_the_gguf_package(isa, block_type, stored):
    array = normal(1003, 96) * np.geomspace(1e-7, 100, 1003, dtype=np.float32)[:, None]
    array[:200] = np.round(normal(200, 96) * 40).clip(-127, 127) / 2  # ties, in rounding and for the extreme
    array[:100, ::32] = 127
    array[200], array[201], array[202, :2] = 0, 3, (-9, 9)
    array = array.astype(stored)
    tensors = quantised({"w": ArrayTensor(array)}, block_type)
    want = round_trip(array, block_type)
    np.testing.assert_array_equal(as_multiplied(linear(1003, 96), tensors), want)
    np.testing.assert_array_equal(tensors["w"].read(), want.astype(np.float16))


@pytest.mark.parametrize("block_type", TYPES)
def test_a_stack_from_a_file_keeps_its_blocks(isa, block_type, tmp_path):
    array = normal(3 * 32, 64)
    first, second, third = in_file(tmp_path, {"w": array}, [block_type])["w"].split(3)
    tensors = {"a": first, "b": second, "c": QuantisedTensor(ArrayTensor(array[64:]), block_type)}
    op = linear(96, 64, ("a", "b", "c"))
    np.testing.assert_array_equal(as_multiplied(op, tensors), round_trip(array, block_type))
    assert packed(op, tensors).nbytes == array.size // 32 * gguf.GGML_QUANT_SIZES[kind(block_type)][1]
    assert (third.block_type, third.transposed().block_type) == (block_type, None)


def test_mixed_types_keep_their_values_and_a_file_can_be_quantised_again(tmp_path):
    arrays = {"a": normal(32, 64), "b": normal(32, 64, seed=1)}
    tensors, op = in_file(tmp_path, arrays, ["q8_0", "q4_0"]), linear(64, 64, ("a", "b"))
    a, b = round_trip(arrays["a"], "q8_0"), round_trip(arrays["b"], "q4_0")
    np.testing.assert_array_equal(np.vstack([as_multiplied(linear(32, 64, (n,)), tensors) for n in "ab"]), [*a, *b])
    for block_type, want in ("q4_0", b), ("q5_1", round_trip(np.float16(b), "q5_1")):
        got = as_multiplied(op, quantised(tensors, block_type))
        np.testing.assert_array_equal(got, np.vstack([round_trip(np.float16(a), block_type), want]))


@pytest.mark.parametrize("block_type", TYPES)
def test_every_convolution_gives_the_bits_of_the_widened_filters(isa, block_type):
    filters, bias = normal(19, 352, 3, 3), ArrayTensor(normal(19))
    weights = {"weight": Weight(("w",), filters.shape), "bias": Weight(("bias",), (19,))}
    op = ops.Conv(out=Value("out", (1, 5, 7, 19)), x=Value("x", (1, 5, 7, 352)), **weights)
    tensors = quantised({"w": ArrayTensor(filters), "bias": bias}, block_type)
    widened = round_trip(filters.transpose(0, 2, 3, 1), block_type).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(tensors["w"].read(), widened.astype(np.float16))
    for kernel in ("direct", "im2col", "winograd2", "winograd4", "winograd6"):
        want = run(op, {"w": ArrayTensor(widened), "bias": bias}, kernel)
        np.testing.assert_array_equal(run(op, tensors, kernel), want)


@pytest.mark.parametrize("block_type", TYPES)
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_weight_reaches_the_result(isa, block_type, broken):
    array = normal(16, 32)
    array[3, 5] = broken
    assert not np.isfinite(run(linear(16, 32), quantised({"w": ArrayTensor(array)}, block_type))[:, 3]).any()


def test_what_is_left_unquantised():
    shapes = {"bias": (64,), "first": (64, 4, 3, 3), "last": (4, 64, 3, 3), "token_embedding.weight": (64, 64)}
    tensors = {name: ArrayTensor(np.zeros(shape)) for name, shape in shapes.items()}
    assert quantised(tensors, "q8_0") == tensors


def test_memory_is_predicted_without_a_file():
    op = linear(128, 64, ("a", "b"))
    real = quantised({name: ArrayTensor(normal(64, 64)) for name in "ab"}, "q8_0")
    assumed = quantised(assumed_tensors([op.weight]), "q8_0")
    assert CpuBackend(1).weights_bytes(as_kept(op, assumed), "f32", assumed) == packed(op, real).nbytes == 128 * 2 * 34


class Shift(Patch):
    def __init__(self):
        self.factors = {}

    def apply(self, weight, factors):
        return weight + 0.01


class Counted(ArrayTensor):
    reads = 0

    def read_into(self, out):
        self.reads += 1
        super().read_into(out)


def test_a_patch_repacks_only_its_weight_and_its_removal_restores_the_bits():
    base = {"w": Counted(normal(32, 64)), "other": Counted(normal(32, 64))}
    weights = packed(linear(32, 64), quantised(base, "q4_0"))
    weights.pack(as_kept(linear(32, 64, ("other",)), weights.tensors))
    before, patched = bits(weights), quantised(base | {"w": PatchedTensor(base["w"], (Shift(),))}, "q4_0")
    assert weights.replace(patched)
    assert before[0] != bits(weights)[0] == bits(packed(linear(32, 64), patched))[0]
    assert weights.replace(quantised(base, "q4_0"))
    assert (bits(weights), base["other"].reads) == (before, 1)
    assert not weights.replace(quantised(base, "q8_0"))


def test_a_patch_on_a_quantised_file_is_not_rounded_away(tmp_path):
    [base] = in_file(tmp_path, {"w": normal(32, 64)}, ["q4_0"]).values()
    tensors = quantised({"w": PatchedTensor(base, (Shift(),))}, "q4_0")
    np.testing.assert_allclose(as_multiplied(linear(32, 64), tensors) - base.read(), 0.01, atol=2e-3)
