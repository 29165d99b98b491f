"""CFG rescale, CFG++, PAG, FreeU, seamless tiling and the step cache, beside diffusers or the papers' formulas."""

import copy
from collections import Counter
from functools import cache
from itertools import pairwise

import diffusers
import numpy as np
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from support import more_transformers, qwen_families
from support.addons import controlnet_file, tiny_controlnet
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import spoil_arena
from support.pipelines import (
    LIMITS,
    Watch,
    assert_same_picture,
    blots,
    difference,
    draw,
    expected,
    force_savings,
    load,
    on_the_cpu_first,
    recast,
    with_scheduler,
)
from support.transformers import as_pipeline, small_file, small_pipeline

from impasto import Control, RequestError
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.graph.ops import Emphasis
from impasto.models.step_cache import FIRST_CHANGE, LATER_CHANGE, probing, recording
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.sampling.samplers import find_sampler

SIZE = {"width": 104, "height": 72}  # odd at the levels that FreeU filters
THRESHOLD = 0.62  # of the step cache; seeded weights change far more from step to step than trained ones
full = pytest.mark.full


@cache
def tiny(name="sd15", device="cpu"):
    return load(tiny_file(name), device)


def got(name="sd15", device="cpu", **settings):
    return draw(tiny(name, device), rng="cpu", **SIZE | settings)


def own_copy(name):
    return recast(tiny_pipeline(name), type(tiny_pipeline(name)), unet=copy.deepcopy(tiny_pipeline(name).unet))


@on_the_cpu_first
def test_cfg_rescale_scales_each_image_by_itself(device):
    want = [expected(tiny_pipeline("sd21"), cfg_scale=9, guidance_rescale=0.7, seed=seed) for seed in (7, 8)]
    pictures = got("sd21", device, width=64, height=64, cfg_scale=9, cfg_rescale=0.7, batch_size=2)
    assert_same_picture(pictures, np.concatenate(want), tiny("sd21", device).precision)


def cfgpp_by_the_paper(name, guided, negative, x, sigmas, noise):
    """Chung et al. 2024 as ComfyUI has it, in exponential-integrator form."""
    earlier = None
    for sigma, target in pairwise(sigmas[:-1]):
        down = target**2 / sigma if "_a_" in name else target
        own, plain, h = guided(x, sigma), negative(x, sigma), np.log(sigma / down)
        if "2s" in name:
            probe, middle = np.exp(-h / 2) * (x + own - plain) - np.expm1(-h / 2) * own, sigma * np.exp(-h / 2)
            x = np.exp(-h) * (x + own - negative(probe, middle)) - np.expm1(-h) * guided(probe, middle)
        else:
            x = own + down * (x - plain) / sigma
            if "2m" in name and earlier:
                x = x - np.expm1(-h) * h / (2 * earlier[1]) * (own - earlier[0])
        x, earlier = x + np.sqrt(target**2 - down**2) * noise, (plain, h)
    return guided(x, sigmas[-2])


@pytest.mark.parametrize("name", ["euler_cfg++", "euler_a_cfg++", "dpm++2s_a_cfg++", "dpm++2m_cfg++"])
def test_the_cfgpp_rules(name):
    guided, negative = (lambda x, sigma, k=k: np.tanh(k * x / (1 + sigma)) + k for k in (1.0, 0.3))
    start, noise = np.random.default_rng(0).standard_normal((2, 9))
    sigmas, pulls = [14.0, 6.0, 2.0, 0.9, 0.1, 0.0], []

    def denoise(x, sigma):
        pulls.append(guided(x, sigma) - negative(x, sigma))
        return guided(x, sigma)

    *_, last = find_sampler(name)(denoise, start, sigmas, lambda: noise, pull=lambda: pulls[-1])
    assert np.allclose(last, cfgpp_by_the_paper(name, guided, negative, start, sigmas, noise))


def test_a_cfgpp_job_renoises_with_the_negative_even_below_a_scale_of_1():
    oracle, rows = with_scheduler(own_copy("sd15")), []
    oracle.unet.register_forward_hook(lambda module, given, output: rows.append(output[0]))

    def step(_, timestep, x, **__):
        plain, own = rows[-1].chunk(2)
        sigma, target = oracle.scheduler.sigmas[len(rows) - 1 :][:2]
        oracle.scheduler._step_index += 1
        return (x - sigma * (plain + 0.6 * (own - plain)) + target * plain,)

    oracle.scheduler.step = step
    assert_same_picture(got(sampler="euler_cfg++", cfg_scale=0.6, steps=3), expected(oracle, steps=3, **SIZE))
    assert settle(Request(sampler="euler_cfg_pp"), Model.named("sdxl")).cfg_scale == 0.56


@cache
def perturbed_by_diffusers(name, cfg_scale, seed=7):
    kind = diffusers.StableDiffusionXLPAGPipeline if name == "sdxl" else diffusers.StableDiffusionPAGPipeline
    return expected(recast(own_copy(name), kind), cfg_scale=cfg_scale, pag_scale=4, seed=seed, **SIZE)


@on_the_cpu_first
def test_pag_in_a_batch(device):
    want = np.concatenate([perturbed_by_diffusers("sdxl", 3, seed) for seed in (7, 8)])
    assert_same_picture(got("sdxl", device, pag_scale=4, batch_size=2), want, tiny("sdxl", device).precision)
    assert difference(got("sdxl"), want[:1]) > 30 * LIMITS["f32"]


def test_pag_unguided_and_in_turn(monkeypatch):
    assert_same_picture(got(pag_scale=4, cfg_scale=1), perturbed_by_diffusers("sd15", 1))
    force_savings(monkeypatch, in_turn=True, hoisted=False)
    assert_same_picture(got("sdxl", pag_scale=4), perturbed_by_diffusers("sdxl", 3))


@full
def test_pag_beside_a_controlnet_that_spares_the_negative(monkeypatch):
    hint = blots(104, 72)
    oracle = recast(
        own_copy("sd15"), diffusers.StableDiffusionControlNetPAGPipeline, controlnet=tiny_controlnet("sd15")
    )
    want = expected(oracle, image=hint, pag_scale=4)
    assert_same_picture(got(pag_scale=4, control=Control(controlnet_file("sd15"), hint)), want)
    sparing = {"pag_scale": 4, "batch_size": 2, "control": Control(controlnet_file("sd15"), hint, mode="controlnet")}
    together = got(**sparing)
    force_savings(monkeypatch, in_turn=True)
    assert_same_picture(got(**sparing), together)


@on_the_cpu_first
@pytest.mark.parametrize("name", ["sdxl", pytest.param("sd15", marks=full)])
def test_freeu(name, device):
    (oracle := own_copy(name)).enable_freeu(s1=0.6, s2=0.2, b1=1.3, b2=1.4)
    want = expected(oracle, **SIZE)
    assert_same_picture(got(name, device, freeu=(1.3, 1.4, 0.6, 0.2)), want, tiny(name, device).precision)
    assert difference(got(name, device, freeu=(1.3, 1.4, 1, 1)), want) > 1


@full
@pytest.mark.parametrize("size", [(8, 8), (16, 48), (64, 64)])
def test_freeu_on_levels_of_one_or_two_cells(size):
    (oracle := own_copy("sd15")).enable_freeu(s1=0.1, s2=2, b1=1.3, b2=1.4)
    sides = {"width": size[0], "height": size[1]}
    assert difference(got(freeu=(1.3, 1.4, 0.1, 2), **sides), expected(oracle, **sides)) < LIMITS["f32"]


@pytest.mark.parametrize(("name", "joins"), [("sd15", {1280: 7, 640: 3}), ("sdxl", {1280: 4, 640: 3})])
def test_freeus_second_version_acts_at_the_widths_that_forges_does(name, joins):
    """tests/hosts has its arithmetic."""
    settings = settle(Request(freeu=(1.3, 1.4, 0.9, 0.2), freeu_version=2), model := Model.named(name))
    graph = model.architecture.denoiser(DenoiserShape(1, 8, 8, 77), [settings.conditioners[0].wiring.rewrite()])
    assert Counter(op.x.channels for op in graph.ops if isinstance(op, Emphasis)) == joins


@cache
def seamless_by_diffusers():
    parts = {
        "unet": tiny_pipeline("sd15").unet,
        "vae": tiny_pipeline("sd15").vae,
        "controlnet": tiny_controlnet("sd15"),
    }
    parts = copy.deepcopy(parts)
    for layer in (layer for part in parts.values() for layer in part.modules() if isinstance(layer, torch.nn.Conv2d)):
        layer.padding_mode = "circular"  # as A1111's Tiling sets it
    oracle = recast(tiny_pipeline("sd15"), diffusers.StableDiffusionControlNetPipeline, **parts)
    return expected(oracle, image=blots(56, 40))


@on_the_cpu_first
def test_seamless_tiling_is_circular_padding(device):
    settings = {"width": 56, "height": 40, "seamless": True, "control": Control(controlnet_file("sd15"), blots(56, 40))}
    assert_same_picture(got(device=device, **settings), seamless_by_diffusers(), tiny(device=device).precision)


@full
def test_seamless_tiling_with_layers_spilled(monkeypatch):
    whole = got(seamless=True)
    force_savings(monkeypatch, spill_above=1 << 16)
    assert_same_picture(got(seamless=True), whole)


def test_other_scales_rebuild_nothing():
    settings = {"width": 32, "height": 32}
    with load(tiny_file("sd15"), "cpu") as pipe:
        draw(pipe, **settings, pag_scale=1, freeu=(1.1, 1.2, 0.9, 0.2), step_cache=0.1)
        watch = Watch(pipe)
        spoil_arena(watch.backend)
        draw(pipe, **settings, pag_scale=3, freeu=(1.5, 1.6, 0.5, 0.5), step_cache=0.2, cfg_rescale=0.5)
        assert watch.take() == []


@pytest.mark.parametrize("given", [{"pag_scale": 1}, {"freeu": "1,1,1,1"}, {"seamless": True}])
def test_transformers_refuse_what_is_for_unets(given):
    with pytest.raises(RequestError, match=r"is only for SD 1, SD 2 and SDXL, and this model is FLUX\.1"):
        settle(Request(**given), Model.named("flux1"))


@on_the_cpu_first
def test_the_step_cache_is_diffusers_first_block_cache(device):
    transformer, runs = copy.deepcopy(small_pipeline("flux1").transformer), []
    transformer.single_transformer_blocks[0].proj_out.register_forward_hook(lambda *_: runs.append(1))
    transformer.enable_cache(FirstBlockCacheConfig(threshold=THRESHOLD))
    oracle = as_pipeline("FluxPipeline", small_pipeline("flux1").components | {"transformer": transformer})
    want = expected(oracle, steps=8, cfg_scale=3.5, max_sequence_length=512)
    assert 2 <= len(runs) < 7
    with load(small_file("flux1"), device) as pipe:
        assert_same_picture(draw(pipe, rng="cpu", steps=8, cfg_scale=1, step_cache=THRESHOLD), want, pipe.precision)


def test_a_cached_unet_step_depends_on_neither_the_batch_nor_the_calls(monkeypatch):
    settings = {"width": 32, "height": 32, "steps": 8, "step_cache": 0.3}
    alone, plain = got(**settings, seed=8), got(**settings | {"step_cache": 0}, seed=8)
    assert difference(alone, plain) > 0.3 and np.array_equal(got(**settings, batch_size=2)[1:], alone)
    assert_same_picture(got(**settings | {"step_cache": 1e-6}, seed=8), plain)
    force_savings(monkeypatch, in_turn=True)
    assert_same_picture(got(**settings, seed=8), alone)


def test_a_change_of_prompt_or_of_a_controls_weight_ends_the_reuse():
    settings = {"width": 32, "height": 32, "steps": 6, "step_cache": 1}
    assert difference(got(negative_prompt="[a:b:3]", **settings), got(negative_prompt="a", **settings)) > 0.3
    ending, lasting = (
        got(control=Control(controlnet_file("sd15"), blots(32, 32), end=end), **settings) for end in (0.5, 1)
    )
    assert difference(ending, lasting) > 0.3


@full
@pytest.mark.parametrize("name", ["z-image", "flux2", "chroma", "sd35", "anima", "flux3", *qwen_families.FAMILIES])
def test_the_step_cache_runs_on_the_other_transformers(name, monkeypatch):
    owner = qwen_families if name in qwen_families.FAMILIES else more_transformers
    with load(small_file(name) if name in ("z-image", "flux2") else owner.small_folder(name), "cpu") as pipe:
        plain, exact = (draw(pipe, steps=3, step_cache=threshold) for threshold in (0, 1e-9))
        monkeypatch.setattr("impasto.pipeline.conditioning.step_cache.cache_threshold", lambda request: 1e9)
        reused = draw(pipe, steps=3)
    assert_same_picture(exact, plain)
    assert 0.3 < difference(reused, plain) < plain.std()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[full] * (name != "z-image")) for name in published()])
def test_every_familys_probe_is_a_small_part_of_its_step(name):
    architecture, _ = published()[name]
    shape = DenoiserShape(1, 64, 64, architecture.context_rows(40), paired=True)
    whole, probe = (architecture.denoiser(shape, [rewrite()]) for rewrite in (recording, probing))
    assert whole.outputs[LATER_CHANGE].shape == probe.outputs[FIRST_CHANGE].shape
    assert sum(op.flops for op in probe.ops) < 0.25 * sum(op.flops for op in whole.ops)
