"""Jobs that start from a picture, beside diffusers on tiny seeded models and from pixels on the demo model."""

import re
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support.checkpoints import tiny_file, tiny_pipeline
from support.pictures import describe
from support.pipelines import (
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    draw,
    expected,
    load,
    on_every_device,
    recast,
    with_scheduler,
)
from support.users_checkpoint import oracle_for

from impasto import OutOfMemoryError, Progress
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.pipeline.png_text.syntax import parse_parameters

BLOTS = Image.fromarray(np.random.default_rng(1).integers(0, 256, (5, 7, 3), np.uint8)).resize((56, 40))
OWN_SIZE = {"width": None, "height": None}


@cache
def tiny(name, device):
    return load(tiny_file(name), device)


def by_diffusers(oracle, picture=BLOTS, **settings):
    """It is given the encoder's mean, where it would draw a sample."""
    with torch.no_grad():
        moments = oracle.vae.encode(oracle.image_processor.preprocess(picture)).latent_dist
    kind = getattr(diffusers, type(oracle).__name__.replace("Pipeline", "Img2ImgPipeline"))
    return expected(recast(oracle, kind), image=moments.mean * oracle.vae.config.scaling_factor, **settings)


def check(name, device, want, **settings):
    pipe = tiny(name, device)
    assert_same_picture(draw(pipe, image=BLOTS, rng="cpu", **OWN_SIZE, **settings), want, pipe.precision)


@on_every_device
def test_a_batch_equals_diffusers(device):
    # diffusers runs int(strength * steps) steps, one fewer than A1111.
    want = [by_diffusers(tiny_pipeline("sd15"), steps=4, strength=0.75, seed=seed) for seed in (7, 8)]
    check("sd15", device, np.concatenate(want), steps=4, strength=0.5, batch_size=2)


@pytest.mark.parametrize("name", ["sd21", "sdxl"])
def test_the_other_families(name):
    check(name, "cpu", by_diffusers(tiny_pipeline(name), steps=4, strength=0.5), steps=4, strength=0.3)


def test_an_ancestral_sampler_goes_on_with_the_seeds_noise():
    oracle = with_scheduler(tiny_pipeline("sd15"), diffusers.EulerAncestralDiscreteScheduler)
    check("sd15", "cpu", by_diffusers(oracle, steps=4, strength=0.75), steps=4, strength=0.5, sampler="euler_a")


@pytest.mark.parametrize(("strength", "run", "recorded"), [(None, 7, "0.75"), (0, 1, "0"), (1, 8, "1")])
def test_the_strength_sets_the_steps_and_is_recorded(strength, run, recorded):
    events = []
    settings = {"image": BLOTS, "width": 16, "steps": 8, "strength": strength}
    result = tiny("sd15", "cpu").generate(PROMPT, on_event=events.append, **settings)
    assert Progress("Sampling 16x8", run, run) in events
    fields = parse_parameters(result.parameters[0])[2]
    assert (fields["Denoising strength"], fields["Steps"], fields["Size"]) == (recorded, "8", "16x8")


def two_shapes():
    picture = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(picture).ellipse((10, 42, 54, 86), (240, 15, 15))
    ImageDraw.Draw(picture).rectangle((76, 44, 116, 84), (15, 45, 245))
    return picture


def test_the_demo_model_keeps_a_drawn_scene():
    prompt, settings = "a red circle and a blue square on a white background", {"steps": 10, "cfg_scale": 7}
    with load(None, "cpu") as pipe:
        got = draw(pipe, prompt, image=two_shapes(), strength=0.35, rng="cpu", **settings, **OWN_SIZE)
    assert describe(got[0]) == ("white", [("red", "circle"), ("blue", "square")])
    assert_same_picture(
        got, by_diffusers(oracle_for(DEMO_FOLDER), two_shapes(), prompt=prompt, strength=0.4, **settings)
    )


def test_the_encoder_is_fitted_into_the_least_memory_with_the_rest():
    settings = QUICK | {"image": two_shapes(), "width": 288, "height": 272, "steps": 1, "cfg_scale": 1}
    with load(None, "cpu", max_memory="1MiB") as pipe, pytest.raises(OutOfMemoryError) as refusal:
        pipe.generate(PROMPT, **settings)
    least = int(re.search(r"Pass --max-memory (\d+)MiB", str(refusal.value))[1])
    with load(None, "cpu", max_memory=f"{least}MiB") as pipe:
        watch = Watch(pipe)
        result = pipe.generate(PROMPT, **settings)
    assert any("run in bands" in note for note in result.notes)
    assert watch.peak_bytes + watch.backend.fixed_scratch_bytes + watch.backend.reserve_bytes <= least << 20


@on_every_device
def test_inpainting_equals_diffusers_inside_the_mask_and_the_picture_outside(device, monkeypatch):
    module = "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_inpaint"
    monkeypatch.setattr(f"{module}.retrieve_latents", lambda output, generator: output.latent_dist.mean)
    inside = np.zeros((40, 56), bool)
    inside[8:32, 24:48] = True
    oracle, pipe = recast(tiny_pipeline("sd15"), diffusers.StableDiffusionInpaintPipeline), tiny("sd15", device)
    settings = {"image": BLOTS, "steps": 4, "width": 56, "height": 40}
    cells = Image.fromarray(inside).convert("L")
    want = np.concatenate([expected(oracle, mask_image=cells, strength=0.75, seed=s, **settings) for s in (7, 8)])
    inside[:13] = inside[:, 43:] = False  # a cell is repainted if any of its pixels is
    got = draw(pipe, mask=Image.fromarray(inside), strength=0.5, rng="cpu", batch_size=2, **settings)
    assert_same_picture(got[:, inside], want[:, inside], pipe.precision)
    assert (got[:, ~inside] == np.asarray(BLOTS)[~inside]).all()


def test_the_demo_model_repaints_one_shape_of_two():
    mask = Image.new("L", (128, 128))
    mask.paste(255, (64, 24, 128, 104))
    settings = {"image": two_shapes(), "mask": mask, "strength": 1, "steps": 10, "cfg_scale": 7, **OWN_SIZE}
    with load(None, "cpu") as pipe:
        (got,) = draw(pipe, "a red circle and a green triangle on a white background", **settings)
    assert describe(got) == ("white", [("red", "circle"), ("green", "triangle")])
