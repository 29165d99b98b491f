"""Z-Image, FLUX.2 klein and FLUX.1: whole jobs on small seeded models, against their diffusers pipelines."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support.internals import set_constants
from support.pipelines import (
    LIMITS,
    PROMPT,
    Watch,
    assert_same_picture,
    blots,
    difference,
    encoder_means,
    expected,
    force_savings,
    load,
    on_every_device,
)
from support.transformers import FAMILIES, as_pipeline, own_names, save, small_file, small_folder, small_pipeline
from torch.utils._pytree import tree_leaves

from impasto import RequestError

SIZE = {"width": 80, "height": 48}  # 15 tokens, so that Z-Image pads them
every_family = pytest.mark.parametrize("name", FAMILIES)


def load_small(name, device):
    """The small Z-Image pipeline has Turbo's shift, but its file has the base model's name."""
    return load(small_file(name), device, variant="turbo" if name == "z-image" else None)


def draw(pipe, prompt=PROMPT, **settings):
    return np.stack(
        pipe.generate(prompt, **SIZE | {"steps": 3, "cfg_scale": 1, "seed": 7, "rng": "cpu"} | settings).images
    )


def by_diffusers(name, prompt=PROMPT, *, cfg_scale=1, guidance=3.5, oracle=None, **settings):
    """Each pipeline has its own meaning of `guidance_scale`."""
    scale = {"z-image": cfg_scale - 1, "flux2": cfg_scale}.get(name, guidance)
    if name.startswith("flux1") and cfg_scale > 1:
        settings["true_cfg_scale"] = cfg_scale
    return expected(oracle or small_pipeline(name), prompt, cfg_scale=scale, **SIZE | {"steps": 3} | settings)


@cache
def plain(name):
    return by_diffusers(name)


@every_family
@on_every_device
def test_text_to_image(name, device):
    with load_small(name, device) as pipe:
        assert_same_picture(draw(pipe), plain(name), pipe.precision)


@every_family
@pytest.mark.full
def test_a_diffusers_folder_and_16_bits(name):
    for precision in ("f32", "f16", "bf16"):
        with load(small_folder(name), "cpu", precision=precision) as pipe:
            assert_same_picture(draw(pipe), plain(name), precision)


@every_family
@pytest.mark.full
def test_on_opencl(name, opencl_device):
    with load_small(name, f"opencl:{opencl_device.index}") as pipe:
        assert_same_picture(draw(pipe), plain(name))


@pytest.mark.parametrize(
    ("name", "negative"), [("z-image", "blurry"), ("z-image", "blurry, " * 20), ("flux2", ""), ("flux1", "blurry")]
)
def test_true_guidance_together_and_in_turn(name, negative, monkeypatch):
    """The prompt is as typed: none of it is A1111's syntax."""
    prompt, own = '{"a": (red:1.5) [fox|owl]} AND #ff8800', {"negative_prompt": negative} if negative else {}
    want = by_diffusers(name, prompt, cfg_scale=2, **own)
    with load_small(name, "cpu") as pipe:
        assert_same_picture(draw(pipe, prompt, cfg_scale=2, **own), want)
        force_savings(monkeypatch, in_turn=True, hoisted=False, release=True)
        assert_same_picture(draw(pipe, prompt, cfg_scale=2, **own), want)


@every_family
def test_a_batch_draws_each_seeds_picture_and_a_new_prompt_binds_nothing(name):
    with load_small(name, "cpu") as pipe:
        batch = draw(pipe, seed=6, batch_size=2, cfg_scale=2)
        assert difference(batch[1:], draw(pipe, cfg_scale=2)) < LIMITS["f32"]
        watch = Watch(pipe)
        draw(pipe, "an owl", cfg_scale=2)
        assert watch.take() == []


def test_schnell_has_its_own_text_length_and_schedule():
    with load(small_file("flux1-schnell"), "cpu") as pipe:
        got = draw(pipe, steps=None)
        with pytest.raises(RequestError, match="no embedded guidance"):
            draw(pipe, guidance=2)
    assert_same_picture(got, by_diffusers("flux1-schnell", steps=4, max_sequence_length=256))


def test_embedded_guidance():
    with load(small_file("flux1"), "cpu") as pipe:
        assert_same_picture(got := draw(pipe, guidance=1.5), by_diffusers("flux1", guidance=1.5))
    assert difference(got, plain("flux1")) > 1


def box_mask():
    mask = Image.new("L", (80, 48))
    ImageDraw.Draw(mask).rectangle((16, 16, 47, 47), fill=255)
    return mask


@pytest.mark.parametrize(("name", "kind"), [("z-image", "ZImageImg2ImgPipeline"), ("flux1", "FluxImg2ImgPipeline")])
def test_img2img(name, kind):
    settings = {"image": blots(80, 48), "strength": 0.6, "steps": 4}
    with load_small(name, "cpu") as pipe, encoder_means():
        oracle = as_pipeline(kind, small_pipeline(name).components)
        assert_same_picture(draw(pipe, **settings), by_diffusers(name, oracle=oracle, **settings))


def test_a_strength_below_one_steps_share_is_not_rounded_up_to_it():
    with load(small_file("flux2"), "cpu") as pipe:
        none, weak, quarter = (draw(pipe, image=blots(80, 48), strength=each, steps=4) for each in (0, 0.05, 0.25))
        assert np.array_equal(weak, draw(pipe, image=blots(80, 48), strength=0.05, steps=20))
    assert 0 < difference(weak, none) < difference(quarter, none)


@every_family
def test_inpainting_and_hires_fix(name):
    picture, inside = blots(80, 48), np.asarray(box_mask()) > 0
    with load_small(name, "cpu") as pipe:
        (got,) = draw(pipe, image=picture, mask=box_mask())
        assert np.array_equal(got[~inside], np.asarray(picture)[~inside])
        assert difference(got[inside], np.asarray(picture)[inside]) > 10
        first = draw(pipe)
        larger = Image.fromarray(first[0]).resize((160, 96), Image.Resampling.LANCZOS)
        got = draw(pipe, hires_scale=2, hires_upscaler="lanczos", hires_strength=0.5, hires_steps=2)
        assert difference(got, draw(pipe, image=larger, strength=0.5, steps=4, width=160, height=96)) < LIMITS["f32"]
        assert draw(pipe, hires_scale=1.5).shape == (1, 64, 112, 3)


def test_fill():
    mask = box_mask()
    ImageDraw.Draw(mask).line((3, 5, 70, 9), fill=255)  # Fill sees single pixels
    with load(small_file("flux1-fill"), "cpu") as pipe, encoder_means():
        got = draw(pipe, image=blots(80, 48), mask=mask)
        want = by_diffusers("flux1-fill", guidance=30, image=blots(80, 48), mask_image=mask)
    inside = np.asarray(mask) > 0
    assert_same_picture(got[:, inside], want[:, inside])


def test_klein_edits_from_several_pictures_at_the_first_ones_size():
    pictures = [blots(85, 70), blots(64, 96, seed=2)]
    with load(small_file("flux2"), "cpu") as pipe:
        got = draw(pipe, reference=pictures, width=None, height=None, cfg_scale=2, batch_size=2)
        with pytest.raises(RequestError, match=r"11 reference pictures .* at most 10"):
            draw(pipe, reference=pictures[:1] * 11)
    assert_same_picture(got[:1], by_diffusers("flux2", image=pictures, width=None, height=None, cfg_scale=2))


def test_the_side_that_is_not_given_follows_the_reference():
    with load(small_file("flux2"), "cpu") as pipe:
        assert draw(pipe, reference=blots(64, 32), width=96, height=None).shape == (1, 48, 96, 3)
        assert draw(pipe, reference=blots(64, 32), width=None, height=16).shape == (1, 16, 32, 3)


def test_kontext(monkeypatch):
    from diffusers.pipelines.flux import pipeline_flux_kontext

    set_constants(monkeypatch, kontext_sizes=((32, 64), (48, 48)))
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(32, 64), (48, 48), (64, 32)])
    with load(small_file("flux1"), "cpu") as pipe:
        with pytest.raises(RequestError, match="pass --variant kontext"):
            draw(pipe, reference=blots(90, 50))
        pipe.switch(small_file("flux1"), variant="kontext")
        got = draw(pipe, reference=blots(90, 50))
    assert_same_picture(got, by_diffusers("flux1-kontext", image=blots(90, 50), max_area=80 * 48))


@pytest.mark.parametrize(
    ("name", "gains"),
    [
        ("z-image", {"layers.0.feed_forward.w3": 512, "layers.0.feed_forward.w2": 256}),
        ("flux2", {"double_stream_modulation_txt.linear": 32, "transformer_blocks.0.ff_context.linear_out": 64}),
        ("flux1", {"transformer_blocks.0.norm1_context.linear": 64, "transformer_blocks.0.ff_context.net.2": 64}),
    ],
)
def test_activations_beyond_float16_come_out_right_in_it(name, gains, tmp_path):
    loud, peaks = copy.deepcopy(small_pipeline(name).transformer), []
    for layer, gain in gains.items():
        loud.get_submodule(layer).weight *= gain
    for module in loud.modules():
        module.register_forward_hook(
            lambda _, __, out: peaks.extend(t.abs().max() for t in tree_leaves(out) if torch.is_tensor(t))
        )
    oracle = as_pipeline(type(small_pipeline(name)).__name__, small_pipeline(name).components | {"transformer": loud})
    want = by_diffusers(name, oracle=oracle, steps=1)
    assert max(peaks) > 65504
    model = save(own_names(name, loud.state_dict()), tmp_path / "loud.safetensors")
    with load(model, "cpu", precision="f16", models=small_file(name).parents[1]) as pipe:
        assert_same_picture(draw(pipe, steps=1), want, "f16")
