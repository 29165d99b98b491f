"""The published architectures on a GPU's OpenCL driver, against diffusers in float32. Run with -s to see the errors."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.running import LIMITS

from impasto.families.sd.architecture import ARCHITECTURES
from impasto.tensors.stored import ArrayTensor

pytestmark = pytest.mark.gpu
CELLS = {"sd15": 64, "sdxl": 128}


def comparisons(name, network):
    from support.comparisons import compare_clip, compare_decoder, compare_encoder, compare_unet
    from support.oracles import plain_state, seeded_network

    module, cells = seeded_network(name, network, full=True, device="cuda"), CELLS[name]
    tensors = {key: ArrayTensor(value.half().cpu().numpy()) for key, value in plain_state(module).items()}
    roles = dict.fromkeys(("unet", "vae", "text encoder 1", "text encoder 2"), tensors)
    model = SimpleNamespace(architecture=ARCHITECTURES[name], tensors=roles)
    if network == "unet":
        return {"unet": compare_unet(module, model, cells, cells, paired=True)}
    if network == "vae":
        decoder = compare_decoder(module, model, cells, cells)
        return {"decoder": decoder, "encoder": compare_encoder(module, model, 8 * cells, 8 * cells)}
    options = {"skip": 2, "normed": False} if name == "sdxl" else {}
    return {network: compare_clip(module, model, int(network == "text_encoder_2"), **options)}


@pytest.mark.parametrize(
    ("name", "network"),
    [(name, network) for network in ("unet", "vae", "text_encoder") for name in CELLS] + [("sdxl", "text_encoder_2")],
)
def test_agrees_with_diffusers(backend, name, network):
    for label, case in comparisons(name, network).items():
        for precision in ("f32", "f16") if name == "sd15" else ("f32",):
            error = case.error(backend, precision)
            print(f"{name} {label} in {precision}: {error:.2e} (limit {LIMITS[precision]:.0e})")
            assert error < LIMITS[precision]


def test_sd15_decodes_512_within_a_phones_largest_allocation(device):
    from support.opencl import recorded_allocations

    from impasto.backends.opencl.backend import OpenClBackend

    decoder = comparisons("sd15", "vae")["decoder"]
    for limit in (1024 << 20, 256 << 20):
        backend = OpenClBackend(replace(device, largest_allocation=limit))
        with recorded_allocations() as sizes:
            assert decoder.error(backend) < LIMITS["f32"]
        assert max(sizes) <= limit
        assert backend.take_notes() == []
