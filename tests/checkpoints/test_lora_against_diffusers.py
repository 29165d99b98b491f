"""diffusers loads or trains an adapter with PEFT and fuses it; every weight must equal ours."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from support.checkpoints import tiny_folder
from support.loras import lora_tensors, write_arrays, write_lora
from support.oracles import plain_state, seeded_pipeline
from support.roles import encoders_of

from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.tensors.patches import PatchedTensor

ENCODERS = ("text_encoder", "text_encoder_2")


@cache
def model(name):
    return open_checkpoint(tiny_folder(name))


def assert_equals_fused(name, path, oracle, strength=1.0):
    oracle.fuse_lora(lora_scale=strength)
    oracle.unload_lora_weights()
    ours, notes = apply_loras(model(name), [LoraUse(path, strength, strength)])
    assert notes == []
    for network, tensors in zip(("unet", *ENCODERS), (ours.tensors["unet"], *encoders_of(ours)), strict=False):
        theirs = plain_state(getattr(oracle, network))
        moved = []
        for key, tensor in tensors.items():
            want = theirs[key].numpy()
            assert np.abs(tensor.read() - want).max() < 1e-5, key
            if isinstance(tensor, PatchedTensor):
                moved.append(np.abs(tensor.base.read() - want).max())
        assert min(moved) > 1e-3


def loaded(name, path):
    oracle = seeded_pipeline(name)
    oracle.load_lora_weights(path.parent, weight_name=path.name)
    return oracle


def test_some_layers_of_an_sdxl_file(tmp_path):
    tensors = lora_tensors(model("sdxl").architecture, "locon", naming="kohya-ldm")
    wanted = ("input_blocks_2_", "output_blocks_3_", "layers_1_")
    path = write_arrays(tmp_path / "a.safetensors", {k: a for k, a in tensors.items() if any(w in k for w in wanted)})
    assert_equals_fused("sdxl", path, loaded("sdxl", path), -0.5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kind", "naming", "strength"),
    [
        ("sd15", "locon", "kohya", 0.6),
        ("sdxl", "locon", "kohya-ldm", -0.5),
        ("sd21", "lora", "kohya", 1),
        ("sdxl", "locon", "kohya", 1),
        ("sdxl", "locon", "peft", 0.6),
    ],
)
def test_files(tmp_path, name, kind, naming, strength):
    path = write_lora(tmp_path / "a.safetensors", model(name).architecture, kind, naming=naming)
    assert_equals_fused(name, path, loaded(name, path), strength)


@pytest.mark.parametrize("old", ["processors", pytest.param("layers", marks=pytest.mark.full)])
def test_diffusers_older_names_in_a_torch_file(tmp_path, old):
    def renamed(key):
        module, letter = key.removesuffix(".weight").split(".lora_")
        way, (parent, _, layer) = {"A": "down", "B": "up"}[letter], module.removesuffix(".0").rpartition(".")
        if old == "layers":
            return f"{module}.{'lora' if key.startswith('unet') else 'lora_linear_layer'}.{way}.weight"
        if key.startswith("unet"):
            return f"{parent}.processor.{layer}_lora.{way}.weight"
        return f"{parent}.to_{layer.removesuffix('_proj')}_lora.{way}.weight"

    tensors = lora_tensors(model("sd15").architecture, naming="peft")
    wanted = (key for key in tensors if ".mid_block" in key or ".layers.0." in key)
    path = tmp_path / "pytorch_lora_weights.bin"
    torch.save({renamed(key): torch.from_numpy(tensors[key]) for key in wanted if "attn" in key}, path)
    assert_equals_fused("sd15", path, loaded("sd15", path))


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")  # each network has only some of the layers
@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "alpha_pattern": {"attn2.to_k": 9, "layers.1.mlp.fc1": 1}, "rank_pattern": {"conv1": 2}},
        {"use_rslora": True, "lora_bias": True, "target_modules": ["conv1", "fc1"]},
    ],
)
def test_what_peft_trains_and_diffusers_saves(tmp_path, settings):
    oracle, saved = seeded_pipeline("sd15"), {}
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["to_k", "conv1", "fc1"]} | settings
    generator = torch.Generator().manual_seed(0)
    for network in ("unet", "text_encoder"):
        module = getattr(oracle, network)
        module.add_adapter(config := LoraConfig(**settings))
        for key, parameter in module.named_parameters():
            if "lora_" in key:
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        saved[f"{network}_lora_layers"] = get_peft_model_state_dict(module)
        saved[f"{network}_lora_adapter_metadata"] = config.to_dict()
    oracle.save_lora_weights(tmp_path, **saved)
    assert_equals_fused("sd15", tmp_path / "pytorch_lora_weights.safetensors", oracle)


def test_a_bfloat16_file_equals_its_float32_copy(tmp_path):
    tensors = {key: a.astype(ml_dtypes.bfloat16) for key, a in lora_tensors(model("sd15").architecture, "dora").items()}
    narrow = write_arrays(tmp_path / "narrow.safetensors", tensors)
    wide = write_arrays(tmp_path / "wide.safetensors", {key: a.astype(np.float32) for key, a in tensors.items()})
    a, b = (apply_loras(model("sd15"), [LoraUse(path)])[0].tensors["text encoder 1"] for path in (narrow, wide))
    assert all(np.array_equal(a[name].read(), b[name].read()) for name in a if name.startswith("encoder."))
