"""Parameters in each place where other programs keep them."""

import copy
import gzip
import io
import json
import random
import sys

import numpy as np
import pytest
from PIL import Image, features
from PIL.PngImagePlugin import PngInfo

from impasto import RequestError
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.images.save import encode_png
from impasto.pipeline.png_text.comfyui import graph_parameters
from impasto.pipeline.png_text.embedded import exif_with
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import restore
from impasto.pipeline.png_text.syntax import parse_parameters

TEXT = (
    "a café, 红色 \N{FOX FACE}\nNegative prompt: blur\nSteps: 2, Sampler: Euler a, CFG scale: 5, Seed: 12, Size: 64x48"
)
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 4), np.uint8)
PICTURE = Image.fromarray(NOISE[..., :3])
COMMENTS = {
    "big-endian": b"UNICODE\0" + TEXT.encode("utf-16-be"),
    "little-endian": b"UNICODE\0" + TEXT.encode("utf-16-le") + b"\0\0",
    "marked": b"UNICODE\0" + TEXT.encode("utf-16"),
    "called ASCII": b"ASCII\0\0\0" + TEXT.encode(),
    "undefined": bytes(8) + TEXT.encode(),
    "bare": TEXT.encode(),
}


def reread(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return read_picture(io.BytesIO(buffer.getvalue()), "picture")


def texts(**chunks):
    info = PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    return info


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", *["AVIF"] * ("avif" in features.get_supported())])
@pytest.mark.parametrize("comment", COMMENTS)
def test_exif_user_comment(comment, kind):
    exif = Image.Exif()
    exif[0x8769] = {0x9286: COMMENTS[comment]}
    assert reread(PICTURE, kind, exif=exif.tobytes()).info["parameters"] == TEXT


def test_what_impasto_writes_as_exif_is_a1111s():
    PICTURE.save(buffer := io.BytesIO(), "JPEG", exif=exif_with(TEXT))
    assert Image.open(buffer).getexif().get_ifd(0x8769)[0x9286] == COMMENTS["big-endian"]
    assert "parameters" not in reread(PICTURE, "JPEG", exif=exif_with(TEXT * 1000)).info


@pytest.mark.parametrize("kind", ["GIF", "JPEG"])
def test_comments(kind):
    assert reread(PICTURE, kind, comment=TEXT.encode()).info["parameters"] == TEXT
    assert "parameters" not in reread(PICTURE, kind, comment=b"Created with GIMP").info


def test_png_text_as_other_tools_rewrite_it():
    assert reread(PICTURE, "PNG", pnginfo=texts(Parameters=TEXT.encode())).info["parameters"] == TEXT
    latin = TEXT.replace(", 红色 \N{FOX FACE}", "")
    assert reread(PICTURE, "PNG", pnginfo=texts(parameters=latin)).info["parameters"] == latin


def hidden(signature, data, bands):
    bits = iter(f"{int.from_bytes(signature, 'big'):0120b}{8 * len(data):032b}" + "".join(f"{b:08b}" for b in data))
    pixels = NOISE.copy()
    places = ((y, x, band) for x in range(64) for y in range(48) for band in bands)
    for place, bit in zip(places, bits, strict=False):
        pixels[place] = pixels[place] & 254 | int(bit)
    return Image.fromarray(pixels if 3 in bands else pixels[..., :3])


@pytest.mark.parametrize(("where", "bands"), [(b"png", [3]), (b"rgb", [0, 1, 2])])
def test_stealth_info(where, bands):
    for how, data in {b"info": TEXT.encode(), b"comp": gzip.compress(TEXT.encode())}.items():
        assert reread(hidden(b"stealth_" + where + how, data, bands), "PNG").info["parameters"] == TEXT
    assert "parameters" not in reread(hidden(b"stealth_" + where + b"comp", b"not gzip", bands), "PNG").info


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_beside_the_picture(encoding, tmp_path):
    PICTURE.save(path := tmp_path / "00001-v1.5.jpg")
    path.with_suffix(".txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode(encoding))
    assert read_picture(path, "picture").info["parameters"] == TEXT
    path.with_suffix(".txt").write_text("a caption for training: fox, red: yes, size: small")
    assert "parameters" not in read_picture(path, "picture").info


def test_lines_that_an_extension_adds_after_the_settings():
    assert parse_parameters(f"{TEXT}\nTemplate: a {{fox|cat}}\nNegative Template: blur") == parse_parameters(TEXT)


def test_heic_is_read_or_its_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif.HeifImagePlugin", None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.raises(RequestError, match="pip install pillow-heif"):
        read_picture(io.BytesIO(b"\0\0\0\x18ftypheic" + bytes(40)), "image")
    monkeypatch.undo()
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(buffer := io.BytesIO(), exif=exif_with(TEXT))
    picture = read_picture(io.BytesIO(buffer.getvalue()), "image")
    assert picture.size == (64, 48) and picture.getpixel((9, 9))[0] > 250 and picture.info["parameters"] == TEXT


def node(kind, **inputs):
    return {"class_type": kind, "inputs": {k: [v[1:], 0] if str(v)[0] == "@" else v for k, v in inputs.items()}}


SAMPLING = {"seed": 7, "steps": 20, "cfg": 8.0, "sampler_name": "dpmpp_2m_sde_gpu", "scheduler": "karras"}
PROMPTS = {"model": "@lora", "positive": "@good", "negative": "@bad"}
GRAPH = {
    "model": node("CheckpointLoaderSimple", ckpt_name="SD1.5\\dream.safetensors"),
    "lora": node(
        "LoraLoader", model="@model", clip="@model", lora_name="a\\ink.pt", strength_model=0.5, strength_clip=1
    ),
    "skip": node("CLIPSetLastLayer", clip="@lora", stop_at_clip_layer=-2),
    "bad": node("CLIPTextEncode", clip="@skip", text="blur"),
    "good": node("CLIPTextEncode", clip="@skip", text="a [red] (fox:1.2)"),
    "unused": node("CLIPTextEncode", clip="@skip", text="a cat"),
    "empty": node("EmptyLatentImage", width=512, height=768, batch_size=1),
    "sampler": node("KSampler", **PROMPTS, **SAMPLING, latent_image="@empty", denoise=1.0),
    "decode": node("VAEDecode", samples="@sampler", vae="@model"),
    "save": node("SaveImage", images="@decode"),
}
SETTINGS = {
    "steps": 20,
    "sampler": "DPM++ 2M SDE",
    "scheduler": "karras",
    "cfg_scale": 8,
    "seed": 7,
    "width": 512,
    "height": 768,
    "model": "SD1.5\\dream.safetensors",
    "clip_skip": 2,
    "rng": "cpu",
}


def restored(graph):
    recipe = Recipe.of(reread(PICTURE, "PNG", pnginfo=texts(prompt=json.dumps(graph))), "a.png")
    return recipe, restore(recipe, {}, lambda kind, file: file.name)


def test_a_plain_comfyui_graph():
    recipe, found = restored(GRAPH)
    assert recipe.prompt.split() == ["a", r"\[red\]", "(fox:1.2)", "<lora:a/ink:1:0.5>"]
    assert recipe.negative_prompt == "blur"
    assert (found.values, found.missing, found.unrepeated) == (SETTINGS, {}, {})
    exif = Image.Exif()
    exif[0x0110] = f"prompt:{json.dumps(GRAPH)}"
    assert Recipe.of(reread(PICTURE, "WEBP", exif=exif), "a.webp") == recipe
    copied = Image.open(io.BytesIO(encode_png(reread(PICTURE, "PNG", pnginfo=texts(prompt="{}", workflow="{}")), "")))
    assert copied.info == {"prompt": "{}", "workflow": "{}"}


def test_comfyuis_second_pass_own_vae_and_other_nodes():
    graph = GRAPH | {
        "larger": node("LatentUpscale", samples="@sampler", upscale_method="bilinear", width=768, height=1152),
        "patch": node("SomePatch", model="@lora"),
        "second": node("KSampler", **PROMPTS | {"model": "@patch"}, **SAMPLING, latent_image="@larger", denoise=0.5),
        "vae": node("VAELoader", vae_name="ft.pt"),
        "decode": node("VAEDecode", samples="@second", vae="@vae"),
    }
    hires = {"hires_scale": 1.5, "hires_steps": 20, "hires_strength": 0.5, "hires_upscaler": "latent"}
    found = restored(graph)[1]
    assert (found.values, found.unrepeated) == (SETTINGS | hires | {"vae": "ft.pt"}, {"ComfyUI nodes": "SomePatch"})


@pytest.mark.parametrize(
    ("kind", "inputs", "settings"),
    [
        ("Discrete", {"sampling": "v_prediction", "zsnr": True}, {"prediction": "v", "zero_terminal_snr": True}),
        ("SD3", {"shift": 2.5}, {"prediction": "flow", "shift": 2.5}),
    ],
)
def test_what_comfyui_was_told_of_the_training(kind, inputs, settings):
    sampler = {**GRAPH["sampler"], "inputs": GRAPH["sampler"]["inputs"] | {"model": ["told", 0]}}
    found = restored(GRAPH | {"told": node(f"ModelSampling{kind}", model="@lora", **inputs), "sampler": sampler})[1]
    assert (found.values, found.unrepeated) == (SETTINGS | settings, {})


def test_comfyuis_custom_sampler():
    graph = GRAPH | {
        "noise": node("RandomNoise", noise_seed="@number"),
        "number": node("PrimitiveInt", value=7),
        "guider": node("CFGGuider", **PROMPTS, cfg=8),
        "rule": node("KSamplerSelect", sampler_name="dpmpp_2m_sde"),
        "sigmas": node("BasicScheduler", model="@lora", scheduler="karras", steps=20, denoise=1),
        "sampler": node(
            "SamplerCustomAdvanced",
            noise="@noise",
            guider="@guider",
            sampler="@rule",
            sigmas="@sigmas",
            latent_image="@empty",
        ),
    }
    assert restored(graph)[1] == restored(GRAPH)[1]


def test_a_graph_whose_prompt_is_computed_is_refused():
    with pytest.raises(RequestError, match="holds a ComfyUI graph"):
        restored(GRAPH | {"good": node("CLIPTextEncode", text="@wild"), "wild": node("Wildcards", text="__animal__")})


def test_a_mutated_graph_is_read_or_passed_over():
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        graph = copy.deepcopy(GRAPH)
        inputs = graph[chance.choice(list(graph))]["inputs"]
        inputs[chance.choice(list(inputs))] = chance.choice([None, [], {}, "x", 1e999, [chance.choice(list(graph)), 0]])
        if text := graph_parameters(json.dumps(graph)):
            restore(Recipe.parse(text), {}, lambda kind, file: None)
        outcomes.add(type(text))
    assert outcomes == {str, type(None)}


def test_forges_modules_are_told_apart_by_their_folders():
    files = {("VAE", "ae"), ("text encoder", "clip_l"), ("text encoder", "t5xxl_fp16")}
    recipe = Recipe.parse("a\nSteps: 2, Module 1: clip_l, Module 2: ae, Module 3: t5xxl_fp16")
    found = restore(recipe, {}, lambda kind, file: file.name if (kind, file.name) in files else None)
    assert found.values == {"steps": 2, "vae": "ae", "text_encoders": ["clip_l", "t5xxl_fp16"]}
    assert not found.missing and not found.unrepeated
