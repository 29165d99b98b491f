"""The C library draws the pixels that Python draws."""

import json
import re

import diffusers
import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from support import library
from support.addons import original_taesd
from support.checkpoints import single_file_tensors, tiny_file, tiny_folder, tiny_pipeline, write_tensors
from support.library import PROMPT, SAMPLE, assert_same_pixels, demo_file, draw, export, pythons
from support.loras import lora_tensors, write_arrays, write_lora
from support.oracles import seeded_module
from support.pipelines import blots

from impasto import Pipeline
from impasto.checkpoints.loading import open_checkpoint
from impasto.cli.main import main

LONG = "a green star, " * 22 + "and a (red triangle:0.7) on a blue background"
full = pytest.mark.full


def soft_mask():
    levels = np.zeros((64, 64), np.uint8)
    levels[11:40, 20:50] = np.linspace(60, 255, 30)
    return Image.fromarray(levels)


CASES = [
    {"sampler": "dpm++2m", "scheduler": "karras", "prompt": LONG, "negative_prompt": "a square", "steps": 3},
    {"sampler": "euler_a", "image": blots(64, 64), "mask": soft_mask(), "strength": 0.6, "steps": 4, "seed": 2**63 + 5},
    {"sampler": "lcm", "rng": "cpu", "cfg_scale": 1, "clip_skip": 2, "steps": 2},
    pytest.param({"prompt": LONG, "negative_prompt": "red BREAK blue", "steps": 8}, marks=full),
    pytest.param({"prompt": "", "scheduler": "leading", "steps": 1}, marks=full),
    pytest.param({"image": blots(64, 64), "strength": 1, "scheduler": "ays", "steps": 5}, marks=full),
    pytest.param({"image": blots(64, 64), "strength": 0, "sampler": "lcm", "steps": 4}, marks=full),
]


@pytest.mark.parametrize("settings", CASES)
def test_the_stored_sample_draws_pythons_pixels(tmp_path, settings):
    settings = {"prompt": PROMPT, "seed": 3} | settings
    prompt = settings.pop("prompt")
    assert_same_pixels(
        draw(tmp_path, SAMPLE, demo_file(), prompt, **settings).pixels, pythons(demo_file(), prompt, **settings)
    )


@pytest.mark.full
def test_sdxl_with_two_loras_from_a_bundle_that_the_command_writes(tmp_path):
    model, bundle = tiny_file("sdxl"), tmp_path / "sdxl 名.impasto"
    words = ["--format", "bundle", "-m", model, "-o", bundle, "--size", "40x24", "--max-tokens", 75]
    assert main(["export", *map(str, words)]) == 0
    architecture = open_checkpoint(model).architecture
    first = write_lora(tmp_path / "first.safetensors", architecture, "locon", naming="kohya-ldm")
    second = write_lora(tmp_path / "second.safetensors", architecture, naming="peft", seed=1)
    settings = {"width": 40, "height": 24, "steps": 2, "seed": 1, "cfg_scale": 3, "rng": "cpu"}
    words = ("--lora", f"{first}:0.8", "--lora-text-strength", 0.4, "--lora", second)
    want = pythons(model, load={"precision": "auto"}, loras={first: (0.4, 0.8), second: 1}, **settings)
    drawn = draw(tmp_path, bundle, model, PROMPT, *words, **settings)
    assert_same_pixels(drawn.pixels, want)
    assert "not used" not in drawn.notes  # though the first encoder's last layer never runs


def test_the_least_cap_streams_and_spills_and_draws_the_same(tmp_path):
    cache, settings = ("--cache", tmp_path / "cache"), {"steps": 2, "seed": 5}
    least = re.search(
        r"needs at least (\d+) MiB", library.refusal(SAMPLE, demo_file(), "-t", 2, "--max-memory", "1MiB", *cache)
    )[1]
    drawn = draw(
        tmp_path, SAMPLE, demo_file(), PROMPT, "--max-memory", f"{least}M", "--type", "q5_1", *cache, **settings
    )
    assert "of the UNet's weights are read at each use" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), load={"type": "q5_1"}, **settings))
    assert not any((tmp_path / "cache").iterdir())


@full
def test_every_cap_draws_the_same(tmp_path):
    bundle, settings = export(tmp_path / "demo.impasto", None, [(256, 192)]), {"steps": 2, "image": blots(256, 192)}
    words, notes = (bundle, demo_file(), PROMPT, "--cache", tmp_path, "--max-memory"), ""
    least = int(re.search(r"least (\d+) MiB", library.refusal(*words[:2], *words[3:], "1MiB", "-t", 2))[1])
    want = pythons(demo_file(), width=256, height=192, seed=0, **settings)
    for cap in (least + more for more in (0, 3, 6, 10, 20)):
        assert int(library.impasto_run(*words, f"{cap}MiB", "--memory", "--steps", 2, "-t", 2).stdout) <= cap << 20
        drawn = draw(tmp_path, *words, f"{cap}MiB", **settings)
        assert_same_pixels(drawn.pixels, want)
        notes += drawn.notes
    assert "keeps its largest layers in a file" in notes


@full
def test_more_steps_than_a_block_of_timesteps_and_every_schedule(tmp_path):
    bundle = export(tmp_path / "demo.impasto", None, steps=20)
    for name in json.loads(library.members_of(bundle)["manifest.json"])["settings"]["schedules"]:
        settings = {"scheduler": name, "steps": 19 if name == "normal" else 3, "seed": 1, "sampler": "dpm++2m"}
        assert_same_pixels(draw(tmp_path, bundle, demo_file(), **settings).pixels, pythons(demo_file(), **settings))


@full
@pytest.mark.parametrize(
    ("name", "plain"),
    [
        *((name, name) for name in ("sd15", "sd21", "sdxl", "sdxl-refiner", "lcm", "ssd-1b")),
        *(("sd15-inpaint", "sd15"), ("sd2-inpaint", "sd21"), ("sdxl-inpaint", "sdxl")),
    ],
)
def test_each_architecture(tmp_path, name, plain):
    """An inpainting model runs on the ordinary model's bundle."""
    bundle, quick = export(tmp_path / "own.impasto", tiny_file(plain)), {"steps": 2, "seed": 4, "cfg_scale": 3}
    for settings in ({}, {"image": blots(64, 64), "mask": soft_mask(), "negative_prompt": "fog"}):
        settings |= quick | {"sampler": "euler", "scheduler": "normal"}
        assert_same_pixels(
            draw(tmp_path, bundle, tiny_file(name), **settings).pixels, pythons(tiny_file(name), **settings)
        )


@full
def test_parts_from_files_of_their_own_under_diffusers_names(tmp_path):
    folder, settings = tiny_folder("sdxl"), {"steps": 2, "seed": 4, "cfg_scale": 3}
    unet, *parts = (
        next((folder / name).glob("*.safetensors")) for name in ("unet", "vae", "text_encoder", "text_encoder_2")
    )
    named = ("--vae", parts[0], "--text-encoder", parts[1], "--text-encoder", parts[2])
    drawn = draw(tmp_path, export(tmp_path / "own.impasto", tiny_file("sdxl")), unet, PROMPT, *named, **settings)
    assert_same_pixels(drawn.pixels, pythons(tiny_file("sdxl"), **settings))


@full
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_each_type_of_float_with_the_marks_of_v_and_zero_terminal_snr(tmp_path, dtype):
    tensors = {key: tensor.to(dtype) for key, tensor in single_file_tensors(tiny_pipeline("sd15")).items()}
    model = write_tensors(tmp_path / "model.safetensors", tensors | dict.fromkeys(("v_pred", "ztsnr"), torch.zeros(0)))
    settings = {"steps": 2, "seed": 4, "cfg_scale": 3}
    drawn = draw(tmp_path, export(tmp_path / "own.impasto", model), model, **settings)
    assert_same_pixels(drawn.pixels, pythons(model, **settings))


@full
@pytest.mark.parametrize("stored", ["q8_0", "q4_0", "q4_1", "q5_0", "bf16"])
def test_gguf_with_a_lora(tmp_path, stored):
    model, settings = demo_file(f"demo-{stored}.gguf", stored), {"steps": 2, "seed": 6}
    lora = write_lora(tmp_path / "ink.safetensors", open_checkpoint(model).architecture, size=0.1)
    drawn = draw(tmp_path, SAMPLE, model, PROMPT, "--lora", lora, **settings)
    assert_same_pixels(drawn.pixels, pythons(model, load={"precision": "auto"}, loras={lora: 1}, **settings))


@full
def test_k_quants_and_reshaped_filters(tmp_path):
    """ComfyUI-GGUF reshapes what has no whole blocks in its rows. Nothing here makes K-quants, so they are random."""
    kinds = [gguf.GGMLQuantizationType[f"Q{bits}_K"] for bits in range(2, 7)]
    writer, random = gguf.GGUFWriter(model := tmp_path / "model.gguf", "sd1"), np.random.default_rng(0)
    for index, (key, tensor) in enumerate(single_file_tensors(tiny_pipeline("sd15")).items()):
        if not (key.startswith("model.") and tensor.ndim > 1 and tensor.numel() % 256 == 0 and "_blocks" in key):
            writer.add_tensor(key, tensor.half().numpy())
            continue
        kind = kinds[index % 5]
        size, first = gguf.GGML_QUANT_SIZES[kind][1], {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(kind.name, 0)
        blocks = random.integers(256, size=(tensor.numel() // 256, size), dtype=np.uint8)
        blocks[:, first : first + 4] = np.float16([2e-5, 2e-5]).view(np.uint8)[: size - first]
        if whole := tensor.ndim == 2 and tensor.shape[1] % 256 == 0:
            blocks = blocks.reshape(len(tensor), -1)
        if not whole:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
        writer.add_tensor(key, blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    settings = {"steps": 2, "seed": 4, "cfg_scale": 3}
    drawn = draw(tmp_path, export(tmp_path / "own.impasto", tiny_file("sd15")), model, **settings)
    assert_same_pixels(drawn.pixels, pythons(model, load={"precision": "auto"}, **settings))


@full
def test_a_lora_whose_alpha_is_in_pefts_metadata_while_quantising(tmp_path):
    arrays = lora_tensors(open_checkpoint(demo_file()).architecture, naming="peft", size=0.05)
    config = {"unet.lora_alpha": 8, "unet.alpha_pattern": {"attn1.to_q": 2}, "text_encoder.lora_alpha": 1}
    lora = write_arrays(tmp_path / "ink.safetensors", arrays, {"lora_adapter_metadata": json.dumps(config)})
    for words, load in ((), {}), (("--type", "q8_0"), {"type": "q8_0"}):
        drawn = draw(tmp_path, SAMPLE, demo_file(), PROMPT, "--lora", lora, *words, steps=2, seed=1)
        assert_same_pixels(
            drawn.pixels, pythons(demo_file(), load={"precision": "auto"} | load, loras={lora: 1}, steps=2, seed=1)
        )


@full
@pytest.mark.skipif(bool(library.LAUNCHER), reason="another CPU takes other layers in int8")
def test_int8(tmp_path):
    """Rounding to bytes magnifies any difference, such as a build's fused multiplications, so errors are compared."""
    model, settings = tiny_file("sd15"), {"steps": 1, "seed": 1, "cfg_scale": 1}
    got = draw(
        tmp_path, export(tmp_path / "own.impasto", model), model, PROMPT, "--precision", "int8", **settings
    ).pixels.astype(int)
    narrow, wide = (pythons(model, load={"precision": name}, **settings) for name in ("int8", "f32"))
    assert 0.5 < np.abs(got - wide).mean() / np.abs(narrow.astype(int) - wide).mean() < 1.5


@full
@pytest.mark.parametrize("naming", ["diffusers", "original"])
def test_taesd_and_previews(tmp_path, naming):
    with torch.device("meta"):
        module = diffusers.AutoencoderTiny()
    seeded_module(module, "taesd")
    module.decoder.layers[-1].weight /= 16  # so that few pixels are clipped
    module.decoder.layers[-1].bias.fill_(0.5)
    tensors = module.state_dict() if naming == "diffusers" else original_taesd(module, "decoder")
    taesd, settings = write_tensors(tmp_path / "taesd.safetensors", tensors), {"steps": 2, "seed": 1}
    drawn = draw(tmp_path, SAMPLE, demo_file(), taesd=taesd, preview=tmp_path / "preview.png", **settings)
    assert_same_pixels(drawn.pixels, pythons(demo_file(), taesd=taesd, **settings))
    assert_same_pixels(np.asarray(Image.open(tmp_path / "preview.png")), drawn.pixels)


@full
def test_rough_previews(tmp_path):
    previews, settings = [], {"steps": 2, "seed": 1, "width": 64, "height": 64}
    Pipeline.load(demo_file(), device="cpu").generate(PROMPT, preview_every=1, on_event=previews.append, **settings)
    want = [event.image for event in previews if type(event).__name__ == "Preview"][-1]
    draw(tmp_path, SAMPLE, demo_file(), preview=tmp_path / "preview.png", **settings)
    assert np.abs(np.asarray(Image.open(tmp_path / "preview.png"), int) - np.asarray(want)).max() <= 1


@full
@pytest.mark.parametrize(
    ("name", "config", "metadata"),
    [
        ("mixVPred_v2", "", {}),
        ("mix-eps", "", {"modelspec.prediction_type": "v"}),
        ("mix", "model:\n  params:\n    # parameterization: eps\n    parameterization: 'v' # so\r\n", {}),
        ("mix", "", {"ss_v_parameterization": "True"}),
    ],
)
def test_the_prediction_is_found_as_python_finds_it(tmp_path, name, config, metadata):
    stored = open_checkpoint(demo_file()).tensors["unet"]["conv_in.weight"].file
    arrays = {key: tensor.read() for key, tensor in stored.tensors.items() if key != "v_pred"}
    recorded = {key: value for key, value in stored.metadata.items() if key.startswith("impasto.")}
    model = write_arrays(tmp_path / f"{name}.safetensors", arrays, recorded | metadata)
    if config:
        model.with_suffix(".yaml").write_text(config)
    assert_same_pixels(draw(tmp_path, SAMPLE, model, steps=2, seed=1).pixels, pythons(model, steps=2, seed=1))
