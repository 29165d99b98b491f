"""Tiny single files, whole and with the oddities of real ones."""

import hashlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils
from support.caps import capped
from support.checkpoints import (
    ldm_vae,
    single_file_tensors,
    tiny_file,
    tiny_folder,
    tiny_pipeline,
    write_layout,
    write_tensors,
)
from support.oracles import FAMILIES, network_names, plain_state, seeded_network
from support.roles import networks_of

from impasto.checkpoints import hub
from impasto.checkpoints.hashing import known_sha256, lora_hash, model_hash
from impasto.checkpoints.loading import open_checkpoint
from impasto.errors import ModelError, RequestError
from impasto.reports.describe import describe
from impasto.tensors.files.safetensors import SafetensorsFile

UNET, VAE = "model.diffusion_model.", "first_stage_model."


def assert_holds(tensors, module):
    state = plain_state(module)
    assert tensors.keys() == state.keys()
    for name, want in state.items():
        assert np.array_equal(tensors[name].read().reshape(want.shape), want.numpy()), name


@pytest.fixture
def edited(tmp_path):
    """Writes a tiny model's names and shapes, less those that contain `drop` and plus `add`, with zeros for values."""

    def edited(name, *, drop="\n", add=None, metadata=None):
        file = SafetensorsFile(tiny_file(name))
        layout = {key: (tensor.stored, tensor.shape) for key, tensor in file.tensors.items() if drop not in key}
        layout |= {key: entry if isinstance(entry, tuple) else ("F32", entry) for key, entry in (add or {}).items()}
        return write_layout(tmp_path / "edited.safetensors", layout, metadata=metadata)

    return edited


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_and_a_folder_give_the_models_own_tensors(name):
    file, folder = (open_checkpoint(write(name)) for write in (tiny_file, tiny_folder))
    assert file.architecture == folder.architecture
    assert (file.name, file.layout, folder.name, folder.layout) == (name, "single file", name, "diffusers folder")
    for checkpoint in (file, folder):
        assert checkpoint.architecture.family == FAMILIES[name]
        assert checkpoint.training.prediction == ("v" if name == "sd21" else "eps")
        assert checkpoint.training.distillation == ("lcm" if name == "lcm" else None)
        tensors = networks_of(checkpoint)
        for network, found in zip(network_names(name), tensors, strict=True):
            assert_holds(found, getattr(tiny_pipeline(name), network))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_diffusers_reads_the_tests_own_files_back(name):
    pipeline = tiny_pipeline(name)
    tensors = single_file_tensors(pipeline)
    converted = {
        "unet": single_file_utils.convert_ldm_unet_checkpoint(dict(tensors), pipeline.unet.config),
        "vae": single_file_utils.convert_ldm_vae_checkpoint(dict(tensors), pipeline.vae.config),
    }
    if name == "sdxl":
        convert, prefix = single_file_utils.convert_open_clip_checkpoint, "conditioner.embedders.1.model."
        width = pipeline.text_encoder_2.config.hidden_size
        assert tensors[f"{prefix}text_projection"].shape[0] == width
        converted["text_encoder_2"] = convert(pipeline.text_encoder_2, dict(tensors), prefix)
    for network, state in converted.items():
        for key, want in getattr(pipeline, network).state_dict().items():
            assert torch.equal(state[key].float().reshape(want.shape), want), key


def test_a_mix_of_stored_types_equals_the_same_values_in_float32(tmp_path):
    types = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.float32]
    mixed = {k: t.to(types[n % 5]) for n, (k, t) in enumerate(single_file_tensors(tiny_pipeline("sd21")).items())}
    wide = {key: tensor.float() for key, tensor in mixed.items()}
    mixed["cond_stage_model.model.position_ids"] = torch.arange(77)[None]
    a, b = (open_checkpoint(write_tensors(tmp_path / f"{n}.safetensors", t)) for n, t in enumerate((mixed, wide)))
    assert (a.architecture, a.training) == (b.architecture, b.training)
    for got, want in zip(networks_of(a), networks_of(b), strict=True):
        assert all(np.array_equal(got[name].read().astype(np.float32), want[name].read()) for name in want)
    assert set(describe(a.path)["networks"]["unet"]["types"]) == {"F64", "BF16", "F8_E4M3", "F16", "F32"}


def test_markers_set_the_prediction_and_an_explicit_one_wins(edited):
    path = edited("sdxl", add={"v_pred": [0], "ztsnr": ("I64", [0])})
    training = open_checkpoint(path).training
    assert (training.prediction, training.zero_terminal_snr) == ("v", True)
    assert open_checkpoint(path, prediction="eps").training.prediction == "eps"
    with pytest.raises(RequestError, match="eps, v"):
        open_checkpoint(path, prediction="x1")


@pytest.mark.parametrize(
    ("metadata", "sidecar", "prediction", "guessed"),
    [
        ({}, None, "eps", True),
        ({"modelspec.prediction_type": "v"}, None, "v", False),
        ({"modelspec.architecture": "stable-diffusion-v2-768-v"}, None, "v", False),
        ({}, 'model:\r\n  params:\r\n    parameterization: "v"\r\n', "v", False),
        ({}, "model:\n  params:\n    timesteps: 1000\n    # parameterization: v\n", "eps", False),
        ({"modelspec.prediction_type": "epsilon"}, "parameterization: v", "v", False),
    ],
)
def test_what_sd2_predicts(edited, metadata, sidecar, prediction, guessed):
    path = edited("sd21", metadata=metadata)
    if sidecar:
        path.with_suffix(".yaml").write_bytes(sidecar.encode())
    checkpoint = open_checkpoint(path)
    assert (checkpoint.training.prediction, checkpoint.training.native_size) == (
        (prediction, 768 if prediction == "v" else 512)
    )
    assert any("--prediction v" in note for note in checkpoint.notes) == guessed


def test_a_yaml_reads_the_same_however_it_was_saved(edited):
    path = edited("sd21")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        path.with_suffix(".yaml").write_bytes("parameterization: v\r\n\r\n# café\r\n".encode(encoding))
        assert open_checkpoint(path).training.prediction == "v", encoding


@pytest.mark.parametrize(("spread", "prediction"), [(0.085, "eps"), (0.095, "v")])
def test_the_sd2_rule_reads_the_last_self_attentions_norm(tmp_path, spread, prediction):
    tensors = single_file_tensors(tiny_pipeline("sd21"))
    tensors[f"{UNET}output_blocks.5.1.transformer_blocks.0.norm1.bias"] = torch.tensor([1 - spread, 1 + spread] * 32)
    assert open_checkpoint(write_tensors(tmp_path / "m.safetensors", tensors)).training.prediction == prediction


def test_ema_weights_are_not_the_default(tmp_path):
    tensors = single_file_tensors(tiny_pipeline("sd15"))
    ema = {f"model_ema.{key[6:].replace('.', '')}": -t for key, t in tensors.items() if key.startswith(UNET)}
    checkpoint = open_checkpoint(write_tensors(tmp_path / "m.safetensors", tensors | ema))
    assert_holds(checkpoint.tensors["unet"], tiny_pipeline("sd15").unet)
    assert any("EMA" in note for note in checkpoint.notes)
    assert describe(checkpoint.path)["ignored"] == sorted(ema)


def test_a_missing_vae(edited):
    path = edited("sd15", drop=VAE)
    with pytest.raises(ModelError, match=r"edited has no VAE\. Pass one with --vae"):
        open_checkpoint(path)
    assert open_checkpoint(path, need_vae=False).tensors["vae"] == {}
    assert "--vae" in describe(path)["notes"][-1]
    with pytest.raises(ModelError, match="a checkpoint without a VAE"):
        open_checkpoint(path, vae=path)


@pytest.mark.parametrize("form", ["ldm file", "diffusers file", "folder", "checkpoint", "pipeline folder"])
@pytest.mark.parametrize("drop", [VAE, f"{VAE}decoder.mid", "\n"], ids=["none", "broken", "own"])
def test_a_separate_vae_is_used(edited, tmp_path, form, drop):
    vae = seeded_network("sd15", "vae", seed=1)
    vae.save_pretrained(tmp_path / "vae")
    source, want = {
        "ldm file": lambda: (write_tensors(tmp_path / "vae.safetensors", ldm_vae(vae)), vae),
        "diffusers file": lambda: (tmp_path / "vae" / "diffusion_pytorch_model.safetensors", vae),
        "folder": lambda: (tmp_path / "vae", vae),
        "checkpoint": lambda: (tiny_file("sd15"), tiny_pipeline("sd15").vae),
        "pipeline folder": lambda: (tiny_folder("sd15"), tiny_pipeline("sd15").vae),
    }[form]()
    checkpoint = open_checkpoint(edited("sdxl", drop=drop), vae=source)
    assert_holds(checkpoint.tensors["vae"], want)
    assert checkpoint.training.latent_scale == 0.13025  # what the UNet was trained with


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("sd15", {"drop": "middle_block.1.proj_in.bias"}, "UNet lacks mid_block.attentions.0.proj_in.bias"),
        ("sd15", {"drop": "output_blocks.2."}, "halves of the UNet do not match"),
        ("sd15", {"drop": "cond_stage_model"}, "lacks its text encoder, CLIP-L"),
        ("sdxl", {"drop": "embedders.1"}, "1 text encoders and its UNet needs 2"),
        ("sd15", {"add": {f"{UNET}out.0.bias": [65]}}, r"out.0.bias has shape \[65\] where the UNet needs \[64\]"),
        ("sd15", {"add": {f"{UNET}time_embed.0.bias": ("U8", [256])}}, "stored as 'U8'"),
        ("sd15", {"add": {f"{UNET}time_embed.0.weight.absmax": [2]}}, "NF4"),
        ("sd15", {"add": {f"{UNET}input_blocks.0.0.weight": [64, 8, 3, 3]}}, "pix2pix"),
        ("sd15", {"add": {f"{VAE}decoder.conv_in.weight": [64, 16, 3, 3]}}, "post_quant_conv.weight has shape"),
        ("sd21", {"add": {f"{UNET}input_blocks.1.0.in_layers.2.weight": [32, 64, 3, 3]}}, "diffusers folder"),
        ("sd21", {"add": {f"{UNET}label_emb.0.0.weight": [256, 256]}}, "unCLIP"),
        ("sdxl", {"add": {"edm_vpred.sigma_max": []}}, "EDM.*not supported yet"),
        ("sdxl", {"add": {"edm_mean": [4], "edm_std": [4]}}, "EDM.*not supported yet"),
        ("sd15", {"drop": UNET, "add": {f"{UNET}joint_blocks.0.x_block.attn.qkv.weight": [2]}}, "SD 3"),
        ("sd15", {"drop": UNET, "add": {"double_blocks.0.img_attn.qkv.weight": [2]}}, "a relative of FLUX"),
        ("sd15", {"drop": UNET, "add": {f"{UNET}clip_txt_mapper.weight": [2]}}, "family that is not supported"),
        ("sd15", {"drop": "", "add": {"classifier.weight": [2]}}, "does not recognise"),
    ],
)
def test_what_is_wrong_is_named(edited, name, edit, message):
    with pytest.raises(ModelError, match=f"^edited.safetensors.*{message}"):
        open_checkpoint(edited(name, **edit))


def test_a_baked_in_lora_or_stray_tensor_is_reported_and_does_no_harm(edited):
    strays = {"lora_unet_x.lora_down.weight": [2], f"{UNET}extra.weight": [2]}
    report = describe(edited("sd15", add=strays, metadata={"author": "<b>"}))
    assert (report["usable"], report["ignored"], report["metadata"]) == (True, sorted(strays), {"author": "<b>"})
    assert any("extra.weight" in note for note in report["notes"])


def test_mutated_names_and_shapes_open_or_give_a_model_error(tmp_path):
    file, draw, outcomes = SafetensorsFile(tiny_file("sdxl")), random.Random(0), set()
    telling = ("0.0.weight", "out.2", "conv_in", "token_emb", "text_projection", "in_proj", "time_embed", ".op.")
    keys = [*file.tensors, *(key for key in file.tensors if any(word in key for word in telling) for _ in range(20))]
    with capped(range(150)) as cases:
        for _ in cases:
            layout = {key: (tensor.stored, tensor.shape) for key, tensor in file.tensors.items()}
            key = draw.choice(keys)
            parts = key.split(".")
            place = draw.randrange(len(parts))
            match draw.randrange(3):
                case 0:
                    layout[key] = ("F16", [draw.choice([0, 1, 3, 64]) for _ in range(draw.randrange(4))])
                case 1:
                    parts[place] = draw.choice(["", "7", "99", "9" * 5000, "\u00b2", "conv", "op"])
                    layout[".".join(parts)] = layout[key]
                case 2:
                    layout = {k: entry for k, entry in layout.items() if not k.startswith(".".join(parts[: place + 1]))}
            try:
                outcomes.add(bool(open_checkpoint(write_layout(tmp_path / "m.safetensors", layout))))
            except ModelError as error:
                assert len(str(error)) < 400
                outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "name",
    ["sd15", "models/sd51", "gone/m.safetensors", "./a/b", "a/b/c", "~nobody-here/m", "C:\\m", Path("a/b"), "a\0/b"],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("went to the hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(ModelError, match="There is no file or folder"):
        open_checkpoint(name)


@pytest.mark.parametrize("typed", ["edited", "edted.safetensors"])
def test_a_near_name_is_suggested(edited, typed):
    with pytest.raises(ModelError, match=r"Did you mean edited\.safetensors\?"):
        open_checkpoint(edited("sd15").with_name(typed))


def test_a_name_with_dots_and_brackets(edited):
    path = edited("sd15")
    path = path.rename(path.with_name("0.5(mixA_Hard) + 0.5(\u732b_v20).safetensors"))
    assert open_checkpoint(str(path)).name == "0.5(mixA_Hard) + 0.5(\u732b_v20)"


def test_the_hash_of_a_lora_leaves_out_the_header():
    data = (path := tiny_file("sd15")).read_bytes()
    assert model_hash(path) == hashlib.sha256(data).hexdigest()[:10]
    assert lora_hash(path) == hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()[:12]


def test_the_hash_is_kept_until_the_file_changes(edited, tmp_path, monkeypatch):
    monkeypatch.setenv("IMPASTO_HOME", str(tmp_path / "home"))
    checkpoint = open_checkpoint(path := edited("sd15"))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert known_sha256(path) is None
    assert (model_hash(checkpoint.path), known_sha256(path)) == (digest[:10], digest)
    (record,) = (tmp_path / "home" / "hashes").iterdir()
    sample = {"format": 1, "size": path.stat().st_size, "mtime_ns": path.stat().st_mtime_ns, "sha256": digest}
    assert json.loads(record.read_text()) == sample

    record.write_text(json.dumps(sample | {"sha256": "a" * 64}))
    assert model_hash(checkpoint.path) == "a" * 10
    os.utime(path, (1, 1))
    assert model_hash(checkpoint.path) == digest[:10]
    for damage in ("{", "[]", "null"):
        record.write_text(damage)
        assert model_hash(checkpoint.path) == digest[:10]
    monkeypatch.setenv("IMPASTO_HOME", str(record))  # a file, so nothing can be written under it
    assert model_hash(checkpoint.path) == digest[:10]
    assert model_hash(tiny_folder("sd15")) is None


def test_opening_a_file_imports_nothing_heavy():
    script = (
        "import sys; from impasto.checkpoints.loading import open_checkpoint; open_checkpoint(sys.argv[1]);"
        "print(*{'torch', 'huggingface_hub', 'safetensors', 'ml_dtypes'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tiny_file("sd15")], text=True)
    assert output.strip() == ""
