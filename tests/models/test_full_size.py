"""The published architectures, from single files under the real key names. Run with -s to see the errors.

On a card the pictures have their native size and the oracle runs there in float32. On the CPU they are small.
"""

import gc

import pytest
import torch
from support.checkpoints import seeded_file
from support.comparisons import compare_clip, compare_decoder, compare_encoder, compare_unet
from support.oracles import network_names, seeded_network
from support.running import LIMITS

from impasto.backends.devices import open_backend
from impasto.weights.loading import open_checkpoint


def comparisons(name, network, module, checkpoint, device):
    cells = checkpoint.training.native_size // 8
    height, width = (cells, cells) if device == "cuda" else (16, 13)
    if network == "unet":
        return {"unet": compare_unet(module, checkpoint, height, width, paired=True)}
    if network == "vae":
        decoder = compare_decoder(module, checkpoint, height, width)
        return {"decoder": decoder, "encoder": compare_encoder(module, checkpoint, 8 * height, 8 * width)}
    options = {"skip": 2, "normed": False} if name == "sdxl" else {}
    return {network: compare_clip(module, checkpoint, int(network == "text_encoder_2"), **options)}


@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
)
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
        for case in cases.values():
            assert case.expected
        module.to("meta")  # the oracle and our copy are never in memory together
        gc.collect()
        torch.cuda.empty_cache()
        precisions = (
            backend.precisions if device == "cpu" else ["bf16" if (name, network) == ("sdxl", "vae") else "f16"]
        )
        for label, case in cases.items():
            for precision in precisions:
                error = case.error(backend, precision)
                print(line := f"{name} {label} on {device} in {precision}: {error:.2e} (limit {LIMITS[precision]:.0e})")
                if not error < LIMITS[precision]:
                    failures.append(line)
    assert not failures
