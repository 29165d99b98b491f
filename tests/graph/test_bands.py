"""A picture in bands is the picture whole, in less memory."""

import pytest
from support.bands import banded_error, overlaid, spilled
from support.cards import InterpretedBackend, imaginary_card
from support.internals import let_results_overtake_donors
from support.running import LIMITS

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.reference.backend import ReferenceBackend
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.models.config import UpscalerConfig
from impasto.pipeline.stages import AuxNetwork, UpscalerStage, VaeStage
from impasto.runtime.planner import Planner

MIB = 1 << 20
SD15 = ARCHITECTURES["sd15"]
both_ways = pytest.mark.parametrize("cut", [overlaid, spilled])


@both_ways
@pytest.mark.parametrize("conv", ["winograd", "direct"])
def test_bands_give_the_whole_result_on_the_cpu(cut, conv):
    backend = CpuBackend(1, conv)
    for seed in range(16):
        assert banded_error(backend, cut, seed) < 2e-5, seed
    assert banded_error(backend, cut, 0, "f16") < LIMITS["f16"]


@both_ways
def test_bands_give_the_whole_result_with_streamed_weights(cut):
    for seed in range(4):
        assert banded_error(ReferenceBackend(), cut, seed, streamed=lambda op: True) < 2e-5, seed


def test_cudas_bands_give_the_whole_result():
    for seed in range(4):
        assert banded_error(InterpretedBackend(triton=False), spilled, seed) < 2e-5, seed


def test_the_comparison_notices_a_result_that_overtakes_its_donor(monkeypatch):
    let_results_overtake_donors(monkeypatch)
    assert not all(banded_error(CpuBackend(1), overlaid, seed) < 1e-2 for seed in range(4))


@pytest.mark.parametrize(
    ("stage", "mebibytes"),
    [
        (VaeStage(SD15, "f32", 64, 64), 272),
        (VaeStage(SD15, "f16", 64, 64), 140),
        (VaeStage(SD15, "f32", 64, 64, decodes=False), 272),
        (VaeStage(SD15, "f32", 64, 64, spill_above=16 * MIB), 64),
        (VaeStage(SD15, "f32", 64, 64, decodes=False, spill_above=16 * MIB), 64),
        (UpscalerStage("f32", 288, 288, AuxNetwork("upscaler", UpscalerConfig(4, 64, 2, 32))), 360),
        (UpscalerStage("f32", 288, 288, AuxNetwork("upscaler", UpscalerConfig(4, 64, 2, 32)), spill_above=8 * MIB), 64),
    ],
)
def test_real_networks_keep_to_their_buffers(stage, mebibytes):
    backend = CpuBackend(2)
    plan = Planner(backend).plan(stage).plan
    assert plan.arena_bytes + backend.fixed_scratch_bytes <= mebibytes * MIB
    for routine in plan.routines.values():
        assert max(routine.live_bytes()) <= plan.arena_bytes
        assert (routine.spill_bytes > 0) == (stage.spill_above is not None)


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)])
def test_a_card_cuts_bands_only_to_spill(capability):
    planner = Planner(CudaBackend(imaginary_card(capability)))
    whole, small = (planner.plan(VaeStage(SD15, "f16", 64, 64, spill_above=size)) for size in (None, 8 * MIB))
    assert not whole.graphs[whole.main].bands
    assert small.plan.arena_bytes <= 64 * MIB < whole.plan.arena_bytes
