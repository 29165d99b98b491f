"""Schedules and AND in jobs, beside diffusers with its prompts swapped between steps."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from support.addons import controlnet_file, tiny_controlnet
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import setup_of
from support.pipelines import (
    LIMITS,
    QUICK,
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
)

from impasto import Control, RequestError
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run

SMALL = {"width": 32, "height": 32}


@cache
def tiny(name="sd15", device="cpu"):
    return load(tiny_file(name), device)


def got(prompt, name="sd15", device="cpu", **settings):
    return draw(tiny(name, device), prompt, rng="cpu", **SMALL | settings)


def in_turn(oracle, pairs, **settings):
    """diffusers' picture when each step has its own prompt and negative."""

    def swap(pipe, step, timestep, tensors):
        prompt, negative = pairs[min(step + 1, len(pairs) - 1)]
        encoded = pipe.encode_prompt(
            prompt, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True, negative_prompt=negative
        )
        names = zip(("prompt_embeds", "add_text_embeds"), encoded[::2], encoded[1::2], strict=False)
        return {name: torch.cat([unwanted, wanted]) for name, wanted, unwanted in names}

    first = {"prompt": pairs[0][0], "negative_prompt": pairs[0][1]}
    return expected(oracle, steps=len(pairs), callback_on_step_end=swap, **first | SMALL | settings)


@on_the_cpu_first
def test_schedules_equal_diffusers_and_build_nothing(device):
    plain, watch = got("a cat", "sdxl", device, steps=4), Watch(tiny("sdxl", device))
    pictures = got("a [cat:dog:0.5]", "sdxl", device, negative_prompt="[red|blue]", steps=4)
    pairs = [("a cat", "red"), ("a cat", "red"), ("a cat", "blue"), ("a dog", "red")]
    assert_same_picture(pictures, in_turn(tiny_pipeline("sdxl"), pairs), tiny("sdxl", device).precision)
    assert watch.take() == [] and np.array_equal(got("a cat", "sdxl", device, steps=4), plain)


@pytest.mark.parametrize("savings", [{}, {"in_turn": True, "hoisted": False}])
@pytest.mark.full
def test_a_controlnet_follows_the_schedule(savings, monkeypatch):
    force_savings(monkeypatch, **savings)
    oracle = recast(
        tiny_pipeline("sd15"), diffusers.StableDiffusionControlNetPipeline, controlnet=tiny_controlnet("sd15", 0)
    )
    picture = blots(32, 32)
    pictures = got("a [cat:dog:1]", steps=4, control=Control(controlnet_file("sd15", 0), picture))
    assert_same_picture(pictures, in_turn(oracle, [("a cat", "")] * 2 + [("a dog", "")] * 2, image=picture))
    assert difference(pictures, in_turn(oracle, [("a cat", "")] * 3 + [("a dog", "")], image=picture)) > LIMITS["f32"]


@pytest.mark.parametrize(("cfg_scale", "weights"), [(3, (1.2, -0.4)), (1, (1, 1)), (1, (0.3, 0.7))])
def test_and_adds_each_parts_weighted_difference_from_the_negative(cfg_scale, weights):
    oracle = tiny_pipeline("sd15")
    dog = oracle.encode_prompt("a dog", "cpu", 1, False)[0]

    def compose(unet, arguments, output):
        (negative, cat), other = output[0].chunk(2), unet.forward(arguments[0][:1], arguments[1], dog).sample
        mixed = negative + cfg_scale * (weights[0] * (cat - negative) + weights[1] * (other - negative))
        return (torch.cat([mixed, mixed]),)

    with oracle.unet.register_forward_hook(compose):
        want = expected(oracle, "a cat", negative_prompt="blurry", **SMALL)
    prompt = "a cat:{} AND a dog :{}".format(*weights)
    assert_same_picture(got(prompt, negative_prompt="blurry", cfg_scale=cfg_scale), want)
    assert len(tiny().prepare(Request(prompt=prompt, cfg_scale=cfg_scale)).sides) == 2 + (weights != (0.3, 0.7))


def test_the_shorter_entries_are_filled_with_empty_chunks():
    [side] = tiny().prepare(Request(prompt="a [cat:cat BREAK dog:0.5]", cfg_scale=1)).sides
    assert [[len(chunk.tokens) for chunk in entry.pieces["clip"]] for entry in side.entries] == [[2, 0], [2, 1]]
    with pytest.raises(RequestError, match="over 40,000 tokens"):
        tiny().prepare(Request(prompt="BREAK " * 60 + "[a|b|c|d|e|f|g|h|i]"))


@pytest.mark.parametrize(
    ("settings", "schedule"),
    [
        ({}, ["0001"]),
        ({"sampler": "heun"}, ["00000111"]),
        ({"hires_scale": 1, "hires_steps": 2}, ["0001", "11"]),
        ({"image": blots(32, 32), "strength": 0.6}, ["000"]),
    ],
)
def test_calls_are_counted_as_in_a1111(settings, schedule):
    side = tiny().prepare(Request(prompt="[a:b:0.5]", steps=4, **settings)).sides[0]
    assert ["".join(map(str, entries)) for entries in side.schedule] == schedule


def test_the_schedule_goes_on_in_the_refiner_and_the_hires_pass():
    refined = {"name": "sdxl", "refiner": tiny_file("sdxl-refiner"), "refiner_switch": 0.3, "steps": 3}
    assert not np.array_equal(got("[cat:dog:1]", **refined), got("cat", **refined))  # only its last call differs
    assert difference(got("[cat:dog:1.0]", hires_scale=1), got("cat", hires_scale=1)) > LIMITS["f32"]
    assert np.array_equal(got("[cat:dog:2.0]", hires_scale=1), got("cat", hires_scale=1))


def test_requests_with_other_schedules_share_a_batch_and_other_weights_do_not():
    prompts, pictures = ["a [cat:dog:1]", "a [fox|owl]", "a hen"], []
    settings = QUICK | SMALL | {"steps": 4, "rng": "cpu"}
    requests = [tiny().prepare(Request(prompt=prompt, **settings)) for prompt in prompts]
    tiny().run_batch([(request, pictures.append) for request in requests])
    together = np.stack([event.image for event in pictures if hasattr(event, "parameters")])
    assert_same_picture(together, np.concatenate([got(prompt, steps=4) for prompt in prompts]))
    assert len({tiny().prepare(Request(prompt=prompt)).key for prompt in ("a AND b", "c AND d", "a AND b:2")}) == 2


def test_comments_are_cut_and_choices_recorded():
    result = tiny("sdxl").generate("a {cat|dog} # AND [a|b]", negative_prompt="# none", rng="cpu", **QUICK | SMALL)
    prompt, negative, _ = parse_parameters(result.parameters[0])
    assert prompt in ("a cat", "a dog") and negative == ""
    assert np.array_equal(np.stack(result.images), got(prompt, "sdxl"))
    assert sum("is cut" in note for note in result.notes) == 2


def test_a_dry_run_counts_the_calls_of_the_prompt():
    def calls(**request):
        [stage] = dry_run(setup_of(tiny()), Request(**request | SMALL), negative_tokens=80).layout.sampling
        return [(call.tokens, call.paired) for call in stage.calls]

    assert calls(prompt="a [b:b BREAK c:0.5]") == [(154, True)]
    assert calls(prompt="a BREAK b AND c", negative_prompt="d") == [(154, False), (77, False), (77, False)]
