"""ControlNet, TAESD and upscaler files that are wrong, unsupported or damaged."""

import json
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from support import addons
from support.caps import capped
from support.checkpoints import tiny_file, tiny_folder, write_layout
from support.formats import mutations

from impasto.checkpoints.loading import open_checkpoint, open_controlnet, open_tiny_vae, open_upscaler
from impasto.errors import ModelError
from impasto.models.controlnet import controlnet, hint_encoder
from impasto.models.tiny_vae import tiny_decoder
from impasto.models.upscaler import upscaler
from impasto.reports.describe import describe
from impasto.tensors.files.readers import open_file
from impasto.tensors.stored import read_weight

CONTROL = "control_model."
FILES = {
    "controlnet": lambda: addons.controlnet_file("sd15"),
    "taesd": addons.taesd_file,
    **{kind: partial(addons.upscaler_file, kind) for kind in ("old", "realesrgan", "compact")},
}


@pytest.fixture(scope="module")
def openers():
    control = partial(open_controlnet, architecture=open_checkpoint(tiny_file("sd15")).architecture)
    return dict.fromkeys(FILES, open_upscaler) | {"controlnet": control, "taesd": open_tiny_vae}


def shapes_in(kind):
    return {key: tensor.shape for key, tensor in open_file(FILES[kind]()).tensors.items()}


def write(path, shapes):
    return write_layout(path, {key: ("F16", shape) for key, shape in shapes.items()})


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("controlnet", {"difference": ()}, "is a difference ControlNet, which is not supported"),
        ("controlnet", {f"{CONTROL}task_embedding": (6, 64)}, "0 layers for the kind of hint"),
        ("controlnet", {f"{CONTROL}input_hint_block.0.weight": (8, 4, 3, 3)}, "a hint of 4"),
        ("controlnet", {f"{CONTROL}input_blocks.0.0.weight": (64, 9, 3, 3)}, "a latent of 9 channels"),
        ("controlnet", {f"{CONTROL}zero_convs.30.0.bias": (64,)}, "variant .*zero_convs.30"),
        ("controlnet", {f"{CONTROL}middle_block_out.0.bias": None}, "lacks controlnet_mid_block.bias"),
        ("taesd", {"decoder.layers.2.pool.0.weight": (64, 16, 1, 1)}, "variant .*pool"),
        ("old", {"model.1.sub.0.RDB1.conv1x1.weight": (32, 16, 1, 1)}, "variant .*conv1x1"),
        ("old", {"model.0.weight": (16, 1, 3, 3)}, "three colours"),
        ("realesrgan", {"body.99.rdb1.conv1.bias": (32,)}, "100 blocks .* 1 to 64"),
        ("compact", {"body.6.weight": (243, 16, 3, 3), "body.6.bias": (243,)}, "scale is outside the limits of 1 to 8"),
    ],
)
def test_what_is_not_supported_is_named(openers, tmp_path, kind, changes, message):
    shapes = {key: shape for key, shape in (shapes_in(kind) | changes).items() if shape is not None}
    path = write(tmp_path / "odd.safetensors", shapes)
    with pytest.raises(ModelError, match=f"^odd.safetensors.*{message}"):
        openers[kind](path)
    assert re.search(message, describe(path)["notes"][0])


@pytest.mark.parametrize(
    ("key", "phrase"),
    [
        ("lllite_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q.down.0.weight", "a ControlNet-LLLite"),
        ("controlnet_blocks.0.weight", "a ControlNet of another family"),
        ("ip_adapter.1.to_k_ip.weight", "an IP-Adapter"),
        ("lora_unet_conv_in.lora_down.weight", "a LoRA"),
        ("layers.0.residual_group.blocks.0.attn.qkv.weight", "a file of tensors that Impasto does not recognise"),
    ],
)
def test_a_file_of_another_kind_is_named(openers, tmp_path, key, phrase):
    for opener in openers.values():
        with pytest.raises(ModelError, match=f"^other.safetensors is {phrase}.*Use"):
            opener(write(tmp_path / "other.safetensors", {key: (2, 2)}))


def test_slips(openers, tmp_path):
    torch.save(addons.original_taesd(addons.tiny_taesd(), "encoder"), tmp_path / "taesd_encoder.pth")
    for kind, location, message in [
        ("controlnet", tiny_file("sd15"), "is a checkpoint"),
        ("controlnet", tiny_folder("sd15"), "is a whole model, not a ControlNet"),
        ("controlnet", addons.controlnet_file("sdxl"), r"does not fit: it has channels \[64, 64, 128\]"),
        ("taesd", tmp_path / "taesd_encoder.pth", "has no decoder"),
        ("old", tmp_path / "absent.pth", "There is no file"),
        ("old", tmp_path, "no .safetensors or .bin weights"),
    ]:
        with pytest.raises(ModelError, match=message):
            openers[kind](location)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [("controlnet", "act_fn", "mish"), ("taesd", "scaling_factor", 2)],
)
def test_an_option_of_a_folder_is_never_ignored(openers, tmp_path, kind, option, value):
    (addons.tiny_taesd() if kind == "taesd" else addons.tiny_controlnet("sd15")).save_pretrained(tmp_path)
    assert openers[kind](tmp_path).tensors
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {option: value}))
    with pytest.raises(ModelError, match=f"{option} = .* is not supported"):
        openers[kind](tmp_path)


def test_an_upscaler_in_the_format_from_before_the_zip(tmp_path):
    tensors = addons.upscaler_tensors("old")
    torch.save(tensors, tmp_path / "4x.pth", _use_new_zipfile_serialization=False)
    loaded = open_upscaler(tmp_path / "4x.pth").tensors.values()
    assert len(loaded) == len(tensors) and all(np.array_equal(t.read(), tensors[t.key].numpy()) for t in loaded)


def changed_shapes(shapes, seed):
    """Damage that a sound container lets through: tensors dropped, renumbered or reshaped."""
    draw, shapes = random.Random(seed), dict(shapes)
    ends = [key for key in shapes if key.count(".") < 4]  # the config is inferred from these
    for key in {draw.choice(draw.choice([ends, list(shapes)])) for _ in range(draw.choice([0, 1, 1, 1, 2, 2, 3, 3]))}:
        match draw.randrange(5):
            case 0:
                module = ".".join(key.split(".")[: draw.randint(2, 4)])
                shapes = {name: shape for name, shape in shapes.items() if not name.startswith(module)}
            case 1:
                number = draw.choice(["0", "1", "7", "63", "99", "1000", "9" * 5000, "-1", "\u0663"])
                shapes[re.sub(r"[0-9]+", number, key, count=draw.randint(1, 2))] = shapes.get(key, ())
            case 2:
                shapes[key] = (*shapes.get(key, ()), 1, 1)[: draw.randrange(6)]
            case _:
                shape = list(shapes.get(key) or [1])
                shape[draw.randrange(min(2, len(shape)))] = draw.choice([0, 1, 2, 3, 12, 48, 4096])
                shapes[key] = tuple(shape)
    return shapes


def graphs_of(kind, config):
    if kind == "controlnet":
        return [hint_encoder(config, 1, 8, 8), controlnet(config, 1, 8, 8, 77)]
    return [(tiny_decoder if kind == "taesd" else upscaler)(config, 1, 8, 8)]


@pytest.mark.parametrize("kind", FILES)
def test_mutated_files_load_or_are_refused(openers, tmp_path, kind):
    path, shapes, original = tmp_path / "mutated", shapes_in(kind), FILES[kind]().read_bytes()
    header = range(min(tensor.offset for tensor in open_file(FILES[kind]()).tensors.values()))

    def mutated():
        yield from (write(path, changed_shapes(shapes, seed)) for seed in range(40))
        for start in mutations(original[: len(header)], 8):
            with path.open("wb") as file:
                file.write(start)
                file.write(memoryview(original)[len(header) :])
            yield path

    outcomes = set()
    with capped(mutated(), traced_bytes=20 << 20) as cases:
        for _ in cases:
            try:
                addon = openers[kind](path)
            except ModelError as error:
                assert "mutated" in str(error) and len(str(error)) < 400 and "\n" not in str(error)
                outcomes.add("refused")
                continue
            for graph in graphs_of(kind, addon.config):
                assert all(read_weight(weight, addon.tensors).shape == weight.shape for weight in graph.weights)
            outcomes.add("loaded")
    assert outcomes == {"loaded", "refused"}
