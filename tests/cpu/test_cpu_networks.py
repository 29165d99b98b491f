"""Whole graphs, fused and planned, against the reference back end running them as written."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.reference.backend import ReferenceBackend
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.models.clip import clip
from impasto.models.config import ClipConfig, Level, UNetConfig, VaeConfig
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder

UNET = UNetConfig((Level(40, 1, (1,), (1, 1)), Level(72, 2, (0,), (2, 0))), (1, 0), 24, 48, groups=8)
VAE = VaeConfig((16, 24, 40), blocks=1, groups=8)
GRAPHS = {
    "unet": lambda: unet(UNET, 1, 13, 10, 77, paired=True),
    "unet with added conditions": lambda: unet(replace(UNET, added_width=20), 2, 8, 12, 154),
    "decoder": lambda: vae_decoder(VAE, 2, 7, 9),
    "encoder": lambda: vae_encoder(VAE, 1, 36, 52),
    "clip": lambda: clip(ClipConfig(48, 3, 100, 2, "quick_gelu", 0, projection_width=20), 2, 1, normed=True),
    "sd15 unet": lambda: unet(ARCHITECTURES["sd15"].unet, 1, 24, 24, 77, paired=True),
    "sd15 decoder": lambda: vae_decoder(ARCHITECTURES["sd15"].vae, 1, 24, 24),
}
NAMES = [pytest.param(name, marks=[pytest.mark.full] * name.startswith("sd15")) for name in GRAPHS]


@cache
def case(name):
    graph = GRAPHS[name]()
    given = graph, random_tensors(graph, dtype=np.float16), random_inputs(graph)
    return given, run_graph(ReferenceBackend(), *given, passes=False)


def assert_agrees(backend, name, precision="f32", **options):
    given, want = case(name)
    for output, got in run_graph(backend, *given, precision, **options).items():
        assert relative_error(got, want[output]) < LIMITS[precision]


@pytest.mark.parametrize("conv", ["auto", "winograd", "direct", "im2col"])
@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_the_reference(isa, name, conv):
    assert_agrees(CpuBackend(2, conv), name)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_agrees_in_16_bits(isa, name, precision):
    assert_agrees(CpuBackend(2), name, precision)


@pytest.mark.parametrize("name", NAMES)
def test_agrees_without_fusion(name):
    assert_agrees(CpuBackend(2), name, passes=False)


@pytest.mark.parametrize(
    ("conv", "precision"), [("winograd", "f32"), ("direct", "f32"), ("im2col", "f32"), ("auto", "bf16")]
)
@pytest.mark.parametrize("name", ["unet", "decoder", "clip"])
def test_bits_do_not_depend_on_the_thread_count(isa, name, conv, precision):
    given, _ = case(name)
    alone = run_graph(CpuBackend(1, conv), *given, precision)
    for threads in (2, 3, 16):
        for output, got in run_graph(CpuBackend(threads, conv), *given, precision).items():
            np.testing.assert_array_equal(got, alone[output])
