"""Predictions, noise seed deltas, latent upscalers and a second pass's own sampler, in whole jobs."""

import shutil
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from support.checkpoints import tiny_file, tiny_pipeline
from support.pipelines import (
    PROMPT,
    QUICK,
    assert_same_picture,
    blots,
    difference,
    draw,
    expected,
    load,
    recast,
    with_scheduler,
)

from impasto import RequestError
from impasto.backends.reference.backend import ReferenceBackend
from impasto.pipeline.images.hires import enlarge_latents
from impasto.pipeline.model import Model
from impasto.pipeline.request import LATENT_UPSCALERS, Request
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.pipeline.settings import settle


@cache
def tiny(prediction=None):
    return load(tiny_file("sd15"), "cpu", prediction=prediction)


def test_a_one_step_x0_model_needs_no_flags(tmp_path):
    path = shutil.copy(tiny_file("sd15"), tmp_path / "sdxl_lightning_1step_x0.safetensors")
    oracle = with_scheduler(tiny_pipeline("sd15"), timestep_spacing="trailing", prediction_type="sample")
    got = draw(load(path, "cpu"), rng="cpu", steps=None, cfg_scale=None)
    assert_same_picture(got, expected(oracle, steps=1, cfg_scale=1))


class FlowScheduler(diffusers.FlowMatchEulerDiscreteScheduler):
    """With the two members that the UNet pipelines expect."""

    init_noise_sigma = 1

    def scale_model_input(self, sample, timestep):
        return sample


@pytest.mark.parametrize("shift", [None, 1.5])
def test_a_flow_unet_equals_diffusers(shift):
    pipeline = tiny_pipeline("sd15")
    oracle = recast(pipeline, type(pipeline), scheduler=FlowScheduler(shift=shift or 3))
    want = expected(oracle, steps=None, sigmas=[1, 2 / 3, 1 / 3])
    assert_same_picture(draw(tiny("flow"), rng="cpu", steps=3, shift=shift), want)


@pytest.mark.parametrize(("steps", "strength", "run"), [(8, 0.75, 6), (4, 0.6, 3), (4, 0.9, 3), (4, 1, 4), (1, 0.5, 1)])
def test_a_flow_model_starts_from_pure_noise_only_at_full_strength(steps, strength, run):
    checkpoint = Model.named(tiny_file("sd15"))
    model = Model(checkpoint.architecture, type(checkpoint.training)("flow"))
    settings = settle(Request(image=blots(64, 64), steps=steps, strength=strength), model)
    assert SamplingPass(model, settings, 0).steps == run


def test_a_flow_models_short_second_pass_keeps_the_first_picture():
    hires = {"hires_scale": 1, "hires_steps": 1, "hires_strength": 0.7}
    assert difference(draw(tiny("flow"), steps=1, **hires), draw(tiny("flow"), steps=3, **hires)) > 0.5


def test_a_noise_seed_delta_reseeds_the_noise_after_the_first():
    first = torch.randn((1, 4, 8, 8), generator=torch.Generator().manual_seed(7))
    oracle = with_scheduler(tiny_pipeline("sd15"), diffusers.EulerAncestralDiscreteScheduler)
    want = expected(oracle, steps=3, seed=7 + 31337, latents=first)
    settings = {"rng": "cpu", "steps": 3, "sampler": "euler_a"}
    assert_same_picture(draw(tiny(), **settings, noise_seed_delta=31337), want)
    assert difference(draw(tiny(), **settings), want) > 1


@pytest.mark.parametrize("upscaler", LATENT_UPSCALERS)
@pytest.mark.parametrize("size", [(7, 10), (14, 20), (10, 15), (23, 31)])
def test_latent_upscalers_equal_torchs(upscaler, size):
    mode = next((mode for mode in ("nearest-exact", "nearest", "bicubic") if mode in upscaler), "bilinear")
    latents = torch.randn((2, 4, 7, 10), generator=torch.Generator().manual_seed(0))
    want = torch.nn.functional.interpolate(latents, size, mode=mode, antialias="antialiased" in upscaler)
    got = enlarge_latents(ReferenceBackend(), latents.permute(0, 2, 3, 1).numpy(), *size, upscaler)
    np.testing.assert_allclose(got, want.permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("upscaler", LATENT_UPSCALERS)
def test_a_seamless_latent_is_enlarged_as_the_middle_of_its_copies(upscaler):
    latents = np.random.default_rng(0).standard_normal((1, 4, 6, 4), np.float32)
    want = enlarge_latents(ReferenceBackend(), np.tile(latents, (1, 3, 3, 1)), 24, 36, upscaler)[:, 8:16, 12:24]
    np.testing.assert_allclose(
        enlarge_latents(ReferenceBackend(), latents, 8, 12, upscaler, wraps=True), want, atol=1e-5
    )


def test_the_second_pass_has_its_own_upscaler_sampler_and_schedule():
    pipeline = tiny_pipeline("sd15")
    larger = torch.nn.functional.interpolate(expected(pipeline, output_type="latent"), (12, 12), mode="bicubic")
    second = with_scheduler(pipeline, diffusers.EulerAncestralDiscreteScheduler, timestep_spacing="trailing")
    want = expected(recast(second, diffusers.StableDiffusionImg2ImgPipeline), image=larger, steps=4, strength=0.5)
    hires = {"hires_upscaler": "Latent (bicubic)", "hires_sampler": "Euler a", "hires_scheduler": "trailing"}
    assert_same_picture(draw(tiny(), rng="cpu", hires_scale=1.5, hires_strength=0.5, **hires), want)


def test_zero_terminal_snr_can_be_asked_for():
    oracle = with_scheduler(tiny_pipeline("sd15"), prediction_type="v_prediction", rescale_betas_zero_snr=True)
    assert difference(draw(tiny("v"), rng="cpu", steps=4, zero_terminal_snr=True), expected(oracle, steps=4)) < 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shift": 3}, "only for flow models"),
        ({"eta": -1}, "eta must be"),
        ({"noise_seed_delta": 0.5}, "noise seed delta must be"),
        ({"hires_sampler": "euler"}, "without a hires scale"),
        ({"zero_terminal_snr": "no"}, "True or False"),
        ({"strict": "no"}, "True or False"),
        ({"keep_images": np.ones(2, bool)}, "keep_images must be True or False"),
        ({"only_masked": np.ones(2, bool)}, "only_masked is an array"),
        ({"hires_steps": np.ones(2, int)}, "hires_steps is an array"),
        ({"freeu_version": 2}, "without FreeU's factors"),
        ({"freeu": "1,1,1,1", "freeu_version": 3}, "from 1 to 2"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(RequestError, match=message):
        tiny().generate(PROMPT, **QUICK | settings)
