"""Inpainting models, the refiner and TAESD in whole jobs, beside diffusers."""

from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.addons import taesd_file, tiny_taesd
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import set_constants, setup_of
from support.pipelines import (
    LIMITS,
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    blots,
    difference,
    draw,
    encoder_means,
    exact_float32,
    expected,
    force_savings,
    load,
    on_the_cpu_first,
)

from impasto import Preview, RequestError
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory

SIZE = {"width": 56, "height": 40}
PICTURE, MASK = blots(56, 40), Image.new("L", (56, 40))
ImageDraw.Draw(MASK).ellipse((10, 3, 50, 35), "white")


@cache
def tiny(name, device="cpu"):
    return load(tiny_file(name), device)


def got(name, device="cpu", **settings):
    return draw(tiny(name, device), rng="cpu", **SIZE | settings)


def inpainted(name, mask, **settings):
    with encoder_means():
        return expected(tiny_pipeline(name), image=PICTURE, mask_image=mask, **SIZE, **settings)


@on_the_cpu_first
def test_an_inpainting_model_equals_diffusers(device):
    repainted = np.concatenate([inpainted("sdxl-inpaint", MASK, steps=4, strength=0.75, seed=seed) for seed in (7, 8)])
    want = np.where(np.asarray(MASK)[..., None], repainted, PICTURE)
    pictures = got("sdxl-inpaint", device, image=PICTURE, mask=MASK, steps=4, strength=0.5, batch_size=2)
    assert_same_picture(pictures, want, tiny("sdxl-inpaint", device).precision)


def test_from_text_it_repaints_everything():
    pictures = got("sd15-inpaint")
    assert_same_picture(pictures, inpainted("sd15-inpaint", Image.new("L", MASK.size, 255), strength=1))
    assert difference(pictures, inpainted("sd15-inpaint", MASK, strength=1)) > LIMITS["f16"]
    assert got("sd15-inpaint", hires_scale=2).shape == (1, 80, 112, 3)


@cache
def refined(switch):
    settings = {"steps": 5, "negative_prompt": "blurry"}
    latent = expected(tiny_pipeline("sdxl"), denoising_end=switch, output_type="latent", **SIZE, **settings)
    refiner = tiny_pipeline("sdxl-refiner")
    latent = expected(refiner, image=latent, denoising_start=switch, output_type="latent", **settings)
    return decoded(tiny_pipeline("sdxl").vae, latent / refiner.vae.config.scaling_factor)


def decoded(vae, latent):
    with exact_float32():
        return np.stack(tiny_pipeline("sd15").image_processor.postprocess(vae.decode(latent).sample))


def refine(device="cpu", **settings):
    return got(
        "sdxl", device, **{"refiner": tiny_file("sdxl-refiner"), "steps": 5, "negative_prompt": "blurry"} | settings
    )


@on_the_cpu_first
def test_the_refiner_takes_over_as_in_diffusers(device):
    assert_same_picture(refine(device, refiner_switch=0.2), refined(0.2), tiny("sdxl", device).precision)
    watch = Watch(tiny("sdxl", device))
    assert difference(refine(device, refiner_switch=0.4), refined(0.2)) > 30 * LIMITS["f32"]
    assert watch.take() == []


def test_the_comparison_notices_swapped_scores(monkeypatch):
    set_constants(monkeypatch, aesthetic_scores={False: 2.5, True: 6.0})
    assert difference(refine(refiner_switch=0.2), refined(0.2)) > 5 * LIMITS["f32"]


def test_under_a_cap_the_refiner_takes_the_models_memory():
    job = dry_run(setup_of(tiny("sdxl")), Request(refiner=tiny_file("sdxl-refiner"), **SIZE))
    report = report_memory(job)
    both = report.networks["unet"].weights_bytes + report.networks["refiner unet"].weights_bytes
    spare = report.usage.weights_bytes - both + 1
    with load(tiny_file("sdxl"), "cpu", max_memory=report.usage.total_bytes - spare) as pipe:
        watch, settings = Watch(pipe), {"refiner_switch": 0.2, "steps": 5, "negative_prompt": "blurry", "rng": "cpu"}
        pictures = draw(pipe, refiner=tiny_file("sdxl-refiner"), count=2, **settings, **SIZE)
    assert_same_picture(pictures[:1], refined(0.2))
    assert watch.peak_bytes < both + report.usage.arena_bytes


def test_the_refiner_alone_finishes_a_picture():
    with encoder_means():
        want = expected(tiny_pipeline("sdxl-refiner"), image=PICTURE, steps=4, strength=0.5, negative_prompt="blurry")
    assert_same_picture(got("sdxl-refiner", image=PICTURE, steps=4, strength=0.3, negative_prompt="blurry"), want)


def test_what_is_said_of_a_refiner():
    given = {"refiner": tiny_file("sdxl-refiner"), **QUICK}
    result = tiny("sdxl").generate(PROMPT, refiner_switch=1, hires_scale=1, **given)
    fields = parse_parameters(result.parameters[0])[2]
    assert fields["Refiner"].startswith("sdxl-refiner [") and fields["Refiner switch at"] == "1"
    for words in ("The refiner has no", "Refiner, ", "sdxl-refiner: The UNet has unusual sizes"):
        assert any(note.startswith(words) for note in result.notes), words
    assert "The refiner takes every step" in "".join(tiny("sdxl").generate(PROMPT, refiner_switch=0, **given).notes)
    with pytest.raises(RequestError, match="cannot refine this sd1 model"):
        draw(tiny("sd15"), **given)
    with pytest.raises(RequestError, match="without a refiner"):
        draw(tiny("sdxl"), refiner_switch=0.5)


def watched(pipe, prompt=PROMPT, **settings):
    events = []
    result = pipe.generate(prompt, on_event=events.append, **QUICK | settings)
    return result, [event for event in events if isinstance(event, Preview)]


@on_the_cpu_first
def test_taesd_decodes_and_previews(device):
    want = decoded(tiny_taesd(), expected(tiny_pipeline("sd15"), output_type="latent", **SIZE))
    pipe = tiny("sd15", device)
    result, _ = watched(pipe, taesd=taesd_file(), rng="cpu", **SIZE)
    assert_same_picture(np.stack(result.images), want, pipe.precision)
    assert any("in place of the VAE" in note for note in result.notes) and "VAE Decoder: TAESD" in result.parameters[0]

    result, previews = watched(pipe, previewer=taesd_file(), rng="cpu", **SIZE)
    assert [(each.seed, each.done, each.total) for each in previews] == [(7, 1, 2), (7, 2, 2)]
    assert_same_picture(np.asarray(previews[-1].image)[None], want, pipe.precision)
    assert np.array_equal(np.stack(result.images), got("sd15", device))


def test_taesd_in_bands(monkeypatch):
    whole = got("sd15", taesd=taesd_file())
    force_savings(monkeypatch, spill_above=1 << 17)
    assert_same_picture(got("sd15", taesd=taesd_file()), whole)


def test_the_cheap_preview_shows_the_picture():
    settings = {"width": 128, "height": 128, "steps": 6, "cfg_scale": 7, "batch_size": 2, "preview_every": 3}
    with load(None, "cpu") as pipe:
        result, previews = watched(pipe, "a red circle on a blue background", **settings)
        assert watched(pipe)[1] == []
    assert [(each.seed, each.done) for each in previews] == [(7, 3), (8, 3), (7, 6), (8, 6)]
    for each, image in zip(previews[2:], result.images, strict=True):
        assert difference(np.asarray(each.image), np.asarray(image.reduce(8))) < 25
