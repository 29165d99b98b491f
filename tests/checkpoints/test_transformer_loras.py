"""LoRAs on the transformers: where each key goes, and what the merged weights are."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import read_layout, write_layout
from support.layouts import layout_file
from support.transformer_loras import kohya, low_rank, matrices, own_state, pipeline_copy
from support.transformers import FAMILIES, own_names, save, small_file, small_pipeline

from impasto import ModelError, RequestError
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.tensors.patches import PatchedTensor

TITLES = {
    "flux1-dev": "FLUX.1",
    "flux2-klein-4b": "FLUX.2 klein 4B",
    "flux2-klein-9b": "FLUX.2 klein 9B",
    "z-image": "Z-Image",
    "sd15": "SD 1",
    "sdxl-base": "SDXL",
}


@cache
def small(name):
    return open_checkpoint(small_file(name))


def merged(name, path, *strengths):
    model, notes = apply_loras(small(name), [LoraUse(path, each, each) for each in strengths or (1,)])
    assert notes == []
    return model


def by_torch(tensor):
    """As a card merges."""
    weight = torch.from_numpy(tensor.base.read()).reshape(tensor.shape[0], -1)
    for patch in tensor.patches:
        weight = patch.apply(weight, {name: torch.from_numpy(t.read()) for name, t in patch.factors.items()})
    return weight.numpy().reshape(tensor.shape)


def assert_denoiser_is(model, state, folder):
    """`state` is a whole transformer in either naming."""
    want = open_checkpoint(save(state, folder / "want.safetensors"), need_vae=False, need_text=False).tensors["unet"]
    for name, tensor in model.tensors["unet"].items():
        np.testing.assert_allclose(tensor.read(), want[name].read(), atol=2e-6, rtol=1e-5, err_msg=name)
        if isinstance(tensor, PatchedTensor):
            np.testing.assert_allclose(by_torch(tensor), tensor.read(), atol=2e-6, rtol=1e-5, err_msg=name)


def fused_by_diffusers(name, path):
    oracle = pipeline_copy(name)
    oracle.load_lora_weights(path.parent, weight_name=path.name)
    oracle.fuse_lora(components=["transformer"], lora_scale=0.7)
    oracle.unload_lora_weights()
    return oracle.transformer.state_dict()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("clip-l-comfy", "t5xxl"):
        layout_file(name, folder / "text_encoders")

    @cache
    def model(name):
        encoders = list((folder / "text_encoders").iterdir()) if name == "flux1-dev" else []
        path = layout_file(name, folder / name)
        return open_checkpoint(path, text_encoders=encoders, need_vae=False, need_text=False)

    return model


@pytest.mark.parametrize(
    ("layout", "own"),
    [
        *((f"{each}-flux1", "flux1-dev") for each in ("kohya", "aitoolkit", "diffusers", "peft", "xlabs")),
        ("onetrainer-dora-flux1", "flux1-dev"),
        ("bfl-control-flux1", "flux1-dev"),
        ("kohya-flux2-klein-4b", "flux2-klein-4b"),
        ("aitoolkit-z-image", "z-image"),
        ("kohya-sd15", "sd15"),
        ("kohya-sdxl", "sdxl-base"),
    ],
)
def test_published_layouts_are_used_whole_and_refused_by_every_other_model(published, tmp_path, layout, own):
    listing = read_layout(f"lora-{layout}")
    uses = [LoraUse(write_layout(tmp_path / "ink.safetensors", listing), has_picture=True)]
    model, notes = apply_loras(published(own), uses)
    patched = [t for tensors in model.tensors.values() for t in tensors.values() if isinstance(t, PatchedTensor)]
    used = {factor.key for tensor in patched for patch in tensor.patches for factor in patch.factors.values()}
    assert notes == [] and used == {key for key in listing if not key.endswith(".alpha")}
    for other in TITLES.keys() - {own}:
        with pytest.raises(ModelError, match=f"is a LoRA for {TITLES[own]}, and {other} is {TITLES[other]}. "):
            apply_loras(published(other), uses)


def test_a_lora_of_another_family_is_refused_though_some_blocks_fit(published, tmp_path):
    layers = {"attn.to_q": 3072, "img_mlp.net.2": 12288}
    shapes = {f"transformer_blocks.{n}.{layer}": (3072, size) for n in range(60) for layer, size in layers.items()}
    path = save(low_rank(shapes, str), tmp_path / "a.safetensors")
    with pytest.raises(ModelError, match=r"is a LoRA for Qwen-Image, and flux1-dev is FLUX\.1"):
        apply_loras(published("flux1-dev"), [LoraUse(path)])


def xlabs(module):
    stream, layer = re.search(r"(img|txt)_attn\.(\w+)", module).groups()
    return f"{module.rsplit('.', 2)[0]}.processor.{layer}_lora{1 + (stream == 'txt')}"


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        *((name, "diffusers") for name in FAMILIES),
        ("flux1", "xlabs"),
        ("flux2", "ai-toolkit"),
        ("z-image", "ai-toolkit"),
    ],
)
def test_merged_as_by_diffusers(name, writer, tmp_path):
    shapes, metadata = matrices(small_pipeline(name).transformer.state_dict()), None
    if writer == "diffusers":
        tensors = low_rank(shapes, "transformer.{}".format)
        settings = {"r": 4, "lora_alpha": 6, "alpha_pattern": {"to_k": 2}, "target_modules": list(shapes)}
        metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{k}": v for k, v in settings.items()})}
    elif writer == "xlabs":
        tensors = low_rank(matrices(own_state(name), "_attn"), xlabs, "down.weight", "up.weight")
    else:
        state = small_pipeline(name).transformer.state_dict() if name == "z-image" else own_state(name)
        tensors = low_rank(matrices(state, r"^(\w+_blocks|layers)"), "diffusion_model.{}".format)
    save_file(tensors, path := tmp_path / "a.safetensors", metadata)
    assert_denoiser_is(merged(name, path, 0.7), fused_by_diffusers(name, path), tmp_path)


def test_pefts_own_dora_folder(tmp_path):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=8, use_dora=True, target_modules=["to_qkv_mlp_proj", "norm_out.linear"])
    model, draw = peft.get_peft_model(pipeline_copy("flux2").transformer, config), torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=draw)
    model.save_pretrained(tmp_path)
    got = merged("flux2", tmp_path / "adapter_model.safetensors")
    assert_denoiser_is(got, model.merge_and_unload().state_dict(), tmp_path)


def changed(kind, weight, strength):
    """One layer's tensors, and the weight after them. The Kronecker blocks straddle the layers of a stack."""
    (rows, columns), draw = weight.shape, torch.Generator().manual_seed(weight.numel())

    def normal(*shape):
        return torch.randn(shape, generator=draw) / 3

    up, down = normal(rows, 2), normal(2, columns)
    tensors, change = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(1.0)}, up @ down / 2
    if kind == "loha":
        tensors = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": normal(rows, 2), "hada_w2_b": normal(2, columns)}
        change = (up @ down) * (tensors["hada_w2_a"] @ tensors["hada_w2_b"])
    elif kind == "lokr":
        tensors = {"lokr_w1": normal(4, 2), "lokr_w2": normal(rows // 4, columns // 2)}
        change = torch.kron(*tensors.values())
    elif kind == "difference":
        tensors = {"diff": change}
    elif kind.startswith("dora"):
        lengths = (weight + change).norm(dim=int(kind == "dora per output"), keepdim=True)
        tensors["dora_scale"] = 1 + normal(*lengths.shape).abs()
        change = (weight + change) * tensors["dora_scale"] / lengths - weight
    return tensors, weight + strength * change


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", ["lora", "loha", "lokr", "difference", "dora per output", "dora per input"])
def test_each_kind_twice_on_fused_layers_equals_the_whole_matrix(name, kind, tmp_path):
    state, tensors = own_state(name), {}
    for module in matrices(state, r"\.0\.|final_layer"):
        for strength in (0.6, -0.3):
            own, state[f"{module}.weight"] = changed(kind, state[f"{module}.weight"], strength)
        tensors |= {f"lora_unet_{module.replace('.', '_')}.{role}": tensor for role, tensor in own.items()}
    model = merged(name, path := save(tensors, tmp_path / "a.safetensors"), 0.6, -0.3)
    assert_denoiser_is(model, state, tmp_path)
    assert model.tensors == merged(name, path, 0.6, -0.3).tensors != merged(name, path, 0.5, -0.3).tensors


@pytest.mark.parametrize(
    ("name", "number", "prefix"),
    [
        *(
            ("flux1", 2, each)
            for each in ("lora_te2_", "lora_te3_", "text_encoder_2.", "text_encoders.t5xxl.transformer.")
        ),
        *(
            ("z-image", 1, each)
            for each in ("lora_te_model_", "text_encoder.", "text_encoders.qwen3_4b.transformer.model.")
        ),
    ],
)
def test_text_encoders(name, number, prefix, tmp_path):
    encoder = small_pipeline(name).text_encoder_2 if number == 2 else small_pipeline(name).text_encoder
    shapes = matrices(state := encoder.state_dict(), r"(block|layers)\.0\.(?!.*bias)")
    tensors = kohya(shapes, prefix) if prefix.endswith("_") else low_rank(shapes, f"{prefix}{{}}".format)
    got = merged(name, save(tensors, tmp_path / "a.safetensors")).tensors[f"text encoder {number}"]
    factors = list(tensors.values())
    assert len(shapes) == 7
    for module, down, up in zip(shapes, factors[::2], factors[1::2], strict=True):
        np.testing.assert_allclose(got[f"{module}.weight"].read(), state[f"{module}.weight"] + up @ down, atol=1e-6)


def test_a_layer_under_two_names_is_changed_once_and_strays_are_reported(tmp_path):
    state, block = small_pipeline("z-image").transformer.state_dict(), "layers.0.attention"
    parts = low_rank(matrices(state, rf"^{block}\.to_"), str)
    twins = low_rank(matrices(own_names("z-image", state), f"^{block}"), str, seed=1)
    path = save(parts | twins | {f"{block}.to_q.diff_b": torch.ones(96)}, tmp_path / "a.safetensors")
    model, (note,) = apply_loras(small("z-image"), [LoraUse(path)])
    assert "5 of 13 keys match nothing" in note
    for module in matrices(state, rf"^{block}\.to_"):
        change = parts[f"{module}.lora_B.weight"] @ parts[f"{module}.lora_A.weight"]
        state[f"{module}.weight"] = state[f"{module}.weight"] + change
    assert_denoiser_is(model, state, tmp_path)


def test_fill_takes_a_lora_for_devs_first_layer(tmp_path):
    down, up = (tensors := kohya({"img_in": (64, 64)})).values()
    got = merged("flux1-fill", save(tensors, tmp_path / "a.safetensors")).tensors["unet"]["img_in.weight"]
    np.testing.assert_allclose(got.read() - got.base.read(), np.pad(up @ down, ((0, 0), (0, 320))), atol=1e-6)


def test_block_weights_and_a_checkpoint_are_refused(tmp_path):
    path = save(kohya({"img_in": (64, 64)}), tmp_path / "a.safetensors")
    with pytest.raises(RequestError, match=r"block weights are not supported for FLUX\.1"):
        apply_loras(small("flux1"), [LoraUse(path, blocks="MIDD")])
    with pytest.raises(ModelError, match="is a checkpoint, not a LoRA"):
        merged("flux1", small_file("flux1"))
