"""One call of the whole FLUX.2 klein 4B on the CPU kernels. Run with -s to see the error."""

import pytest
import torch
from support.checkpoints import read_layout
from support.layouts import seeded_layout
from support.running import LIMITS, relative_error
from support.transformers import TransformerCall, klein_from_file

from impasto.checkpoints.loading import open_checkpoint
from impasto.pipeline.devices import open_backend


def widening_layer_by_layer(module):
    """The module in float32 arithmetic. All its matrices at once would take 15 GiB."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight
            del layer.weight
            layer.forward = lambda x, weight=weight: torch.nn.functional.linear(x, weight.float())
    return module.float()


@pytest.mark.full
def test_agrees_with_diffusers_in_float32(tmp_path, request):
    path = seeded_layout(tmp_path / "flux-2-klein-4b.safetensors", read_layout("flux2-klein-4b"))
    request.addfinalizer(path.unlink)  # gigabytes, which pytest would keep
    checkpoint = open_checkpoint(path, need_vae=False, need_text=False)
    assert checkpoint.architecture.key == "flux2-klein-4b"
    call = TransformerCall("flux2", checkpoint.architecture, 20, 22, 24)  # enough tokens for Strassen's kernel
    want = call.by_diffusers(widening_layer_by_layer(klein_from_file(path)))

    backend = open_backend("cpu")
    request.addfinalizer(backend.close)
    error = relative_error(call.by_impasto(backend, checkpoint.tensors["unet"], "f32"), want)
    print(f"klein 4B on the CPU in f32: {error:.2e} (limit {LIMITS['f32']:.0e})")
    assert error < LIMITS["f32"]
