"""Chroma, SD 3.5, FLUX 3 klein and Anima: whole jobs on small seeded models, against their diffusers pipelines."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from support.more_transformers import SIZE, STEPS, by_diffusers, small_folder, small_pipeline
from support.pipelines import (
    CARD,
    HOST_CUDA,
    LIMITS,
    PROMPT,
    assert_same_picture,
    blots,
    difference,
    force_savings,
    load,
)
from support.transformers import save

from impasto import RequestError
from impasto.cli.main import main

GUIDED = ("chroma", "sd35", "anima", "flux3-base")
FAMILIES = ("chroma", "sd35", "anima", "flux3", pytest.param("flux3-base", marks=pytest.mark.full))
every_family = pytest.mark.parametrize("name", FAMILIES)


def guidance(name):
    """Anima's negative is empty, since it then has no tokens at all."""
    return {"cfg_scale": 2, "negative_prompt": "blurry" * (name != "anima")} if name in GUIDED else {}


def draw(pipe, name, prompt=PROMPT, **settings):
    usual = SIZE | {"steps": STEPS, "seed": 7, "rng": "cpu"} | guidance(name)
    return np.stack(pipe.generate(prompt, **usual | settings).images)


@cache
def plain(name):
    return by_diffusers(name, **guidance(name))


@every_family
def test_text_to_image(name):
    with load(small_folder(name), "cpu") as pipe:
        assert_same_picture(draw(pipe, name), plain(name))


@pytest.mark.parametrize("name", ["flux3-base", pytest.param("flux3", marks=pytest.mark.full)])
def test_flux3_edits_from_several_pictures_at_the_first_ones_size(name):
    pictures, size = [blots(85, 70), blots(64, 96, seed=2)], {"width": None, "height": None}
    with load(small_folder(name), "cpu") as pipe:
        got = draw(pipe, name, reference=pictures, **size)
    assert_same_picture(got, by_diffusers(name, image=pictures, **size, **guidance(name)))


@pytest.mark.full
@every_family
@pytest.mark.parametrize(("device", "precision"), [("cpu", "f16"), ("cpu", "bf16"), (HOST_CUDA, "f16")])
def test_16_bits(name, device, precision):
    with load(small_folder(name), device, precision=precision) as pipe:
        assert_same_picture(draw(pipe, name), plain(name), precision)


@every_family
@pytest.mark.parametrize("device", [CARD])
def test_on_a_card(name, device):
    with load(small_folder(name), device) as pipe:
        assert_same_picture(draw(pipe, name), plain(name), pipe.precision)


@pytest.mark.full
@every_family
def test_on_opencl(name, opencl_device):
    with load(small_folder(name), f"opencl:{opencl_device.index}") as pipe:
        assert_same_picture(draw(pipe, name), plain(name))


@pytest.mark.full
@every_family
def test_batches_inpainting_hires_fix_and_savings(name, monkeypatch):
    picture, mask = blots(80, 48), Image.new("L", (80, 48))
    mask.paste(255, (16, 16, 48, 48))
    inside, paired = np.asarray(mask) > 0, {"negative_prompt": "a red owl in the snow"} if name in GUIDED else {}
    with load(small_folder(name), "cpu") as pipe:
        batch = draw(pipe, name, seed=6, batch_size=2, **paired)
        assert_same_picture(batch[1:], by_diffusers(name, **guidance(name) | paired))
        (got,) = draw(pipe, name, image=picture, mask=mask)
        assert np.array_equal(got[~inside], np.asarray(picture)[~inside])
        assert difference(got[inside], np.asarray(picture)[inside]) > 10
        larger = Image.fromarray(draw(pipe, name)[0]).resize((160, 96), Image.Resampling.LANCZOS)
        got = draw(pipe, name, hires_scale=2, hires_upscaler="lanczos", hires_strength=0.5, hires_steps=2)
        want = draw(pipe, name, image=larger, strength=0.5, steps=4, width=160, height=96)
        assert difference(got, want) < LIMITS["f32"]
        force_savings(monkeypatch, in_turn=True, hoisted=False, release=True)
        assert_same_picture(draw(pipe, name), plain(name))


@pytest.mark.full
@every_family
@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_converted_file_draws_the_same(name, suffix, tmp_path):
    target = tmp_path / f"model.{suffix}"
    assert main(["convert", str(small_folder(name)), "-o", str(target)]) == 0
    with load(target, "cpu") as pipe:
        assert_same_picture(draw(pipe, name), plain(name))


@pytest.mark.full
@every_family
def test_a_lora_on_every_linear_layer(name, tmp_path):
    model, generator, lora = small_pipeline(name).transformer, torch.Generator().manual_seed(0), {}
    want, before = plain(name), copy.deepcopy(model.state_dict())
    try:
        for path, layer in (each for each in model.named_modules() if isinstance(each[1], torch.nn.Linear)):
            down = torch.randn(2, layer.in_features, generator=generator) * layer.weight.std()
            up = torch.randn(layer.out_features, 2, generator=generator) / 4
            lora |= {f"transformer.{path}.lora_A.weight": down, f"transformer.{path}.lora_B.weight": up}
            layer.weight += up @ down
        merged = by_diffusers(name, **guidance(name))
    finally:
        model.load_state_dict(before)
    assert difference(merged, want) > 2
    with load(small_folder(name), "cpu") as pipe:
        assert_same_picture(draw(pipe, name, loras={save(lora, tmp_path / "lora.safetensors"): 1}), merged)


@pytest.mark.full
def test_sd35_names_its_largest_size():
    with load(small_folder("sd35"), "cpu") as pipe, pytest.raises(RequestError, match="at most 192 pixels"):
        draw(pipe, "sd35", width=208)
