"""One call of each small transformer against diffusers'."""

from functools import cache

import numpy as np
import pytest
from support.running import LIMITS, relative_error
from support.transformers import FAMILIES, TransformerCall, small_file, small_pipeline

from impasto.checkpoints.loading import open_checkpoint
from impasto.models import flux, z_image
from impasto.models.transformer import Rotary, grid_positions, only
from impasto.pipeline.devices import open_backend


@cache
def case(name):
    checkpoint = open_checkpoint(small_file(name))
    call = TransformerCall(name, checkpoint.architecture, 10, 14, 21)
    return call, checkpoint.tensors["unet"], call.by_diffusers(small_pipeline(name).transformer)


def error(name, device="cpu", precision="f32"):
    call, tensors, want = case(name)
    return relative_error(call.by_impasto(open_backend(device), tensors, precision), want)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_agrees_with_diffusers(name, device, precision):
    assert error(name, device, precision) < LIMITS[precision]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_comparison_notices_a_miswired_block(name, monkeypatch):
    def unrotated_keys(g, q, k, v, table, asking=None):
        return g.attention(only(g, g.rope(q, table), asking), k, v, q.channels // table.channels)

    monkeypatch.setattr(z_image if name == "z-image" else flux, "rotary_attention", unrotated_keys)
    assert error(name) > LIMITS["bf16"]


def test_rotations_depend_only_on_the_distance():
    table = Rotary((4, 6), 100).table(grid_positions(range(5), range(7))).view(np.complex64).reshape(5, 7, -1)
    np.testing.assert_allclose(table[4, 6] / table[1, 2], table[3, 4], atol=1e-6)
