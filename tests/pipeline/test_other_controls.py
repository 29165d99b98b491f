"""Union ControlNets, Control-LoRAs, T2I-Adapters and FLUX.1's ControlNets, beside diffusers."""

import copy
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from support.adapters import (
    flux_controlnet_file,
    t2i_adapter_file,
    tiny_flux_controlnet,
    tiny_t2i_adapter,
    tiny_union,
    union_file,
)
from support.addons import controlnet_file, tiny_controlnet
from support.checkpoints import ldm_unet, read_layout, tiny_file, tiny_pipeline, write_layout, write_tensors
from support.internals import set_constants
from support.oracles import seeded_tensor
from support.pipelines import (
    LIMITS,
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
from support.transformers import as_pipeline, small_file, small_pipeline

from impasto import Control, ModelError, RequestError
from impasto.checkpoints.loading import open_controlnet
from impasto.pipeline.model import Model

SIZE = {"width": 80, "height": 48}
HINT = blots(80, 48)
full = pytest.mark.full


@cache
def tiny(name, device="cpu"):
    return load(small_file(name) if name.startswith("flux") else tiny_file(name), device)


def got(name, device="cpu", **settings):
    return draw(tiny(name, device), rng="cpu", **SIZE | settings)


@on_the_cpu_first
def test_a_union_controlnet_is_told_the_kind_of_hint(device):
    oracle = recast(tiny_pipeline("sdxl"), diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=tiny_union())
    want = expected(oracle, control_image=[HINT], control_mode=[6], controlnet_conditioning_scale=0.8, **SIZE)
    tile, depth = (
        got("sdxl", device, control=Control(union_file(), HINT, weight=0.8, type=t)) for t in ("tile", "depth")
    )
    assert_same_picture(tile, want, tiny("sdxl", device).precision)
    assert difference(depth, tile) > 30 * LIMITS["f32"]


@full
def test_a_union_folder_with_canny_and_with_a_hole(tmp_path):
    tiny_union().save_pretrained(tmp_path)
    edges = Control(union_file(), HINT, preprocessor="canny", type="lineart")
    assert np.array_equal(
        got("sdxl", control=Control(tmp_path, HINT, preprocessor="canny")), got("sdxl", control=edges)
    )
    holed, black = HINT.convert("RGBA"), HINT.copy()
    holed.paste((255, 0, 0, 0), (8, 8, 40, 40))
    black.paste((0, 0, 0), (8, 8, 40, 40))
    oracle = recast(tiny_pipeline("sdxl"), diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=tiny_union())
    want = expected(oracle, control_image=[black], control_mode=[7], **SIZE)
    assert_same_picture(got("sdxl", control=Control(union_file(), holed, type="inpaint")), want)


def test_a_control_lora_is_the_unets_first_half_with_its_changes(tmp_path):
    merged, unet = copy.deepcopy(tiny_controlnet("sdxl")), tiny_pipeline("sdxl").unet.state_dict()
    names = {tensor.data_ptr(): name for name, tensor in merged.state_dict().items()}
    stored = {"lora_controlnet": torch.zeros(0)}
    for key, weight in ldm_unet(merged).items():
        if weight.ndim == 1 or (name := names[weight.data_ptr()]) not in unet:
            stored[key] = weight
            continue
        up = seeded_tensor("up", key, (len(weight), 4, *[1] * (weight.ndim - 2))).float()
        down = seeded_tensor("down", key, (4, *weight.shape[1:])).float() / 2
        weight.copy_(unet[name] + (up.flatten(1) @ down.flatten(1)).reshape(weight.shape))
        stored |= {key.replace(".weight", ".up"): up, key.replace(".weight", ".down"): down}
    path = write_tensors(tmp_path / "control-lora.safetensors", stored)
    oracle = recast(tiny_pipeline("sdxl"), diffusers.StableDiffusionXLControlNetPipeline, controlnet=merged)
    assert_same_picture(got("sdxl", control=Control(path, HINT)), expected(oracle, image=HINT))
    watch = Watch(tiny("sdxl"))
    got("sdxl", control=Control(path, HINT, weight=0.5))
    assert watch.take() == []
    with pytest.raises(ModelError, match="this Control-LoRA does not fit"):
        got("sd15", control=Control(path, HINT))


@on_the_cpu_first
def test_a_t2i_adapter_for_sdxl(device):
    oracle = as_pipeline(
        "StableDiffusionXLAdapterPipeline", tiny_pipeline("sdxl").components | {"adapter": tiny_t2i_adapter("sdxl")}
    )
    want = expected(oracle, image=HINT, steps=4, adapter_conditioning_scale=0.8, adapter_conditioning_factor=0.5)
    control = Control(t2i_adapter_file("sdxl"), HINT, weight=0.8, end=0.5)
    assert_same_picture(got("sdxl", device, steps=4, control=control), want, tiny("sdxl", device).precision)
    assert got("sdxl", device, control=control, width=40, height=24).shape == (1, 24, 40, 3)  # not multiples of 16


@full
def test_a_grey_t2i_adapter_for_sd15_under_its_makers_names():
    parts = {key: part for key, part in tiny_pipeline("sd15").components.items() if key != "image_encoder"}
    oracle = diffusers.StableDiffusionAdapterPipeline(
        **parts, adapter=tiny_t2i_adapter("sd15"), requires_safety_checker=False
    )
    grey = HINT.convert("L")
    assert_same_picture(got("sd15", control=Control(t2i_adapter_file("sd15"), grey)), expected(oracle, image=grey))


@cache
def flux_by_diffusers(union):
    oracle = as_pipeline(
        "FluxControlNetPipeline", small_pipeline("flux1").components | {"controlnet": tiny_flux_controlnet(union)}
    )
    settings = {
        "controlnet_conditioning_scale": 0.7,
        "control_guidance_start": 0.3,
        "control_mode": 2 if union else None,
    }
    with encoder_means():
        return expected(oracle, control_image=HINT, steps=3, cfg_scale=3.5, **SIZE | settings)


@on_the_cpu_first
@pytest.mark.parametrize("union", [True, pytest.param(False, marks=full)])
def test_a_controlnet_for_flux1(union, device):
    control = Control(flux_controlnet_file(union), HINT, weight=0.7, start=0.3, type="depth")
    settings = {"steps": 3, "cfg_scale": 1, "control": control}
    assert_same_picture(got("flux1", device, **settings), flux_by_diffusers(union), tiny("flux1", device).precision)


@full
def test_flux1s_controlnet_with_a_negative_and_with_a_reference(monkeypatch):
    settings = {"cfg_scale": 2, "control": Control(flux_controlnet_file(True), HINT, type="tile"), "reference": HINT}
    set_constants(monkeypatch, kontext_sizes=((32, 48),))
    with load(small_file("flux1-kontext"), "cpu") as pipe:
        paired, plain = draw(pipe, **settings), draw(pipe, **settings | {"control": None})
        force_savings(monkeypatch, in_turn=True, hoisted=False)
        assert_same_picture(draw(pipe, **settings), paired)
    assert difference(paired, plain) > 30 * LIMITS["f32"]


@full
def test_the_published_flux1_union_controlnet_is_read(tmp_path):
    path = write_layout(tmp_path / "union.safetensors", read_layout("controlnet-flux1-instantx-union"))
    config = open_controlnet(path, Model.named("flux1").architecture).config
    assert (config.blocks.double_blocks, config.blocks.single_blocks, config.tasks) == (5, 10, 10)


@pytest.mark.parametrize(
    ("name", "file", "settings", "message"),
    [
        ("sdxl", union_file, {}, "union ControlNet, which has to be told .* one of: pose, depth"),
        ("sdxl", lambda: t2i_adapter_file("sdxl"), {"mode": "prompt"}, "mode prompt is for the ControlNets of UNets"),
        ("sd15", lambda: t2i_adapter_file("sdxl"), {}, "this T2I-Adapter does not fit"),
        ("sdxl", lambda: flux_controlnet_file(True), {}, r"it is for FLUX\.1, and the model is SDXL"),
        ("flux1", lambda: flux_controlnet_file(True), {"type": "normal"}, "one of: canny, tile, depth"),
        ("flux1", lambda: controlnet_file("sd15"), {}, r"only for SD 1, SD 2 and SDXL, and this model is FLUX\.1"),
    ],
)
def test_what_does_not_suit_is_named(name, file, settings, message):
    with pytest.raises((ModelError, RequestError), match=message):
        got(name, control=Control(file(), HINT, **settings))
