import os
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from impasto.errors import ModelError
from impasto.tensors.files.batched_read import read_together
from impasto.tensors.files.readers import open_file


@pytest.fixture
def arrays(tmp_path):
    draw = np.random.default_rng(0)
    kinds, sides = (np.float16, np.float32, np.float64), (0, 1, 3, 40)
    arrays = {f"t{n}": draw.standard_normal(draw.choice(sides, 2)).astype(kinds[n % 3]) for n in range(1500)}
    save_file(arrays, tmp_path / "many.safetensors")
    return arrays


@pytest.mark.parametrize("reads", ["whole", "short", "absent"])
@pytest.mark.parametrize("share", [0.1, 0.7, 1.0])
def test_any_selection_reads_as_it_was_saved(tmp_path, monkeypatch, arrays, reads, share):
    if reads == "absent":
        monkeypatch.delattr(os, "preadv", raising=False)
    elif reads == "short" and hasattr(os, "preadv"):
        preadv = os.preadv
        monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, buffers[: len(buffers) // 2], at))
    tensors = open_file(tmp_path / "many.safetensors").tensors
    names = random.Random(1).sample(sorted(arrays), int(share * len(arrays)))
    wanted = [(tensors[name], arrays[name]) for name in names + names[:3]]
    wanted += [(tensor.transposed(), array.T) for tensor, array in wanted[:20]]
    targets = [(tensor, np.full(tensor.size, np.nan, tensor.dtype)) for tensor, _ in wanted]
    read_together(targets)
    for (_, got), (tensor, want) in zip(targets, wanted, strict=True):
        assert np.array_equal(got, want.ravel().astype(tensor.dtype))


def test_a_file_that_shrank_is_reported(tmp_path, arrays):
    path = tmp_path / "many.safetensors"
    tensors = [tensor for tensor in open_file(path).tensors.values() if tensor.stored == "F16"]
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(ModelError, match="has changed"):
        read_together([(tensor, np.empty(tensor.size, tensor.dtype)) for tensor in tensors])
