"""Qwen-Image 2.1, Krea 2 and Qwen-Image: whole jobs on small seeded models, against their diffusers pipelines."""

import json
import shutil
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image, ImageOps
from support.pipelines import HOST_CUDA, LIMITS, PROMPT, assert_same_picture, blots, difference, force_savings, load
from support.qwen_families import FAMILIES, small_file, small_folder, small_pipeline, write_comfyui, write_mmproj
from support.transformers import as_pipeline, save

from impasto import ModelError, RequestError
from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint
from impasto.families import qwen_image
from impasto.families.common import qwen_transformer
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.sampling.schedules import schedule

SIZE = {"width": 96, "height": 64}
every_family = pytest.mark.parametrize("name", FAMILIES)
full = pytest.mark.full


def draw(pipe, prompt=PROMPT, **settings):
    usual = SIZE | {"steps": 3, "cfg_scale": 2, "negative_prompt": "blurry", "seed": 7, "rng": "cpu"}
    return np.stack(pipe.generate(prompt, **usual | settings).images)


def by_diffusers(name, prompt=PROMPT, *, oracle=None, **settings):
    scale = {"guidance_scale": 1} if name.startswith("krea2") else {"true_cfg_scale": 2}
    usual = SIZE | scale | {"num_inference_steps": 3, "negative_prompt": "blurry"}
    oracle = oracle or small_pipeline(name)
    return np.stack(oracle(prompt=prompt, generator=torch.Generator().manual_seed(7), **usual | settings).images)


@cache
def plain(name):
    return by_diffusers(name)


@pytest.fixture
def small_references(monkeypatch):
    """Both programs see references at 64x64 pixels of area, and Qwen2.5-VL glances at more than one window."""
    monkeypatch.setattr(qwen_transformer, "REFERENCE_AREA", 64**2)
    monkeypatch.setattr(qwen_image, "GLANCE_AREA", 128**2)
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 64**2)
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "CONDITION_IMAGE_SIZE", 128**2)
    sized = pipeline_qwenimage_edit.calculate_dimensions
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", lambda area, ratio: sized(64**2, ratio))
    translucent = blots(50, 90, seed=2)
    translucent.putalpha(blots(50, 90, seed=3).convert("L"))
    return {"wide": blots(96, 64), "tall": blots(50, 90, seed=2), "translucent": translucent}


@every_family
def test_text_to_image(name):
    with load(small_file(name), "cpu") as pipe:
        assert_same_picture(got := draw(pipe), plain(name))
    assert got.shape[-1] == (4 if name == "qwen-image-2.1" else 3)


def test_qwen_image_21_edits_pictures_with_alpha(small_references):
    pictures = [small_references["wide"], small_references["translucent"]]
    with load(small_file("qwen-image-2.1"), "cpu") as pipe:
        got = draw(pipe, reference=pictures)
    assert_same_picture(got, by_diffusers("qwen-image-2.1", image=pictures, output_resolution=64))


@full
@pytest.mark.parametrize("name", ["qwen-image-edit", "qwen-image-edit-2509", "qwen-image-edit-2511"])
def test_the_edit_models(name, small_references):
    pictures = (
        small_references["wide"] if name == "qwen-image-edit" else [small_references[x] for x in ("wide", "tall")]
    )
    with load(small_file(name), "cpu") as pipe:
        assert_same_picture(draw(pipe, reference=pictures), by_diffusers(name, image=pictures))


@full
@pytest.mark.parametrize("name", ["qwen-image-2.1", "qwen-image-edit-2511"])
def test_a_vision_tower_from_an_mmproj_file(name, small_references, tmp_path):
    denoiser, encoder, _ = write_comfyui(name, tmp_path)
    with load(denoiser, "cpu") as pipe:
        want = draw(pipe, reference=small_references["wide"])
    save({k: t for k, t in small_pipeline(name).text_encoder.state_dict().items() if "visual" not in k}, encoder)
    with load(denoiser, "cpu") as pipe, pytest.raises(RequestError, match="no vision tower"):
        draw(pipe, reference=small_references["wide"])
    mmproj = write_mmproj(name, encoder.with_name("mmproj-F16.gguf"))
    with load(denoiser, "cpu") as pipe:
        assert difference(draw(pipe, reference=small_references["wide"]), want) < LIMITS["f32"]
    named = open_checkpoint(denoiser, text_encoders=[mmproj.rename(tmp_path / "eyes.gguf"), encoder])
    assert named.architecture.reader.tower.frames_apart


@full
@pytest.mark.parametrize("name", [*FAMILIES, "krea2-raw"])
def test_a_diffusers_folder_and_16_bits(name):
    for precision in ("f32", "f16", "bf16"):
        with load(small_folder(name), "cpu", precision=precision) as pipe:
            assert_same_picture(draw(pipe), plain(name), precision)


@full
@every_family
@pytest.mark.parametrize("device", ["reference", HOST_CUDA])
def test_on_other_back_ends(name, device):
    with load(small_file(name), device) as pipe:
        assert_same_picture(draw(pipe), plain(name), pipe.precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen-image-2.1", "krea2", "qwen-image-edit-2511"])
def test_on_a_card(name, small_references):
    pictures = None if name == "krea2" else [small_references["wide"], small_references["tall"]]
    theirs = ({"image": pictures} if pictures else {}) | ({"output_resolution": 64} if name.endswith("2.1") else {})
    with load(small_file(name), "cuda") as pipe:
        assert_same_picture(draw(pipe, reference=pictures), by_diffusers(name, **theirs), pipe.precision)


@full
@every_family
def test_a_paired_batch_and_savings_draw_the_same(name, monkeypatch):
    settings = {"negative_prompt": "owl", "seed": 6, "batch_size": 2}
    with load(small_file(name), "cpu") as pipe:
        batch = draw(pipe, "fox", **settings)
        force_savings(monkeypatch, in_turn=True, hoisted=False, release=True)
        assert difference(draw(pipe, "fox", **settings), batch) < LIMITS["f32"]
        force_savings(monkeypatch, streamed=True, spill_above=1 << 15)
        assert difference(draw(pipe, "fox", **settings), batch) < LIMITS["f32"]
    assert_same_picture(batch[1:], by_diffusers(name, "fox", negative_prompt="owl"))


@full
@every_family
def test_inpainting_keeps_the_rest_and_hires_fix_enlarges(name):
    picture, mask = blots(96, 64), Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 48, 64))
    with load(small_file(name), "cpu") as pipe:
        (got,) = draw(pipe, image=picture, mask=mask, cfg_scale=1)
        large = draw(pipe, hires_scale=2, hires_upscaler="lanczos", steps=2, cfg_scale=1)
    assert np.array_equal(got[:, 48:], np.asarray(picture.convert("RGBA"))[:, 48:, : got.shape[-1]])
    assert difference(got[:, :48, :3], np.asarray(picture)[:, :48]) > 10
    assert large.shape == (1, 128, 192, got.shape[-1])


@full
@every_family
def test_a_lora_under_diffusers_names(name, tmp_path):
    oracle, random = small_pipeline(name), torch.Generator().manual_seed(0)
    changed, lora = type(oracle.transformer).from_config(oracle.transformer.config), {}
    state = dict(oracle.transformer.state_dict())
    for key, weight in state.items():
        if weight.ndim == 2 and key.endswith(".weight"):
            up, down = (
                0.1 * torch.randn(shape, generator=random) for shape in ((len(weight), 2), (2, weight.shape[1]))
            )
            lora |= {f"transformer.{key[:-6]}lora_{side}.weight": t for side, t in (("A", down), ("B", up))}
            state[key] = weight + up @ down
    changed.load_state_dict(state)
    parts = oracle.components | {"transformer": changed.eval()} | ({"is_distilled": True} if name == "krea2" else {})
    with load(small_file(name), "cpu") as pipe:
        got = draw(pipe, loras={save(lora, tmp_path / "lora.safetensors"): 1.0})
    assert_same_picture(got, by_diffusers(name, oracle=as_pipeline(type(oracle).__name__, parts)))
    assert difference(got, plain(name)) > 1


@full
@pytest.mark.parametrize(
    ("name", "suffix"), [("qwen-image-2.1", "safetensors"), ("krea2", "gguf"), ("qwen-image-edit-2511", "gguf")]
)
def test_a_converted_folder_draws_the_same(name, suffix, tmp_path):
    convert(open_checkpoint(small_folder(name)), target := tmp_path / f"model.{suffix}")
    with load(target, "cpu") as converted, load(small_folder(name), "cpu") as original:
        assert difference(draw(converted), draw(original)) < LIMITS["f32"]


@full
@every_family
def test_on_opencl(name, opencl_device):
    with load(small_file(name), f"opencl:{opencl_device.index}") as pipe:
        assert_same_picture(draw(pipe), plain(name))


def turbo_folder(folder, sigmas, **config):
    shutil.copytree(small_folder("qwen-image-2.1"), folder)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**config)
    scheduler.save_pretrained(folder / "scheduler")
    (folder / "model_index.json").write_text(
        json.dumps({"_class_name": "QwenImage21Pipeline", "sample_sigmas": sigmas})
    )
    return scheduler


STRETCHED = pytest.param({"use_dynamic_shifting": True, "shift_terminal": 0.02}, marks=full)


@pytest.mark.parametrize("config", [{}, STRETCHED])
def test_a_folders_sample_sigmas_are_its_steps(config, tmp_path):
    scheduler = turbo_folder(folder := tmp_path / "model", sigmas := [1.0, 0.95, 0.8, 0.4], **config)
    parts = small_pipeline("qwen-image-2.1").components | {"scheduler": scheduler, "sample_sigmas": sigmas}
    want = by_diffusers("qwen-image-2.1", oracle=as_pipeline("QwenImage21Pipeline", parts), true_cfg_scale=1)
    with load(folder, "cpu") as pipe:
        assert_same_picture(draw(pipe, steps=None, cfg_scale=None), want)
    convert(original := open_checkpoint(folder), target := tmp_path / "model.safetensors")
    assert open_checkpoint(target).training == original.training


@pytest.mark.parametrize("sigmas", [[0.9, 0.5], [1, 0.5, 0.5], [1, 0], [1, "0.5"], 1])
def test_sample_sigmas_that_do_not_fall_from_pure_noise_are_refused(sigmas, tmp_path):
    turbo_folder(tmp_path / "model", sigmas)
    with pytest.raises(ModelError, match="sample_sigmas"):
        open_checkpoint(tmp_path / "model")


def test_a_lone_turbo_file_has_its_grid_and_a_hires_pass_that_keeps_the_picture(tmp_path):
    denoiser, _, _ = write_comfyui("qwen-image-2.1", tmp_path)
    assert open_checkpoint(denoiser).training.variant == "base"
    model = Model.of(open_checkpoint(denoiser.rename(denoiser.with_name("qwen_image_2.1_turbo_bf16.safetensors"))))
    settings = settle(Request(hires_scale=2), model)
    sigmas = np.array(schedule("simple", levels := settings.solving.noise_levels(model, (1024, 1024), 8), 8))
    assert settings.steps == 8 and (sigmas / (1 + sigmas))[[1, 7]] == pytest.approx([0.978453, 0.414568])
    assert levels.timestep(levels.sigma(1000 * settings.hires_strength)) == pytest.approx(750, abs=10)


@full
def test_qwen_image_21_keeps_the_transparency_of_a_picture_that_it_mends_or_extends():
    (sticker := blots(64, 64)).putalpha(blots(64, 64, seed=3).convert("L"))
    (mask := Image.new("L", (64, 64))).paste(255, (0, 0, 32, 64))
    own = {"image": sticker, "width": None, "height": None, "steps": 1, "cfg_scale": 1}
    with load(small_file("qwen-image-2.1"), "cpu") as pipe:
        [mended], [wide] = draw(pipe, mask=mask, **own), draw(pipe, outpaint=(32, 0, 0, 0), **own)
        sticker.putalpha(ImageOps.invert(mask))
        assert pipe.prepare(Request(image=sticker, mask=sticker)).settings.source.picture.mode == "RGB"  # a hole
    sticker.putalpha(blots(64, 64, seed=3).convert("L"))
    assert np.array_equal(mended[:, 32:], np.asarray(sticker)[:, 32:]) and np.array_equal(wide[:, 32:], sticker)
