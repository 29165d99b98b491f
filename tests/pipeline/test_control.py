"""Jobs with ControlNets, beside diffusers."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support.addons import controlnet_file, tiny_controlnet
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import bound_stages, executor_of, setup_of, spoil_arena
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
    expected,
    force_savings,
    load,
    on_the_cpu_first,
    recast,
)

from impasto import Control, ModelError, RequestError
from impasto.graph.values import Rate
from impasto.models.canny import canny
from impasto.pipeline.png_text.syntax import parse_fields, parse_parameters
from impasto.pipeline.request import Request
from impasto.runtime.stage import PartId, RoutineId

SIZE = {"width": 56, "height": 40}
FIRST, SECOND = blots(56, 40, seed=1), blots(56, 40, seed=2)


@cache
def tiny(name, device):
    return load(tiny_file(name), device)


def control(seed=0, picture=FIRST, name="sd15", **settings):
    return Control(controlnet_file(name, seed), picture, **settings)


def oracle(name="sd15", seeds=(0,), kind=""):
    networks = [tiny_controlnet(name, seed) for seed in seeds]
    kind = getattr(diffusers, f"StableDiffusion{'XL' * (name == 'sdxl')}ControlNet{kind}Pipeline")
    return recast(tiny_pipeline(name), kind, controlnet=networks if networks[1:] else networks[0])


def got(name="sd15", device="cpu", **settings):
    return draw(tiny(name, device), rng="cpu", **SIZE | settings)


@cache
def two_by_diffusers(name):
    """The first stops after two steps of four, and the second starts after one."""
    ranges = {"control_guidance_start": [0, 0.25], "control_guidance_end": [0.5, 1]}
    settings = {"image": [FIRST, SECOND], "controlnet_conditioning_scale": [0.7, 1.2], "steps": 4, **ranges}
    return np.concatenate([expected(oracle(name, (0, 1)), seed=seed, **settings) for seed in (7, 8)])


def two(name="sd15", first=(), second=()):
    return [
        control(**{"seed": 0, "picture": FIRST, "name": name, "weight": 0.7, "end": 0.5} | dict(first)),
        control(**{"seed": 1, "picture": SECOND, "name": name, "weight": 1.2, "start": 0.25} | dict(second)),
    ]


@on_the_cpu_first
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_batch_with_two_controlnets_equals_diffusers(name, device):
    pictures = got(name, device, control=two(name), steps=4, batch_size=2)
    assert_same_picture(pictures, two_by_diffusers(name), tiny(name, device).precision)


@pytest.mark.parametrize("change", [{"weight": 0.5}, {"end": 0.75}, {"start": 0.1}, {"picture": SECOND}, {"seed": 1}])
def test_the_comparison_notices_a_small_mistake(change):
    assert difference(got(control=two(first=change), steps=4), two_by_diffusers("sd15")[:1]) > 10 * LIMITS["f32"]


@pytest.mark.parametrize("savings", [{"in_turn": True}, {"hoisted": False, "release": True, "most_images": 1}], ids=str)
def test_saving_memory_leaves_the_picture(savings, monkeypatch):
    force_savings(monkeypatch, **savings)
    assert_same_picture(got("sdxl", control=two("sdxl"), steps=4, batch_size=2), two_by_diffusers("sdxl"))


def test_a_late_start_past_the_first_block_of_times_reads_no_stale_memory():
    settings = {"steps": 20, "cfg_scale": 1, "width": 16, "height": 16}
    picture, pipe = blots(16, 16), tiny("sd15", "cpu")
    want = expected(oracle(), image=picture, control_guidance_start=0.85, **settings)
    for _ in range(2):
        assert_same_picture(got(control=control(picture=picture, start=0.85), **settings), want)
        spoil_arena(setup_of(pipe).backend)


def test_image_to_image():
    with encoder_means():
        want = expected(oracle(kind="Img2Img"), image=SECOND, control_image=FIRST, steps=4, strength=0.75)  # at 0.8
    assert_same_picture(got(control=control(weight=0.8), image=SECOND, steps=4, strength=0.5), want)


def test_a_picture_of_the_images_size_loses_the_same_edges():
    photo = blots(61, 46)
    settings = tiny("sd15", "cpu").prepare(Request(image=photo, control=control(picture=photo))).settings
    assert np.array_equal(settings.conditioners[0].unit.pixels((56, 40)), np.asarray(photo)[3:43, 2:58])
    assert np.array_equal(settings.source.picture, np.asarray(photo)[3:43, 2:58])


def test_hires_fix_finds_the_edges_at_each_size():
    def edges(*size):
        return Image.fromarray(canny(np.asarray(FIRST.resize(size, Image.Resampling.LANCZOS)), 50, 120)).convert("RGB")

    first = expected(oracle(), image=edges(56, 40), output_type="latent")
    larger = torch.nn.functional.interpolate(first, (10, 14), mode="bilinear")
    second = {"control_image": edges(112, 80), "width": 112, "height": 80, "steps": 10, "strength": 0.3}
    want = expected(oracle(kind="Img2Img"), image=larger, controlnet_conditioning_scale=1.0, **second)
    hires = {"hires_scale": 2, "hires_steps": 3, "hires_strength": 0.3}
    assert_same_picture(got(control=control(preprocessor="canny:50:120"), **hires), want)


def test_it_runs_only_in_its_range_and_embeds_its_picture_once(monkeypatch):
    pipe, runs = tiny("sd15", "cpu"), []
    got(control=control())
    kind = type(executor_of(pipe)[next(s for s in bound_stages(pipe) if getattr(s, "wirings", ()))].program)
    monkeypatch.setattr(kind, "run", lambda self, name, real=kind.run: runs.append(name) or real(self, name))
    got(control=control(start=0.2, end=0.5), steps=10)
    steps = [RoutineId(PartId(network)) for network in ("unet", "controlnet 1")]
    assert [runs.count(name) for name in (*steps, RoutineId(PartId("controlnet 1", "hint"), Rate.JOB))] == [10, 3, 1]


@on_the_cpu_first
def test_nothing_is_rebuilt_for_another_weight_picture_or_file(device):
    pipe = tiny("sd15", device)
    got("sd15", device, control=control())  # the arena grows to its largest
    plain = got("sd15", device)
    first, watch = got("sd15", device, control=control()), Watch(pipe)
    others = [control(weight=0.5), control(picture=SECOND), control(seed=1), None]
    assert all(difference(got("sd15", device, control=other), first) > 0.5 for other in others)
    assert np.array_equal(got("sd15", device, control=control()), first)
    assert_same_picture(got("sd15", device, control=control(weight=0)), plain, pipe.precision)
    assert watch.take() == []


def test_parameters_and_notes():
    given = control(picture=blots(64, 16), weight=0.8, start=0.1, end=0.6, preprocessor="Canny")
    result = tiny("sd15", "cpu").generate(PROMPT, control=[given], **QUICK)
    unit = parse_fields(parse_parameters(result.parameters[0])[2]["ControlNet 0"])
    recorded = [unit[key] for key in ("Module", "Weight", "Threshold A", "Guidance Start", "Guidance End", "Model")]
    assert recorded[:5] == ["canny", "0.8", "100", "0.1", "0.6"] and recorded[5].startswith(f"{given.model.stem} [")
    assert [any(words in note for note in result.notes) for words in ("is cropped", "has no effect")] == [True, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: "canny", "must be an impasto.Control"),
        (lambda: [control()] * 9, "the most is 8"),
        (lambda: control(weight=float("nan")), "control weight must be"),
        (lambda: control(start=0.5, end=0.5), "must be below its end"),
        (lambda: control(preprocessor="depth"), "Unknown preprocessor 'depth'"),
        (lambda: control(picture="absent.png"), "Cannot read the control picture absent.png"),
        (lambda: Control(None, FIRST), "must be a path"),
        (lambda: control(name="sdxl"), "ControlNet"),
        (lambda: Control(tiny_file("sd15"), FIRST), "ControlNet"),
    ],
)
def test_refusals(given, message):
    with pytest.raises((RequestError, ModelError), match=message):
        got(control=given())
