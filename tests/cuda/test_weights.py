"""Getting weights to the card, and changing them there."""

from contextlib import closing

import numpy as np
import pytest
import torch
from support.graphs import normed_chain
from support.internals import set_constants
from support.loras import write_arrays
from support.running import random_tensors

from impasto.backends.cuda.uploading import Uploader
from impasto.graph.passes import optimise
from impasto.tensors.dither import dithered
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.storage_types import bfloat16
from impasto.tensors.patches import Hadamard, LowRank, PatchedTensor
from impasto.tensors.stored import ArrayTensor, ResidentTensor

GRAPH = normed_chain(1, 32, 32, 16, groups=2)


class Counted(ArrayTensor):
    reads = 0

    def read_into(self, out):
        self.reads += 1
        super().read_into(out)


class Resident(ArrayTensor, ResidentTensor):
    def __init__(self, array):
        super().__init__(array)
        self.held = torch.from_numpy(array.copy())

    @property
    def resident(self):
        return self.held

    def read_into(self, out):
        raise AssertionError("it was read through the host")


@pytest.fixture
def backend(open_card, monkeypatch):
    set_constants(monkeypatch, upload_batch_bytes=4096, packing_band=200, merged_band=100)
    backend = open_card(hopper=True)
    with backend.active():
        yield backend


def packed(backend, tensors, weights=None):
    ops = optimise(GRAPH, lambda op: backend.accepts(op, "f16")).ops
    weights = weights or backend.load(tensors, "f16")
    weights.replace(tensors)
    weights.pack(ops)
    return weights, torch.cat([tensor.flatten().float().cpu() for op in ops for tensor in weights[op].values()])


def of_kind(kind, dtype=np.float16):
    return {name: kind(tensor.read()) for name, tensor in random_tensors(GRAPH, dtype=dtype).items()}


def with_patches(tensors, kinds, dtype=np.float16, scale=0.1):
    random = np.random.default_rng(1)

    def patch(kind, tensor):
        up, down = (tensor.shape[0], 2), (2, *tensor.shape[1:])
        shapes = {"up": up, "down": down} if kind is LowRank else {"w1_a": up, "w1_b": down, "w2_a": up, "w2_b": down}
        return kind({n: ArrayTensor(random.standard_normal(s).astype(dtype)) for n, s in shapes.items()}, scale)

    return {
        name: PatchedTensor(tensor, tuple(patch(kind, tensor) for kind in kinds)) if len(tensor.shape) > 1 else tensor
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("kinds", [[LowRank], [Hadamard], [LowRank, LowRank]])
def test_patches_merge_as_on_the_host_and_leave_no_trace(backend, kinds):
    tensors = of_kind(ArrayTensor)
    weights, plain = packed(backend, tensors)
    patched = with_patches(tensors, kinds)
    want = packed(backend, {name: ArrayTensor(tensor.read()) for name, tensor in patched.items()})[1]
    assert (want - plain).norm() > 0.2 * plain.norm()
    for _ in range(2):  # the second time, the bases come from pinned memory
        assert (packed(backend, patched, weights)[1] - want).norm() < 2e-4 * want.norm()
        assert torch.equal(packed(backend, tensors, weights)[1], plain)


def test_a_weak_patch_on_bfloat16_weights_is_kept_in_float16(backend):
    tensors = of_kind(ArrayTensor, bfloat16())
    patched = with_patches(tensors, [LowRank], bfloat16(), 1e-4)
    plain, got = (packed(backend, each)[1] for each in (tensors, patched))
    want = packed(backend, {name: ArrayTensor(tensor.exact().read()) for name, tensor in patched.items()})[1]
    assert (got - want).norm() < 0.5 * (want - plain).norm()


def test_dithering_leaves_bfloat16_values_alone(backend):
    patched = dithered(with_patches(of_kind(ArrayTensor, bfloat16()), [LowRank], bfloat16(), 0))
    want = packed(backend, of_kind(ArrayTensor, bfloat16()))[1]
    assert torch.equal(packed(backend, patched)[1], want)


def test_merging_in_bands_dithers_as_merging_whole_does(backend, monkeypatch):
    plain = of_kind(ArrayTensor, bfloat16())
    patched = dithered(with_patches(plain, [LowRank, Hadamard], bfloat16(), 1e-3))
    got = packed(backend, patched)[1]
    set_constants(monkeypatch, merged_band=1 << 30)
    want = packed(backend, patched)[1]
    assert (got != want).float().mean() < 0.01 < 0.2 < (want != packed(backend, plain)[1]).float().mean()


def test_what_is_read_twice_is_not_read_again(backend):
    tensors = of_kind(Counted)
    results = [packed(backend, tensors)[1] for _ in range(4)]
    assert {tensor.reads for tensor in tensors.values()} == {2}
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_host_without_room_keeps_nothing(backend, monkeypatch):
    monkeypatch.setattr("impasto.backends.cuda.uploading.pinnable_host_bytes", lambda pinned: 0)
    tensors = of_kind(Counted)
    for _ in range(3):
        packed(backend, tensors)
    assert {tensor.reads for tensor in tensors.values()} == {3}


def test_only_what_changed_is_read_again(backend):
    tensors = of_kind(Counted)
    weights, before = packed(backend, tensors)
    after = packed(backend, tensors | {"first.bias": ArrayTensor(np.ones(16, np.float16))}, weights)[1]
    assert int((before != after).sum()) == 16
    assert {name for name, tensor in tensors.items() if tensor.reads > 1} == {"first.weight"}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_resident_tensors_are_neither_read_nor_changed(backend, dtype):
    stored, resident = of_kind(ArrayTensor, dtype), of_kind(Resident, dtype)
    got, want = (packed(backend, with_patches(tensors, [Hadamard]))[1] for tensors in (resident, stored))
    assert torch.equal(got, want)
    assert all(np.array_equal(resident[name].held.numpy(), stored[name].read()) for name in stored)


@pytest.mark.parametrize("ring", [1 << 10, 1 << 14])
def test_tensors_pass_whole_through_a_small_ring_in_pieces(backend, monkeypatch, tmp_path, ring):
    """Some are larger than the ring, and an upload that is broken off leaves parts of it taken."""
    set_constants(monkeypatch, upload_ring_bytes=ring, upload_piece_bytes=300, upload_batch_bytes=700)
    random = np.random.default_rng(ring)
    arrays = {str(n): random.standard_normal(random.integers(1, 40, 1 + n % 3), np.float32) for n in range(60)}
    tensors = open_file(write_arrays(tmp_path / "tensors.safetensors", arrays)).tensors
    groups = [[tensors[str(n)] for n in random.integers(0, 60, random.integers(0, 4))] for _ in range(50)]
    uploader = Uploader(backend.card.device)
    with closing(uploader.upload(groups, keep=False)) as broken_off:
        next(broken_off)
    for _ in range(2):
        for group, got in zip(groups, list(uploader.upload(groups)), strict=True):
            assert all(np.array_equal(own.cpu(), arrays[each.key]) for each, own in zip(group, got, strict=True))
