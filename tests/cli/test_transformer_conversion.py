"""convert and inspect on diffusion transformers, and the features that refuse them."""

import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.addons import controlnet_file
from support.layouts import layout_file
from support.transformers import FAMILIES, part_files, save, small_file, small_folder

from impasto.checkpoints.loading import open_checkpoint

QUICK = ("-W", 32, "-H", 32, "--steps", 2, "-s", 7, "--device", "cpu", "-t", 1)


def picture(impasto, model, *words):
    return np.asarray(Image.open(impasto.json("generate", "a fox", "-m", model, *QUICK, *words)["images"][0]))


def edit(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.unlink()  # it is a link to a shared file
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.full
def test_a_folder_becomes_comfyuis_all_in_one_file(impasto, name):
    impasto("convert", small_folder(name), "-o", "whole.safetensors")
    got, (own, *_) = load_file("whole.safetensors"), part_files(name).values()
    denoiser = {key.removeprefix("model.diffusion_model."): t for key, t in got.items() if key.startswith("model.")}
    assert denoiser.keys() == own.keys() and all(torch.equal(denoiser[key], own[key]) for key in own)
    tables = ["qwen3_4b.transformer.model.norm"]  # no job reads it, and ComfyUI expects it
    if name == "flux1":
        tables = ["t5xxl.transformer.shared", "clip_l.transformer.text_model.final_layer_norm"]
    assert {"vae.decoder.mid.attn_1.q.weight", *(f"text_encoders.{each}.weight" for each in tables)} <= got.keys()
    converted, source = open_checkpoint("whole.safetensors"), open_checkpoint(small_folder(name))
    assert (converted.architecture, converted.training) == (source.architecture, source.training)


@pytest.mark.full
def test_what_shapes_do_not_show_is_recorded(impasto):
    folder = Path(shutil.copytree(small_folder("z-image"), "mine", copy_function=os.link))
    edit(folder / "transformer" / "config.json", rope_theta=50.0, axes_dims=[16, 8, 8])
    edit(folder / "scheduler" / "scheduler_config.json", shift=1.5)
    edit(folder / "text_encoder" / "config.json", rms_norm_eps=0.01)
    edit(folder / "vae" / "config.json", shift_factor=0.3, norm_num_groups=4)
    impasto("convert", folder, "--variant", "base", "-o", "turbo.gguf")
    assert np.array_equal(picture(impasto, "turbo.gguf"), picture(impasto, folder, "--variant", "base"))
    assert open_checkpoint("turbo.gguf", variant="turbo").training.shift == 3


def test_flux1_says_that_it_takes_no_controlnet(impasto):
    save({"controlnet_blocks.0.weight": torch.zeros(2, 2)}, "union.safetensors")
    Image.new("RGB", (32, 32)).save("edges.png")
    said = impasto.refused("generate", "a", "-m", small_file("flux1"), "--control", "union.safetensors", "edges.png")
    assert "which FLUX.1 does not take" in said and "Canny or Depth" in said


def test_a_variant_that_was_only_assumed_is_not_recorded(impasto):
    impasto("convert", small_file("flux2"), "-o", "klein-base.safetensors")
    assert impasto.json("inspect", "klein-base.safetensors")["variant"] == "base"
    impasto("convert", small_file("flux2"), "-o", "told-base.safetensors", "--variant", "distilled")
    assert impasto.json("inspect", "told-base.safetensors")["variant"] == "distilled"


def test_a_lone_denoiser_stays_one_unless_flags_name_its_parts(impasto):
    source, models = small_file("flux2"), small_file("flux2").parents[1]
    said = impasto("convert", source, "-o", "lone.safetensors").err
    assert load_file("lone.safetensors").keys() == load_file(source).keys() and "without the text encoder" in said
    impasto("convert", "flux2", "--models", models, "--vae", "flux2-vae", "-o", "two.safetensors")
    assert {key.split(".")[0] for key in load_file("two.safetensors")} == {"model", "vae"}
    assert impasto.json("inspect", "two.safetensors")["missing"] == ["text_encoder"]
    assert np.array_equal(picture(impasto, "two.safetensors", "--models", models), picture(impasto, source))


def test_a_lora_is_merged_into_the_rows_of_a_fused_layer(impasto):
    own = part_files("flux2")["diffusion_models/flux2"]
    state, draw = {key: tensor.bfloat16() for key, tensor in own.items()}, torch.Generator().manual_seed(0)
    up, down = (torch.randn(shape, generator=draw) / 20 for shape in ((64, 2), (2, 64)))
    layer = "transformer.transformer_blocks.0.attn.to_k"
    lora = save({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, "ink.safetensors")
    impasto("convert", save(state, "bf16.safetensors"), "--lora", f"{lora}:0.5", "-o", "inked.safetensors")
    got, fused = load_file("inked.safetensors"), "double_blocks.0.img_attn.qkv.weight"
    want = state.pop(fused).float()
    want[64:128] += 0.5 * up @ down
    torch.testing.assert_close(got.pop(fused), want, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(got, state, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "stated"), [("z-image", "lumina2"), ("flux2", "flux")])
def test_gguf_is_as_comfyui_gguf_has_it_and_converts_back(impasto, name, stated):
    state = {key: tensor.bfloat16() for key, tensor in part_files(name)[f"diffusion_models/{name}"].items()}
    impasto("convert", save(state, "bf16.safetensors"), "-o", "small.gguf", "--type", "q8_0")
    reader = gguf.GGUFReader("small.gguf")
    assert reader.fields["general.architecture"].contents() == stated
    impasto("convert", "small.gguf", "-o", "back.safetensors")
    back = load_file("back.safetensors")
    for tensor in reader.tensors:
        want = state[tensor.name].float().numpy()
        quantised = tensor.name.startswith(("layers.", "double_blocks.", "single_blocks."))
        assert tensor.tensor_type.name == ("F32" if want.size == want.shape[-1] else "Q8_0" if quantised else "BF16")
        got = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(got, want, atol=np.abs(want).max() / 120)
        np.testing.assert_allclose(back[tensor.name].float(), got, rtol=1e-3, atol=1e-7)
    assert back.keys() == state.keys()


def test_inspect_describes_models_and_their_parts(impasto):
    found = impasto.json("inspect", layout_file("flux1-dev-fp8-scaled", "diffusion_models"))
    assert (found["family"], found["variant"]) == ("flux1", "dev")
    assert found["missing"] == ["vae", "text_encoder", "text_encoder_2"]
    assert "scaled F8_E4M3" in found["networks"]["transformer"]["types"] and not found["ignored"]
    assert "t5xxl_fp16.safetensors in comfyanonymous" in " ".join(found["notes"])
    designs = {
        "gguf-llamacpp-t5xxl-q8_0": "T5, 24 layers of width 4096",
        "qwen3-4b": "Qwen3, 36 layers of width 2560",
        "vae-flux1": "16 latent channels, with the shapes for Z-Image, FLUX.1, Chroma",
    }
    for layout, design in designs.items():
        assert impasto.json("inspect", layout_file(layout, "vae" if "vae" in layout else "clip"))["design"] == design
    assert "Missing" in (said := impasto("inspect", found["path"]).out) and "Q8_0" in said


def test_what_is_only_for_unets_refuses_a_transformer_by_name(impasto, tiny):
    model, lone = small_file("z-image"), layout_file("z-image", "lone")
    Image.new("RGB", (32, 32)).save("hint.png")
    Path("words").mkdir()
    Path("words/ink.pt").touch()
    generate = ("generate", "a fox", "-m", model, *QUICK)
    for words in (
        ("export", "-m", lone, "-o", "onnx"),
        ("memory", "-m", "z-image", "--device", "tensorrt"),
        (*generate, "--device", "tensorrt"),
        (*generate, "--control", controlnet_file("sd15"), "hint.png"),
        (*generate, "--refiner", tiny),
        (*generate, "--embedding-dir", "words"),
    ):
        assert "Z-Image" in impasto.refused(*words)
    assert "z-image family" in impasto.refused("generate", "a", "-m", tiny, *QUICK, "--refiner", model)
    Path("words").rename("embeddings")
    parts = [word for each in model.parents[1].glob("text_encoders/*") for word in ("--text-encoder", each)]
    own = ("-m", model, *parts, "--vae", small_folder("z-image"), "--models", ".", *QUICK)
    assert "Z-Image takes no embeddings" in impasto.refused("generate", "a embedding:ink fox", *own)
