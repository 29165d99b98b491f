"""The ways that people store transformers and their parts."""

import os
import shutil

import diffusers.loaders.single_file_utils as converters
import numpy as np
import pytest
import torch
from support.checkpoints import read_layout, tiny_file, tiny_pipeline
from support.layouts import layout_file
from support.transformers import (
    FAMILIES,
    own_names,
    part_files,
    save,
    small_file,
    small_folder,
    small_pipeline,
    write_all_in_one,
    write_comfyui,
)

from impasto import ModelError, RequestError
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.sources import separate_part
from impasto.families.registry import published

every_family = pytest.mark.parametrize("name", FAMILIES)


def assert_same_weights(got, want):
    assert {role: set(own) for role, own in got.tensors.items()} == {
        role: set(own) for role, own in want.tensors.items()
    }
    for role, own in want.tensors.items():
        assert all(np.array_equal(got.tensors[role][key].read().ravel(), t.read().ravel()) for key, t in own.items())


@pytest.mark.parametrize(("name", "converter"), [("z-image", "z_image"), ("flux2", "flux2")])
def test_diffusers_reads_the_tests_single_files(name, converter):
    state = small_pipeline(name).transformer.state_dict()
    back = getattr(converters, f"convert_{converter}_transformer_checkpoint_to_diffusers")(own_names(name, state))
    assert back.keys() == state.keys() and all(torch.equal(back[key], state[key]) for key in state)


@every_family
def test_every_way_of_storing_gives_the_same_weights(name, tmp_path):
    want, (denoiser, *encoders, vae) = open_checkpoint(small_folder(name)), write_comfyui(name, tmp_path / "models")
    state = small_pipeline(name).transformer.state_dict()
    prefixed = {
        f"model.diffusion_model.{key.replace('.scale', '.weight')}": t for key, t in own_names(name, state).items()
    }
    (flat := tmp_path / "flat").mkdir()
    for path in (denoiser, *encoders, vae):
        shutil.copy(path, flat)
    for got in (
        open_checkpoint(denoiser),
        open_checkpoint(flat / denoiser.name),
        open_checkpoint(write_all_in_one(name, tmp_path / "whole.safetensors")),
        open_checkpoint(save(prefixed, tmp_path / "a.safetensors"), models=ModelFolder(tmp_path / "models")),
        open_checkpoint(save(state, tmp_path / "b.safetensors"), text_encoders=encoders[::-1], vae=vae),
        open_checkpoint(small_folder(name) / "transformer", text_encoders=[small_folder(name)], vae=small_folder(name)),
    ):
        assert got.architecture.key == want.architecture.key
        assert_same_weights(got, want)


@pytest.mark.parametrize("place", ["own.safetensors", "transformer", "transformer/diffusion_pytorch_model.safetensors"])
def test_a_denoiser_takes_the_parts_of_the_diffusers_folder_that_it_lies_in(place, tmp_path):
    folder = shutil.copytree(small_folder("flux1"), tmp_path / "clone", copy_function=os.link)
    os.link(small_file("flux1"), folder / "own.safetensors")
    got = open_checkpoint(folder / place)
    assert_same_weights(got, open_checkpoint(folder))
    assert not any(separate_part(got, role) for role in got.tensors)
    assert {path.parent.name for path in got.borrowed} == {"text_encoder", "text_encoder_2", "vae"}


def test_a_text_encoder_is_found_as_a_folder_of_shards(tmp_path):
    denoiser, qwen, _ = write_comfyui("z-image", tmp_path)
    small_pipeline("z-image").text_encoder.save_pretrained(qwen.with_name("Qwen3-4B"), max_shard_size="1MB")
    qwen.unlink()
    assert len(list(qwen.parent.glob("*/*.safetensors"))) > 1
    assert_same_weights(got := open_checkpoint(denoiser), open_checkpoint(small_folder("z-image")))
    assert separate_part(got, "text encoder 1") == "Qwen3-4B"


def test_only_the_layers_that_are_read_are_kept():
    names = open_checkpoint(small_file("flux2")).tensors["text encoder 1"]
    assert max(int(name.split(".")[1]) for name in names if name.startswith("layers.")) == 26


def test_a_missing_part_is_named_with_where_it_is_published(tmp_path):
    denoiser, clip, t5, vae = write_comfyui("flux1", tmp_path)
    vae.unlink()
    with pytest.raises(ModelError, match=r"lacks its VAE.*ae\.safetensors in black-forest-labs.*--vae"):
        open_checkpoint(denoiser)
    t5.unlink()
    with pytest.raises(ModelError, match=r"lacks its text encoder, T5-XXL.*flux_text_encoders.*--text-encoder"):
        open_checkpoint(denoiser, text_encoders=[clip])
    assert open_checkpoint(denoiser, need_vae=False, need_text=False).tensors["text encoder 2"] == {}


def test_among_several_parts_the_name_decides_or_else_the_user(tmp_path):
    denoiser, qwen, vae = write_comfyui("z-image", tmp_path)
    for twin in (vae.with_name("sd3_vae.safetensors"), qwen.with_name("Qwen3-4B-Instruct.safetensors")):
        os.link(vae if twin.parent == vae.parent else qwen, twin)
    halved = {key: tensor.half() for key, tensor in part_files("z-image")["text_encoders/qwen_3_4b"].items()}
    save(halved, qwen.with_name("Qwen3-4B-fp16.safetensors"))
    qwen.with_name("broken.safetensors").write_bytes(b"half a download")
    notes = " ".join(open_checkpoint(denoiser).notes)
    assert "encoder is qwen_3_4b.safetensors" in notes and "VAE is ae.safetensors" in notes
    vae.rename(vae.with_name("flux-sharp.safetensors"))
    assert "VAE is flux-sharp.safetensors" in " ".join(open_checkpoint(denoiser).notes)
    os.link(vae.with_name("flux-sharp.safetensors"), vae.with_name("flux-soft.safetensors"))
    with pytest.raises(ModelError, match=r"both flux-sharp.* and flux-soft.* Say which with --vae"):
        open_checkpoint(denoiser)


def test_a_part_of_another_family_is_refused():
    clip = small_file("flux1").parents[1] / "text_encoders" / "clip_l.safetensors"
    with pytest.raises(ModelError, match=r"clip_l.safetensors is a text encoder that does not fit .* needs Qwen3-4B"):
        open_checkpoint(small_file("z-image"), text_encoders=[clip])
    with pytest.raises(ModelError, match="the VAE has 32 latent channels"):
        open_checkpoint(small_file("z-image"), vae=small_folder("flux2"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"double_blocks.0.img_attn.gate.weight": torch.ones(64)},
            "unknown tensors, such as 'double_blocks.0.img_attn.gate",
        ),
        ({"single_blocks.0.linear1.weight": torch.ones(65, 64)}, r"linear1.weight has shape \[65, 64\]"),
        ({"x_embedder.weight": torch.ones(64, 128)}, "are the same layer"),
        ({"txt_in.weight_scale": torch.ones(3)}, "txt_in"),
        ({"guidance_in.in_layer.weight": torch.ones(64, 256)}, "FLUX.2 dev"),
    ],
)
def test_a_tensor_that_nothing_consumes_is_an_error(change, message, tmp_path):
    tensors = part_files("flux2")["diffusion_models/flux2"] | change
    with pytest.raises(ModelError, match=message):
        open_checkpoint(save(tensors, tmp_path / "odd.safetensors"), need_vae=False, need_text=False)


@pytest.mark.parametrize(
    ("name", "stem", "variant", "steps", "cfg_scale"),
    [
        ("z-image", "z_image_turbo_bf16", "turbo", 8, 1),
        ("z-image", "z_image_bf16", "base", 50, 5),
        ("z-image", "z-image-Q4_K_M", "base", 50, 5),
        ("z-image", "z_image_realism_v2", None, 8, 1),
        ("flux2", "flux-2-klein-4b-fp8", "distilled", 4, 1),
        ("z-image", "z_image_de_turbo_v1_bf16", "base", 50, 5),
        ("z-image", "arcade_turbo", "turbo", 8, 1),
        ("flux2", "klein-4b-undistilled", "base", 50, 4),
        ("flux2", "flux-2-klein-base-9b", "base", 50, 4),
        ("flux1", "flux1-dev", "dev", 28, 1),
        ("flux1", "flux1-dev-kontext_fp8_scaled", "kontext", 28, 1),
        ("flux1-schnell", "flux1-schnell-fp8", "schnell", 4, 1),
        ("flux1-schnell", "anything", None, 4, 1),
        ("flux1-schnell", "flux-dev-de-distill-Q8_0", "base", 28, 3.5),
        ("flux1-schnell", "LibreFLUX-schnell", "base", 28, 3.5),
        ("flux1-fill", "anything", "fill", 50, 1),
    ],
)
def test_variants_have_their_own_defaults(name, stem, variant, steps, cfg_scale, tmp_path):
    os.link(small_file(name), path := tmp_path / f"{stem}.safetensors")
    model = open_checkpoint(path, need_vae=False, need_text=False)
    assert model.architecture.defaults(model.training)[:2] == (steps, cfg_scale)
    assert model.training.variant == (variant or {"z-image": "turbo", "flux1-schnell": "schnell"}[name])
    assert any("--variant" in note for note in model.notes) == (variant is None)


def test_a_folders_shift_or_a_files_own_name_tells_its_variant(tmp_path):
    folder = shutil.copytree(small_folder("z-image"), tmp_path / "mine", copy_function=os.link)
    (schedule := folder / "scheduler" / "scheduler_config.json").unlink()
    schedule.write_text('{"shift": 6.0}')
    assert open_checkpoint(folder).training == open_checkpoint(small_file("z-image"), variant="base").training
    (cached := tmp_path / "models--Comfy-Org--z_image").mkdir()
    os.link(small_file("z-image"), path := cached / "z_image_turbo_bf16.safetensors")
    assert open_checkpoint(path, need_vae=False, need_text=False).training.variant == "turbo"


def test_the_user_names_a_variant_that_the_tensors_allow():
    assert open_checkpoint(small_folder("flux2"), variant="Distilled").training.variant == "distilled"
    with pytest.raises(RequestError, match="Choose from: dev, kontext"):
        open_checkpoint(small_file("flux1"), variant="schnell")
    with pytest.raises(RequestError, match="SD 1 has no variants"):
        open_checkpoint(None, variant="turbo")


_FLUX1_PARTS = ("clip-l-comfy", "t5xxl", "vae-flux1")


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("z-image", ("z-image", "qwen3-4b", "vae-flux1")),
        ("z-image", ("z-image-fp8-scaled", "qwen3-4b", "vae-flux1")),
        ("z-image", ("gguf-sdcpp-z-image-q4_k", "gguf-llamacpp-qwen3-4b-q8_0", "vae-flux1")),
        ("z-image", ("diffusers-z-image", "qwen3-4b", "vae-flux1")),
        ("flux2-klein-4b", ("flux2-klein-4b", "qwen3-4b", "qwen3-8b", "vae-flux1", "vae-flux2")),
        ("flux2-klein-4b", ("flux2-klein-4b-fp8", "qwen3-4b", "diffusers-vae-flux2")),
        ("flux2-klein-4b", ("gguf-comfy-flux2-klein-4b-q8_0", "qwen3-4b", "vae-flux2")),
        ("flux2-klein-4b", ("diffusers-flux2-klein-4b", "qwen3-4b", "vae-flux2")),
        ("flux2-klein-9b", ("flux2-klein-9b", "qwen3-4b", "qwen3-8b", "qwen3-vl-8b", "vae-flux2")),
        ("flux1", ("flux1-dev", *_FLUX1_PARTS)),
        ("flux1", ("flux1-schnell", *_FLUX1_PARTS)),
        ("flux1", ("diffusers-flux1", *_FLUX1_PARTS)),
        ("flux1", ("flux1-dev-fp8-scaled", "clip-l-comfy", "t5xxl-fp8-scaled", "vae-flux1")),
        ("flux1", ("gguf-comfy-flux1-q6_k", "clip-l-comfy", "gguf-llamacpp-t5xxl-q8_0", "vae-flux1")),
        ("flux1", ("gguf-comfy-flux1-q8_0", *_FLUX1_PARTS)),
    ],
)
def test_every_published_layout_is_recognised_with_no_key_left_over(name, layouts, tmp_path):
    for part in layouts[1:]:
        layout_file(part, tmp_path / ("vae" if "vae" in part else "text_encoders"))
    model = open_checkpoint(layout_file(layouts[0], tmp_path / "diffusion_models"))
    usual, _ = published()[name]
    assert (model.architecture.key, model.architecture.vae) == (name, usual.vae)
    assert [each.config.width for each in model.architecture.encoders()] == [
        each.config.width for each in usual.encoders()
    ]


@pytest.mark.parametrize(
    ("source", "own"),
    [
        ("diffusers-z-image", "z-image"),
        ("diffusers-flux2-klein-4b", "flux2-klein-4b"),
        ("diffusers-flux1", "flux1-dev"),
    ],
)
def test_converting_gives_the_names_and_shapes_of_the_makers_files(source, own, tmp_path):
    model = open_checkpoint(layout_file(source, tmp_path), need_vae=False, need_text=False)
    entries = model.architecture.single_file(model.tensors, model.training, gguf=False).entries
    assert {entry.key: entry.shape for entry in entries} == {key: shape for key, (_, shape) in read_layout(own).items()}


@pytest.mark.parametrize("layout", ["controlnet-flux1-instantx-union"])
def test_relatives_are_refused(layout, tmp_path):
    with pytest.raises(ModelError, match=r"is a ControlNet for FLUX\.1\. Pass it with --control"):
        open_checkpoint(layout_file(layout, tmp_path), need_vae=False, need_text=False)


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_lone_unet_takes_its_text_encoders_from_other_files(name, tmp_path):
    pipeline = tiny_pipeline(name)
    modules = [pipeline.text_encoder, *([pipeline.text_encoder_2] if name == "sdxl" else [])]
    encoders = [save(each.state_dict(), tmp_path / f"{n}.safetensors") for n, each in enumerate(modules)]
    unet = save(pipeline.unet.state_dict(), tmp_path / "unet.safetensors")
    with pytest.raises(ModelError, match=r"lacks its text encoder, CLIP-L.*--text-encoder"):
        open_checkpoint(unet, vae=tiny_file(name))
    got, want = open_checkpoint(unet, text_encoders=encoders, vae=tiny_file(name)), open_checkpoint(tiny_file(name))
    assert got.architecture == want.architecture
    assert_same_weights(got, want)
