"""`generate --from` on the pictures of diffusion transformers, by Impasto, Forge and ComfyUI."""

import json
import math
import os

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support.pipelines import blots
from support.transformer_loras import kohya, matrices, own_state
from support.transformers import save, small_file, write_comfyui

from impasto.pipeline.png_text.syntax import parse_parameters

CPU = ("--device", "cpu", "-t", 1)
QUICK = ("-W", 32, "-H", 32, "--steps", 2, "-s", 7)
PROMPT = "a [fox|owl] AND #ff8800"


def made(impasto, *words):
    """The picture's pixels and fields, and the notes."""
    result = impasto.json("generate", *words, *CPU)
    with Image.open(result["images"][0]) as image:
        return np.asarray(image), parse_parameters(image.info["parameters"])[2], "\n".join(result["notes"])


def picture_with(key, text):
    (info := PngInfo()).add_text(key, text)
    blots(32, 32).save("old.png", pnginfo=info)


def test_parts_variant_and_references_come_back(impasto):
    _, qwen, vae = write_comfyui("flux2", "models")
    for path in (qwen, vae):  # so that the search for parts could not choose
        os.link(path, path.with_stem("other"))
        path.rename(path.with_stem("mine"))
    blots(48, 32).save("cat.png")
    named = ("--models", "models", "--reference", "cat.png")
    own = ("-m", "flux2", "--text-encoder", "mine", "--vae", "mine", "--variant", "base")
    pixels, fields, _ = made(impasto, PROMPT, *own, *named, *QUICK, "-o", "first.png")
    again, repeated, notes = made(impasto, "--from", "first.png", *named)
    assert np.array_equal(again, pixels) and repeated == fields and fields["Variant"] == "base"
    assert "made with" not in notes and "Not repeated" not in notes
    assert "with --reference" in impasto.refused("generate", "--from", "first.png", *named[:2])


@pytest.mark.parametrize("precision", ["auto", "f32"])
def test_weights_are_widened_again_only_if_they_were(impasto, precision):
    model, *_ = write_comfyui("z-image", "models")
    save({key: tensor.bfloat16() for key, tensor in own_state("z-image").items()}, model)
    save(kohya(matrices(own_state("z-image"))), "models/loras/ink.safetensors")
    pixels, fields, _ = made(
        impasto, "<lora:ink:0.3>", "-m", model, *QUICK, "--precision", precision, "-o", "first.png"
    )
    again, repeated, notes = made(impasto, "--from", "first.png", "-m", model)
    assert np.array_equal(again, pixels) and repeated == fields and "Not repeated" not in notes
    assert ("Exact weights" in fields) == (precision == "f32")


@pytest.mark.parametrize(("name", "log_shift", "guidance"), [("flux1", 1.15, 2.5), ("flux1-schnell", 1, None)])
def test_forges_flux(impasto, name, log_shift, guidance):
    picture_with(
        "parameters",
        f"{PROMPT}\nSteps: 2, Sampler: Euler, Schedule type: Simple, CFG scale: 1, Distilled CFG Scale: 2.5, Seed: 7, "
        f"Size: 32x32, Model: {name}, Version: f2.0.1v1.10.1-previous-669, Module 1: ae, Module 2: t5xxl_fp16, "
        "Module 3: clip_l",
    )
    pixels, _, notes = made(impasto, "--from", "old.png", "--models", small_file(name).parents[1])
    own = ("--shift", math.exp(log_shift), *(("--guidance", guidance) if guidance else ()))
    assert np.array_equal(pixels, made(impasto, PROMPT, "-m", small_file(name), *QUICK, *own)[0])
    assert "Not repeated" not in notes and "made with" not in notes


def comfyui_graph(name, **changes):
    nodes = {
        "model": ("UNETLoader", {"unet_name": f"{name}.safetensors"}),
        "clip": ("DualCLIPLoader", {"clip_name1": "t5xxl_fp16.safetensors", "clip_name2": "clip_l.safetensors"}),
        "vae": ("VAELoader", {"vae_name": "ae.safetensors"}),
        "text": ("CLIPTextEncode", {"text": PROMPT, "clip": ["clip", 0]}),
        "told": ("FluxGuidance", {"guidance": 2.5, "conditioning": ["text", 0]}),
        "patched": ("PrimitiveNode", {"model": ["model", 0]}),
        "guider": ("BasicGuider", {"model": ["patched", 0], "conditioning": ["told", 0]}),
        "noise": ("RandomNoise", {"noise_seed": 7}),
        "sampler": ("KSamplerSelect", {"sampler_name": "euler"}),
        "sigmas": ("BasicScheduler", {"scheduler": "simple", "steps": 2, "denoise": 1}),
        "latent_image": ("EmptySD3LatentImage", {"width": 32, "height": 32, "batch_size": 1}),
        "run": ("SamplerCustomAdvanced", {n: [n, 0] for n in ("noise", "guider", "sampler", "sigmas", "latent_image")}),
        "decode": ("VAEDecode", {"samples": ["run", 0], "vae": ["vae", 0]}),
        "save": ("SaveImage", {"images": ["decode", 0]}),
    }
    graph = {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in (nodes | changes).items()}
    picture_with("prompt", json.dumps(graph))


def test_comfyuis_flux1(impasto):
    repeat = ("--from", "old.png", "--models", small_file("flux1").parents[1])
    comfyui_graph("flux1")
    _, fields, notes = made(impasto, *repeat)
    assert float(fields["Shift"]) == pytest.approx(math.exp(1.15)) and fields["Distilled CFG Scale"] == "2.5"
    assert "Not repeated" not in notes and "made with" not in notes
    sizes = {"width": 256, "height": 256, "base_shift": 0.4, "max_shift": 1.2}
    comfyui_graph("flux1", patched=("ModelSamplingFlux", {"model": ["model", 0], **sizes}))
    assert float(made(impasto, *repeat)[1]["Shift"]) == pytest.approx(math.exp(0.4))


def test_comfyuis_klein_with_a_reference(impasto):
    comfyui_graph(
        "flux2",
        clip=("CLIPLoader", {"clip_name": "qwen_3_4b.safetensors"}),
        vae=("VAELoader", {"vae_name": "flux2-vae.safetensors"}),
        told=("ReferenceLatent", {"conditioning": ["text", 0]}),
        sigmas=("Flux2Scheduler", {"steps": 2, "width": 32, "height": 32}),
    )
    repeat, reference = ("--from", "old.png", "--models", small_file("flux2").parents[1]), ("--reference", "old.png")
    assert "with --reference" in impasto.refused("generate", *repeat)
    pixels, _, notes = made(impasto, *repeat, *reference)
    want, _, _ = made(impasto, PROMPT, "-m", small_file("flux2"), *QUICK, "--rng", "cpu", *reference)
    assert np.array_equal(pixels, want) and "Not repeated" not in notes


@pytest.mark.parametrize("is_transformer", [True, False])
def test_the_model_decides_whether_comfyuis_marks_need_escaping(impasto, tiny, is_transformer):
    """Here the graph's nodes suggest the other kind of model."""
    comfyui_graph(
        "model", told=("PrimitiveNode", {"conditioning": ["text", 0]}), **{"clip": ("", {})} if is_transformer else {}
    )
    model = small_file("z-image") if is_transformer else tiny
    (path,) = impasto.json("generate", "--from", "old.png", "-m", model, "--allow-missing", *CPU)["images"]
    with Image.open(path) as image:
        prompt, _, _ = parse_parameters(image.info["parameters"])
    assert prompt == (PROMPT if is_transformer else r"a \[fox|owl\] and \#ff8800")


def test_8_bit_attention_comes_back_where_the_device_has_it(impasto, monkeypatch):
    picture_with("parameters", "a\nSteps: 1, Seed: 1, Size: 16x16, Model: demo, Attention: 8bit, Version: Impasto 1")
    _, fields, notes = made(impasto, "--from", "old.png")
    assert "Attention" not in fields and "made with 8-bit attention, and this one without" in notes
    assert "cpu has no 8-bit attention" in impasto.refused("generate", "--from", "old.png", "--attention", "8bit", *CPU)
    monkeypatch.setattr("impasto.pipeline.devices.DeviceOptions.check_attention", lambda *_: None)
    assert made(impasto, "--from", "old.png")[1]["Attention"] == "8bit"
    assert "Attention" not in made(impasto, "--from", "old.png", "--attention", "auto")[1]
