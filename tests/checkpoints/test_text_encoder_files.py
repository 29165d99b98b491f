"""The published text encoders' headers and configs."""

import pytest
from support.checkpoints import read_layout, write_layout
from support.layouts import opened_layout
from support.shared import shared_file

from impasto.families.common.clip import checked_lone_clip
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.qwen import checked_qwen, qwen_config
from impasto.families.common.t5 import checked_t5, t5_config
from impasto.families.common.text_encoders import find_text_encoders
from impasto.families.common.validate import UnusableError
from impasto.models.config import CLIP_L, OPENCLIP_G, OPENCLIP_H
from impasto.models.qwen import QWEN3_4B, QWEN3_8B, QWEN3_VL_4B, QWEN3_VL_8B, QWEN25_VL_7B, QwenConfig
from impasto.models.t5 import T5_XXL
from impasto.tensors.files.readers import open_file


def checked(file):
    """Each encoder's kind and config, once its tensors are known to be whole with none left over."""
    file.path.unlink()
    found = find_text_encoders(file.tensors)
    for kind, config, tensors in found:
        if kind.startswith("Qwen"):
            checked_qwen(config, tensors, (9, 18, 27))
        else:
            (checked_t5 if kind == "T5" else checked_lone_clip)(config, tensors)
    return [each[:2] for each in found]


@pytest.mark.parametrize("prefix", ["", "text_encoders.name.transformer."])
@pytest.mark.parametrize(
    ("name", "kind", "config"),
    [
        ("clip-l-comfy", "CLIP-L", CLIP_L),
        ("diffusers-clip-l", "CLIP-L", CLIP_L),
        ("diffusers-clip-g", "CLIP-G", OPENCLIP_G),
        ("t5xxl", "T5", T5_XXL),
        ("t5xxl-fp8-scaled", "T5", T5_XXL),
        ("gguf-llamacpp-t5xxl-q8_0", "T5", T5_XXL),
        ("qwen3-0.6b", "Qwen3", QwenConfig(1024, 16, 8, 128, 3072, 28)),
        ("qwen3-4b", "Qwen3", QWEN3_4B),
        ("qwen3-8b", "Qwen3", QWEN3_8B),
        ("gguf-llamacpp-qwen3-4b-q8_0", "Qwen3", QWEN3_4B),
        ("qwen3-vl-4b", "Qwen3-VL", QWEN3_VL_4B),
        ("qwen3-vl-8b", "Qwen3-VL", QWEN3_VL_8B),
        ("qwen2.5-vl-7b-fp8-scaled", "Qwen2.5-VL", QWEN25_VL_7B),
    ],
)
def test_published_encoders(tmp_path, name, kind, config, prefix):
    assert checked(opened_layout(name, tmp_path, prefix=prefix)) == [(kind, config)]


@pytest.mark.parametrize(
    ("name", "encoders"),
    [
        ("sd21", [("OpenCLIP-H", OPENCLIP_H)]),
        ("sdxl-base", [("CLIP-L", CLIP_L), ("CLIP-G", OPENCLIP_G)]),
        ("anima", []),
        ("z-image", []),
    ],
)
def test_encoders_inside_other_files(tmp_path, name, encoders):
    assert checked(opened_layout(name, tmp_path)) == encoders


@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("t5xxl", "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("qwen3-4b", "model.layers.35.pre_feedforward_layernorm.weight"),
        ("clip-l-comfy", "text_model.embeddings.position_embedding_res.weight"),
    ],
)
def test_a_key_that_is_left_over_is_refused(tmp_path, name, spare):
    layout = read_layout(name) | {spare: ("F16", (2,)), "logit_scale": ("F32", ())}
    with pytest.raises(UnusableError, match=f"1 unknown tensors, such as '{spare}'"):
        checked(open_file(write_layout(tmp_path / "m.safetensors", layout)))


def test_a_qwen_without_its_unused_layers(tmp_path):
    dropped = ("model.norm", *(f"model.layers.{number}." for number in range(27, 36)))
    layout = {
        key.removeprefix("model."): entry
        for key, entry in read_layout("qwen3-4b").items()
        if not key.startswith(dropped)
    }
    assert checked(open_file(write_layout(tmp_path / "m.safetensors", layout))) == [("Qwen3", QWEN3_4B)]


@pytest.mark.parametrize(
    ("folder", "read", "config"),
    [
        ("z-image-turbo/text_encoder", qwen_config, QWEN3_4B),
        ("flux2-klein-9b/text_encoder", qwen_config, QWEN3_8B),
        ("krea2/text_encoder", qwen_config, QWEN3_VL_4B),
        ("qwen-image-2.1/text_encoder", qwen_config, QWEN3_VL_8B),
        ("qwen-image/text_encoder", qwen_config, QWEN25_VL_7B),
        ("flux1-dev/text_encoder_2", t5_config, T5_XXL),
    ],
)
def test_published_configs(folder, read, config):
    assert read(JsonConfig(shared_file("configs", folder, "config.json"))) == config
