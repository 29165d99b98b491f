"""Variations, the hires pass's own settings, only-masked inpainting, outpainting and tiles."""

from functools import cache
from unittest.mock import MagicMock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw
from support.addons import controlnet_file, tiny_controlnet, upscaler_file
from support.checkpoints import tiny_file, tiny_pipeline, write_tensors
from support.oracles import seeded_tensor
from support.pictures import describe
from support.pipelines import (
    HOST_CUDA,
    PROMPT,
    QUICK,
    assert_same_picture,
    blots,
    difference,
    draw,
    expected,
    load,
    recast,
    store_engine,
)
from support.transformers import small_file

from impasto import Control, Progress
from impasto.pipeline.conditioning.controlnet import ControlNet
from impasto.pipeline.images.autoencoder import Autoencoder
from impasto.pipeline.images.hires import enlarge_latents
from impasto.pipeline.model import Model
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.sampling.noise import NoiseStream
from impasto.sampling.schedules import schedule

OWN_SIZE = {"width": None, "height": None}
PHOTO = blots(101, 75)


@cache
def tiny(name="sd15", device="cpu"):
    return load(tiny_file(name), device)


def randn(seed, *shape):
    return torch.randn((1, 4, *shape), generator=torch.Generator().manual_seed(seed))


def test_variations_turn_one_seeds_noise_toward_seeds_that_count_up():
    def turned(noise, other, share):  # along the great circle through each pair of columns
        angle = torch.cosine_similarity(noise, other, dim=2).acos()[:, :, None]
        return (noise * ((1 - share) * angle).sin() + other * (share * angle).sin()) / angle.sin()

    size = {"width": 56, "height": 40}
    noises = [turned(randn(7, 5, 7), randn(seed, 5, 7), 0.3) for seed in (20, 21)]
    want = np.concatenate([expected(tiny_pipeline("sd15"), latents=noise, **size) for noise in noises])
    result = tiny().generate(PROMPT, **QUICK | size, rng="cpu", batch_size=2, variation_seed=20, variation_strength=0.3)
    assert_same_picture(np.stack(result.images), want)
    assert result.seeds == [7, 7] and parse_parameters(result.parameters[1])[2]["Variation seed"] == "21"
    assert difference(draw(tiny(), variation_seed=7, variation_strength=0.5), draw(tiny())) < 0.01


def second_pass(latent, prompt=PROMPT, **settings):
    """Two steps at strength 0.5, by diffusers."""
    oracle = recast(tiny_pipeline("sd15"), diffusers.StableDiffusionImg2ImgPipeline)
    return expected(oracle, prompt, image=latent, steps=4, strength=0.5, **settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param(HOST_CUDA, marks=pytest.mark.full)])
def test_a_hires_pass_with_its_own_prompts_and_proportions(device):
    first = expected(tiny_pipeline("sd15"), width=48, height=32, output_type="latent")
    cropped = torch.nn.functional.interpolate(first, (8, 12), mode="bilinear")[..., 1:10]  # 96x64 covers 72x64
    want = second_pass(cropped, "a grey wolf", negative_prompt="blurry")
    hires = {"hires_width": 72, "hires_height": 64, "hires_prompt": "a grey wolf", "hires_negative_prompt": "blurry"}
    pipe = tiny(device=device)
    assert_same_picture(draw(pipe, rng="cpu", width=48, height=32, hires_strength=0.5, **hires), want, pipe.precision)


def test_a_hires_prompt_of_another_length_and_with_parts():
    long = "a wolf BREAK at night AND a moon"
    hires = {"width": 32, "height": 32, "hires_scale": 1.5, "hires_upscaler": "lanczos", "hires_strength": 0.5}
    [first] = draw(tiny(), width=32, height=32)
    apart = draw(tiny(), long, image=Image.fromarray(first), **hires)
    assert np.array_equal(draw(tiny(), hires_prompt=long, **hires), apart)


def test_each_pass_has_the_loras_of_its_own_prompt(tmp_path):
    layers = ("lora_unet_mid_block_attentions_0_proj_in", "lora_te_text_model_encoder_layers_0_self_attn_v_proj")
    for name in ("ink", "oil"):
        shapes = {
            f"{layer}.lora_{way}.weight": size
            for layer in layers
            for way, size in (("up", (128, 4)), ("down", (4, 128)))
        }
        write_tensors(tmp_path / f"{name}.safetensors", {key: seeded_tensor(name, key, shapes[key]) for key in shapes})
    size, hires = {"width": 32, "height": 32}, {"hires_scale": 1, "hires_upscaler": "lanczos", "hires_strength": 0.5}
    with load(tiny_file("sd15"), "cpu", lora_dir=tmp_path) as pipe:
        [first] = draw(pipe, "a <lora:ink:1>", seed=8, **size)
        apart, plain = (
            draw(pipe, text, image=Image.fromarray(first), seed=8, **size | hires) for text in ("a <lora:oil:1>", "a")
        )
        result = pipe.generate("a <lora:ink:1>", hires_prompt="a <lora:oil:1>", count=2, **QUICK | size | hires)
    assert np.array_equal(result.images[1], apart[0]) and difference(apart, plain) > 1
    assert all(name in parse_parameters(result.parameters[0])[2]["Lora hashes"] for name in ("ink", "oil"))


def test_hires_fix_of_an_existing_picture():
    oracle, picture = tiny_pipeline("sd15"), blots(48, 32)
    with torch.no_grad():
        latent = oracle.vae.encode(oracle.image_processor.preprocess(picture)).latent_dist.mean * 0.18215
    enlarged = torch.nn.functional.interpolate(latent, (6, 9), mode="bilinear")
    want = np.concatenate([second_pass(enlarged, seed=seed) for seed in (7, 8)])
    hires = {"hires_scale": 1.5, "hires_upscaler": "latent", "hires_strength": 0.5}
    result = tiny().generate(PROMPT, **QUICK | OWN_SIZE | hires, image=picture, rng="cpu", batch_size=2)
    assert_same_picture(np.stack(result.images), want)
    assert [(each.width, each.height) for each in result.passes] == [(72, 48)]


@pytest.mark.parametrize("name", ["flux1", "flux2-klein-4b", "z-image", "qwen-image"])
@pytest.mark.parametrize(("given", "most"), [({}, 0.77), ({"hires_strength": 0.5}, 0.91)])
def test_a_flow_models_hires_pass_keeps_the_first_picture_at_2048(name, given, most):
    model = Model.named(name)
    settings = settle(Request(hires_scale=2, **given), model)
    length = int(settings.hires_steps / settings.hires_strength)
    levels = settings.solving.redrawing_levels(model, (2048, 2048), length)
    sigma = schedule("simple", levels, length)[-settings.hires_steps - 1]
    assert 0.6 < sigma / (1 + sigma) < most


def spot(box, size=PHOTO.size):
    ImageDraw.Draw(mask := Image.new("L", size)).rectangle(box, 255)
    return mask


def test_only_the_masked_area_is_drawn_enlarged_and_put_back():
    mask, box, lanczos = spot((60, 20, 75, 35)), (52, 12, 84, 44), Image.Resampling.LANCZOS
    hint, settings = blots(101, 75, seed=5), {"strength": 0.8}
    cut = {"image": PHOTO.crop(box).resize((64, 64), lanczos), "mask": mask.crop(box).resize((64, 64), 2)}
    cut["control"] = Control(controlnet_file("sd15"), hint.crop(box).resize((64, 64), lanczos))
    inner = np.asarray(Image.fromarray(draw(tiny(), **cut, **settings)[0]).resize((32, 32), lanczos))

    whole = {"image": PHOTO, "mask": mask, "control": Control(controlnet_file("sd15"), hint)}
    [got] = draw(tiny(), **whole, **settings, only_masked=True, mask_padding=8, mask_blur=0)
    kept = np.asarray(mask) == 0
    assert np.array_equal(got[kept], np.asarray(PHOTO)[kept])
    assert np.array_equal(got[24:32, 64:72], inner[12:20, 12:20])
    assert difference(got[~kept], np.asarray(PHOTO)[~kept]) > 10


def test_a_region_is_drawn_at_the_models_size_and_never_stretched():
    def settled(box):
        return settle(Request(image=PHOTO, mask=spot(box), only_masked=True, mask_padding=0, mask_blur=0), sd15)

    sd15 = Model.named("sd15")
    assert (settled((9, 9, 19, 29)).sizes, settled((9, 9, 19, 29)).output_size) == (((512, 512),), (101, 75))
    assert settled((0, 9, 100, 19)).sizes == ((592, 440),)


def test_a_small_dab_survives_the_blur():
    source = settle(Request(image=PHOTO, mask=spot((9, 9, 11, 11)), mask_blur=8), Model.named("sd15")).source
    assert np.asarray(source.mask)[9:12, 9:12].min() == 255


def test_a_blurred_and_inverted_mask():
    mask = spot((0, 0, 49, 74))
    [got] = draw(tiny(), image=PHOTO, mask=mask, invert_mask=True, mask_blur=3, strength=1, **OWN_SIZE)
    moved = np.abs(got.astype(int) - np.asarray(PHOTO)).mean(axis=(0, 2))
    assert not moved[:38].any() and 0 < moved[45] < moved[48] and moved[50:].min() > 10


@pytest.mark.parametrize("name", ["sd15", pytest.param("flux2", marks=pytest.mark.full)])
def test_outpainting_adds_its_margins_and_keeps_every_pixel(name):
    pipe = tiny() if name == "sd15" else load(small_file(name), "cpu")
    [got] = draw(pipe, image=PHOTO, outpaint=(13, 0, 0, 20), **OWN_SIZE)
    assert got.shape == (95, 114, 3) and np.array_equal(got[:75, 13:], np.asarray(PHOTO))
    [other] = draw(pipe, image=PHOTO, outpaint=(13, 0, 0, 20), seed=8, **OWN_SIZE)
    assert min(difference(got[75:], other[75:]), difference(got[:, :13], other[:, :13])) > 3


def test_tiles_are_img2img_of_their_part_of_the_picture_the_noise_and_the_hint():
    oracle, picture, hint = tiny_pipeline("sd15"), blots(80, 48), blots(80, 48, seed=3)
    kind, tiles = diffusers.StableDiffusionControlNetImg2ImgPipeline, []
    controlled = recast(oracle, kind, controlnet=tiny_controlnet("sd15"))
    for left in (0, 32):
        box, noise = (left, 0, left + 48, 48), randn(7, 6, 10)[..., left // 8 : left // 8 + 6]
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            latent = oracle.vae.encode(oracle.image_processor.preprocess(picture.crop(box))).latent_dist.mean * 0.18215
            patch.setattr(f"{kind.__module__}.randn_tensor", lambda *_, noise=noise, **__: noise)
            tiles += [*expected(controlled, image=latent, control_image=hint.crop(box), steps=4, strength=0.5)]
    fade = (np.arange(1, 17) / 17)[:, None]
    want = np.hstack([tiles[0][:, :32], (1 - fade) * tiles[0][:, 32:] + fade * tiles[1][:, :16], tiles[1][:, 16:]])

    events, settings = [], {"image": picture, "steps": 4, "strength": 0.3, "tile_size": 48, "tile_overlap": 16}
    control = Control(controlnet_file("sd15"), hint, weight=0.8)  # that pipeline's default
    [got] = draw(tiny(), rng="cpu", control=control, on_event=events.append, **settings | OWN_SIZE)
    assert difference(got, want) < 0.3  # the blend is rounded once more
    assert [each for each in events if isinstance(each, Progress) and "Sampling" in each.task][-1].done == 4


@pytest.mark.full
def test_the_demo_models_picture_survives_a_hires_pass_in_tiles():
    prompt, settings = "a red circle on a white background", {"width": 128, "height": 128, "steps": 6, "seed": 3}
    with load(None, "cpu") as demo:
        [first] = demo.generate(prompt, **settings).images
        [large] = demo.generate(prompt, image=first, hires_scale=1.5, tile_size=128, steps=3, seed=3).images
    assert large.size == (192, 192) and describe(large) == describe(first)


def test_engine_none_runs_the_default_kernels_and_urges_no_build():
    store_engine(tiny(), "name=fits,size=64")
    assert tiny().generate(PROMPT, **QUICK).passes[0].engine == "fits"
    result = tiny().generate(PROMPT, **QUICK, engine="none")
    assert result.passes[0].engine is None and "impasto build" not in " ".join(result.notes)


def hints(monkeypatch, hint, **settings):
    """What a ControlNet is shown in each pass."""
    seen, original = [], ControlNet.hint
    monkeypatch.setattr(ControlNet, "hint", lambda *given: seen.append(own := original(*given)) or own)
    draw(tiny(), steps=1, control=Control(controlnet_file("sd15"), hint), **settings)
    return [255 * each[0] for each in seen]


def test_a_hint_is_cropped_with_the_first_picture_for_a_hires_pass_of_other_proportions(monkeypatch):
    hint = blots(96, 64)
    _, second = hints(monkeypatch, hint, width=32, height=32, hires_width=64, hires_height=40)
    assert difference(second, np.asarray(hint)[8:48, 16:80]) < 0.01


@pytest.mark.parametrize(
    "framing",
    [
        {"width": 32, "height": 48, "resize_mode": "stretch"},
        {"width": 32, "height": 48, "resize_mode": "extend"},
        OWN_SIZE | {"outpaint": (16, 0, 0, 0)},
        OWN_SIZE | {"hires_scale": 1},
    ],
)
def test_a_hint_lies_on_the_picture_that_it_was_made_from(monkeypatch, framing):
    picture = blots(55, 39)
    hint = picture if "hires_scale" in framing else picture.resize((110, 78), Image.Resampling.LANCZOS)
    canvas = tiny().prepare(Request(image=picture, **framing)).settings.canvas
    [seen], framed = hints(monkeypatch, hint, image=picture, **framing), canvas.source or canvas.first_source
    assert difference(seen[:, 16:], np.asarray(framed.picture)[:, 16:]) < 3


def test_no_two_tiles_get_the_same_noise_in_their_steps(monkeypatch):
    drawn, original = [], NoiseStream.next
    monkeypatch.setattr(NoiseStream, "next", lambda self: drawn.append(own := original(self)) or own)
    draw(tiny(), image=blots(96, 32), tile_size=32, tile_overlap=0, sampler="euler_a", strength=1, **OWN_SIZE)
    assert len({each.tobytes() for each in drawn}) == len(drawn) > 6


def test_tiles_that_the_mask_does_not_touch_are_not_run():
    picture, events = blots(80, 32), []
    settings = {"image": picture, "tile_size": 32, "tile_overlap": 8, "steps": 1, "strength": 1} | OWN_SIZE
    [got] = draw(tiny(), mask=spot((20, 0, 39, 31), picture.size), on_event=events.append, **settings)
    sampling = [each for each in events if isinstance(each, Progress) and "Sampling" in each.task][-1]
    [every] = draw(tiny(), mask=ImageChops.add(*(spot((x, 0, x + 19, 31), picture.size) for x in (20, 60))), **settings)
    assert (sampling.done, sampling.total) == (2, 2) and np.array_equal(got[:, :60], every[:, :60])
    assert np.array_equal(got[:, 40:], np.asarray(picture)[:, 40:])


@pytest.mark.parametrize("network", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_seamless_picture_is_enlarged_across_its_edges(monkeypatch, network):
    seen, original = [], Autoencoder.encode
    monkeypatch.setattr(Autoencoder, "encode", lambda *given: seen.append(given[-1]) or original(*given))
    hires = {"hires_scale": 2, "hires_upscaler": upscaler_file() if network else "lanczos", "steps": 1} | OWN_SIZE
    for shift in (0, 8):
        draw(tiny(), image=Image.fromarray(np.roll(blots(16, 16), shift, (0, 1))), seamless=True, **hires)
    assert np.abs(np.roll(seen[0], 16, (0, 1)) - seen[1]).max() < 0.02 < seen[0].std()


@pytest.mark.parametrize("seamless", [False, True])
def test_only_a_seamless_latent_is_enlarged_across_its_edges(monkeypatch, seamless):
    spy = MagicMock(wraps=enlarge_latents)
    monkeypatch.setattr("impasto.pipeline.images.hires.enlarge_latents", spy)
    draw(tiny(), width=16, height=16, steps=1, hires_scale=2, seamless=seamless)
    assert spy.call_args.kwargs == {"wraps": seamless}
