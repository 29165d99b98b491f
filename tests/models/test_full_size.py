"""The published architectures, from single files under the real key names. Run with -s to see the errors.

On a card the pictures have their native size and the oracle runs there in float32. On the CPU they are small.
"""

import gc

import pytest
import torch
from support.addons import ldm_controlnet, seeded_controlnet, spandrel_module, upscaler_tensors
from support.checkpoints import seeded_file, write_tensors
from support.comparisons import (
    compare_clip,
    compare_controlnet,
    compare_decoder,
    compare_encoder,
    compare_unet,
    compare_upscaler,
    miswired_error,
)
from support.oracles import network_names, seeded_network
from support.running import LIMITS

from impasto.checkpoints.loading import open_checkpoint, open_controlnet, open_upscaler
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.devices import open_backend

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def comparisons(name, network, module, checkpoint, device):
    cells = checkpoint.training.native_size // 8
    height, width = (cells, cells) if device == "cuda" else (16, 13)
    if network == "unet":
        return {"unet": compare_unet(module, checkpoint, height, width, paired=True)}
    if network == "vae":
        decoder = compare_decoder(module, checkpoint, height, width)
        return {"decoder": decoder, "encoder": compare_encoder(module, checkpoint, 8 * height, 8 * width)}
    options = {"skip": 2, "normed": False} if name.startswith("sdxl") else {}
    return {network: compare_clip(module, checkpoint, network_names(name).index(network) - 2, **options)}


@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl", "sdxl-refiner"])
@on_each_device
def test_every_network(device, name, tmp_path, request):
    backend = open_backend(device)
    request.addfinalizer(backend.close)
    path = seeded_file(name, tmp_path, device=device)
    request.addfinalizer(path.unlink)  # gigabytes, which pytest would keep
    checkpoint = open_checkpoint(path)
    assert checkpoint.training.prediction == ("v" if name == "sd21" else "eps")

    failures = []
    for network in network_names(name):
        module = seeded_network(name, network, full=True, device=device)
        cases = comparisons(name, network, module, checkpoint, device)
        on_a_card = "bf16" if name.startswith("sdxl") and network == "vae" else "f16"
        failures += failing(backend, name, module, cases, on_a_card)
    assert not failures


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
@on_each_device
def test_controlnet(device, name, tmp_path, request):
    backend = open_backend(device)
    request.addfinalizer(backend.close)
    module, model = seeded_controlnet(name, full=True, device=device), ARCHITECTURES[name]
    path = write_tensors(tmp_path / "control.safetensors", ldm_controlnet(module))
    request.addfinalizer(path.unlink)
    size = ((64, 64) if name == "sd15" else (128, 128)) if device == "cuda" else (16, 13)
    case = compare_controlnet(module, open_controlnet(path, model), model, *size, paired=True)
    assert not failing(backend, name, module, {"controlnet": case})


@pytest.mark.parametrize(("kind", "blocks"), [("realesrgan", 23), ("compact", 32)])
@on_each_device
def test_upscaler(device, kind, blocks, tmp_path, request):
    backend = open_backend(device)
    request.addfinalizer(backend.close)
    tensors = upscaler_tensors(kind, 4, 64, blocks)
    module, addon = spandrel_module(kind, tensors), open_upscaler(write_tensors(tmp_path / "up.safetensors", tensors))
    case = compare_upscaler(module, addon, 48, 40)
    assert miswired_error(case, module) > LIMITS["bf16"]
    assert not failing(backend, kind, module, {"upscaler": case})


def failing(backend, name, module, cases, on_a_card="f16"):
    """Prints each error, and returns the lines of those that are over their limit."""
    for case in cases.values():
        assert case.expected
    module.to("meta")  # the oracle and our copy are never in memory together
    gc.collect()
    torch.cuda.empty_cache()
    failures = []
    for label, case in cases.items():
        for precision in LIMITS if backend.device == "cpu" else [on_a_card]:
            error, limit = case.error(backend, precision), LIMITS[precision]
            print(line := f"{name} {label} on {backend.device} in {precision}: {error:.2e} (limit {limit:.0e})")
            if not error < limit:
                failures.append(line)
    return failures
