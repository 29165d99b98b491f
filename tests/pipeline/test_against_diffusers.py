"""Whole jobs on tiny seeded models and on the demo model, beside diffusers and transformers."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support.checkpoints import tiny_file, tiny_folder, tiny_pipeline, write_single_file
from support.pictures import describe
from support.pipelines import (
    LIMITS,
    PROMPT,
    assert_same_picture,
    difference,
    draw,
    expected,
    load,
    on_cpus,
    on_every_device,
    recast,
    with_scheduler,
)
from support.users_checkpoint import oracle_for

from impasto.checkpoints.loading import DEMO_FOLDER


@cache
def tiny(name, device):
    """Shared between tests, so they also show that no job leaves a trace in the next."""
    return load(tiny_folder(name) if name == "lcm" else tiny_file(name), device)


def check(name, device, want, prompt=PROMPT, **settings):
    pipe = tiny(name, device)
    assert_same_picture(draw(pipe, prompt, rng="cpu", **settings), want, pipe.precision)


@on_every_device
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_guided_job_at_odd_latent_sizes(name, device):
    settings = {"width": 88, "height": 56, "steps": 4, "negative_prompt": "blurry"}
    check(name, device, expected(tiny_pipeline(name), **settings), **settings)


@pytest.mark.parametrize("change", [{"prompt": "a blue whale"}, {"negative_prompt": "blurry"}, {"cfg_scale": 4}])
def test_the_comparison_notices_a_small_mistake(change):
    assert difference(draw(tiny("sd15", "cpu"), rng="cpu", **change), expected(tiny_pipeline("sd15"))) > LIMITS["f16"]


@on_cpus
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sd15", {"cfg_scale": 1}),
        ("sd15", {"width": 8, "height": 24}),
        ("sd21", {"steps": 4, "negative_prompt": "blurry"}),
        ("sdxl", {}),  # an empty negative is all zeros
    ],
    ids=str,
)
def test_families(name, settings, device):
    check(name, device, expected(tiny_pipeline(name), **settings), **settings)


@on_cpus
@pytest.mark.parametrize(
    ("settings", "kind", "config"),
    [
        ({"sampler": "euler_a", "steps": 4}, "EulerAncestralDiscrete", {}),
        ({"scheduler": "karras", "steps": 3}, "EulerDiscrete", {"use_karras_sigmas": True}),
        ({"sampler": "heun", "steps": 10}, "HeunDiscrete", {}),  # 19 calls: a second block of time embeddings
        ({"sampler": "unipc", "scheduler": "trailing", "steps": 4}, "UniPCMultistep", {}),
        ({"sampler": "ddim", "scheduler": "trailing", "steps": 4}, "DDIM", {"clip_sample": False}),
    ],
    ids=["euler_a", "karras", "heun", "unipc", "ddim"],
)
def test_samplers(settings, kind, config, device):
    spacing = "trailing" if settings.get("scheduler") == "trailing" else "linspace"
    scheduler = getattr(diffusers, f"{kind}Scheduler")
    oracle = with_scheduler(tiny_pipeline("sd15"), scheduler, timestep_spacing=spacing, **config)
    check("sd15", device, expected(oracle, steps=settings["steps"]), **settings)


@on_cpus
def test_each_image_of_a_long_sdxl_batch_gets_its_own_rows(device):
    oracle = with_scheduler(tiny_pipeline("sdxl"), timestep_spacing="trailing")
    settings = {"steps": 20, "width": 32, "height": 32, "negative_prompt": "blurry"}
    want = np.concatenate([expected(oracle, seed=seed, **settings) for seed in (7, 8)])
    check("sdxl", device, want, scheduler="trailing", batch_size=2, **settings)


@on_cpus
def test_clip_skip(device):
    oracle = tiny_pipeline("sd15")
    ids = oracle.tokenizer([PROMPT, ""], padding="max_length", return_tensors="pt").input_ids
    penultimate = oracle.text_encoder(ids, output_hidden_states=True).hidden_states[-2]
    check(
        "sd15",
        device,
        by_separate_calls(oracle, *oracle.text_encoder.final_layer_norm(penultimate).chunk(2)),
        clip_skip=2,
    )


@on_cpus
def test_lcm_needs_no_settings(device):
    check("lcm", device, expected(tiny_pipeline("lcm"), steps=4, cfg_scale=2), steps=None, cfg_scale=2)


@on_cpus
@pytest.mark.parametrize("name", ["sd21", "sdxl"])
def test_turbo_needs_no_settings(name, device, tmp_path):
    oracle = with_scheduler(tiny_pipeline(name), timestep_spacing="trailing", prediction_type="epsilon")
    metadata = {"modelspec.architecture": "turbo", "modelspec.prediction_type": "epsilon"}
    pipe = load(write_single_file(oracle, tmp_path / "quick.safetensors", metadata=metadata), device)
    assert_same_picture(draw(pipe, rng="cpu", steps=None, cfg_scale=None), expected(oracle, steps=4, cfg_scale=0))


@on_cpus
def test_markers_give_v_prediction_with_zero_terminal_snr_unless_told_otherwise(device, tmp_path):
    markers = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    path = write_single_file(tiny_pipeline("sdxl"), tmp_path / "marked.safetensors", extra=markers)
    oracle = with_scheduler(tiny_pipeline("sdxl"), prediction_type="v_prediction", rescale_betas_zero_snr=True)
    want = expected(oracle, steps=4)
    assert_same_picture(draw(load(path, device), rng="cpu", steps=4), want)
    assert difference(draw(load(path, device, prediction="eps"), rng="cpu", steps=4), want) > 10


def encoded(oracle, *chunks):
    """Each chunk is a list of (text, weight)."""
    rows = []
    for pieces in chunks:
        tokens = [(t, weight) for text, weight in pieces for t in oracle.tokenizer(text).input_ids[1:-1]]
        ids, weights = zip((49406, 1), *tokens, *[(49407, 1)] * (76 - len(tokens)), strict=True)
        hidden = oracle.text_encoder(torch.tensor([ids])).last_hidden_state
        weighted = hidden * torch.tensor(weights)[:, None]
        rows.append(weighted * hidden.mean() / weighted.mean())
    return torch.cat(rows, dim=1)


def by_separate_calls(oracle, prompt, negative):
    """Two Euler steps at guidance 3, with one UNet call for each context."""
    scheduler = type(oracle.scheduler).from_config(oracle.scheduler.config)
    scheduler.set_timesteps(2)
    x = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(7)) * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        asked, avoided = (oracle.unet(scheduler.scale_model_input(x, t), t, c).sample for c in (prompt, negative))
        x = scheduler.step(avoided + 3 * (asked - avoided), t, x).prev_sample
    return decoded(oracle, x)


def decoded(oracle, latents):
    values = oracle.vae.decode(latents / oracle.vae.config.scaling_factor).sample
    return np.stack(oracle.image_processor.postprocess(values))


@on_cpus
def test_prompt_weights_and_break(device):
    oracle = tiny_pipeline("sd15")
    prompt = encoded(oracle, [("a", 1), ("red", 1.4), ("fox", 1 / 1.1)], [("in the", 1), ("snow", 1.21)])
    negative = encoded(oracle, [("blurry", 0.5)], [("dark", 1)])
    want = by_separate_calls(oracle, prompt, negative)
    check("sd15", device, want, "a (red:1.4) [fox] BREAK in the ((snow))", negative_prompt="(blurry:0.5) BREAK dark")


@on_every_device
def test_a_long_prompt_and_a_short_negative_are_two_calls(device):
    oracle = tiny_pipeline("sd15")
    prompt = encoded(oracle, [("cat " * 75, 1)], [("dog " * 25, 1)])
    negative = encoded(oracle, [("fog " * 10, 1)])
    assert (prompt.shape[1], negative.shape[1]) == (154, 77)
    want = by_separate_calls(oracle, prompt, negative)
    check("sd15", device, want, "cat " * 75 + "dog " * 25, negative_prompt="fog " * 10)


@on_cpus
@pytest.mark.parametrize(("name", "upscaler"), [("sd15", "latent"), ("sd15", "lanczos"), ("sdxl", "latent")])
def test_hires_fix_is_img2img_on_the_enlarged_first_pass(name, upscaler, device):
    oracle = tiny_pipeline(name)
    first = expected(oracle, width=56, height=48, output_type="latent")
    if upscaler == "latent":
        larger = torch.nn.functional.interpolate(first, (9, 10), mode="bilinear")
    else:
        picture = Image.fromarray(decoded(oracle, first)[0]).resize((80, 72), Image.Resampling.LANCZOS)
        moments = oracle.vae.encode(oracle.image_processor.preprocess(picture)).latent_dist
        larger = moments.mean * oracle.vae.config.scaling_factor
    kind = diffusers.StableDiffusionXLImg2ImgPipeline if name == "sdxl" else diffusers.StableDiffusionImg2ImgPipeline
    want = expected(recast(oracle, kind), image=larger, steps=10, strength=0.3)
    hires = {"hires_scale": 1.5, "hires_steps": 3, "hires_strength": 0.3, "hires_upscaler": upscaler}
    check(name, device, want, width=56, height=48, **hires)


SCENES = {
    "a red circle and a blue square on a white background": ("white", [("red", "circle"), ("blue", "square")]),
    "a yellow star on a black background": ("black", [("yellow", "star")]),
}


@cache
def demo_by_diffusers(prompt):
    return expected(oracle_for(DEMO_FOLDER), prompt, width=128, height=128, steps=10, cfg_scale=7)


@on_every_device
def test_the_demo_model_draws_what_is_asked(device):
    with load(None, device) as pipe:
        for prompt, scene in list(SCENES.items())[: 2 if device in ("cpu", "cuda") else 1]:  # the others are slow
            got = draw(pipe, prompt, width=128, height=128, steps=10, cfg_scale=7, rng="cpu")
            assert describe(got[0]) == scene
            assert_same_picture(got, demo_by_diffusers(prompt), pipe.precision)


def test_hires_fix_keeps_the_demo_models_scene():
    prompt = "a yellow star on a black background"
    settings = {"width": 128, "height": 128, "steps": 10, "cfg_scale": 7, "hires_scale": 1.5, "hires_steps": 5}
    with load(None, "cpu") as pipe:
        for upscaler in ("latent", "lanczos"):
            assert describe(draw(pipe, prompt, hires_upscaler=upscaler, **settings)[0]) == SCENES[prompt]
