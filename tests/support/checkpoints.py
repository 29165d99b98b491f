"""Writes seeded models as users have them. None of it uses Impasto's own renaming.

Full-size single files take their keys from listings of real files. Tiny ones are named by walking the diffusers
modules, and a test has diffusers' own converter read them back.
"""

import csv
import json
import math
import os
import tempfile
from functools import cache
from pathlib import Path

from support.shared import shared_file

ITEM_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "U8": 1, "I8": 1}

_UNET, _VAE = "model.diffusion_model.", "first_stage_model."
_ENCODER_PREFIXES = {
    "sd1": {"text_encoder": "cond_stage_model.transformer.text_model."},
    "sd2": {"text_encoder": "cond_stage_model.model."},
    "sdxl": {
        "text_encoder": "conditioner.embedders.0.transformer.text_model.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
    "sdxl-refiner": {"text_encoder_2": "conditioner.embedders.0.model."},
}
_LAYOUTS = {
    "sd15": ("sd15", "unet-sd15-sd21"),
    "sd21": ("sd21", "unet-sd15-sd21"),
    "sdxl": ("sdxl-base", "unet-sdxl"),
    "sdxl-refiner": ("sdxl-refiner", "unet-sdxl-refiner"),
}


def read_layout(name):
    """key -> (stored type, shape), from a listing of a real file."""
    with shared_file("layouts", f"{name}.tsv").open(encoding="utf-8") as file:
        return {
            row["key"]: (
                row["dtype"].replace("?", "F16"),
                () if row["shape"] == "scalar" else tuple(map(int, row["shape"].split("x"))),
            )
            for row in csv.DictReader(file, delimiter="\t")
        }


def read_map(name):
    """LDM's name for a module -> diffusers'."""
    return dict(line.split("\t") for line in shared_file("layouts", "maps", f"{name}.tsv").read_text().splitlines()[1:])


def write_layout(path, layout, data=None, metadata=None):
    """A safetensors file, a tensor at a time. Without `data(key) -> buffer` it is all zeros, and sparse.

    The header is not padded, as in old files, so the data is usually misaligned.
    """
    header, size = {"__metadata__": metadata} if metadata else {}, 0
    for key, (stored, shape) in layout.items():
        end = size + math.prod(shape) * ITEM_BYTES[stored]
        header[key], size = {"dtype": stored, "shape": list(shape), "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    with Path(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if data:
            for key in layout:
                file.write(data(key))
            assert file.tell() == 8 + len(text) + size
        else:
            add_hole(file, size)
    return Path(path)


def add_hole(file, size):
    """Adds so many zeros, which take no room on the disk. Under Wine, `truncate` would write them all."""
    if size:
        file.seek(size - 1, os.SEEK_END)
        file.write(b"\0")


def write_tensors(path, tensors, metadata=None):
    """A dict of torch tensors, through the safetensors package."""
    from safetensors.torch import save_file

    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, metadata)
    return Path(path)


def write_folder(pipeline, folder, **options):
    """A diffusers folder in the pipeline's own dtype. `options` are save_pretrained's, such as variant."""
    pipeline.save_pretrained(folder, **options)
    return Path(folder)


def write_single_file(pipeline, path, *, metadata=None, extra=None):
    """A seeded pipeline, tiny or full size, as one float16 file. `extra` adds torch tensors to a tiny one."""
    from support.oracles import plain_state

    family = _family(pipeline)
    if pipeline.unet.config.block_out_channels[0] < 320:
        return write_tensors(path, single_file_tensors(pipeline) | (extra or {}), metadata)
    assert not extra
    name = {"sd1": "sd15", "sd2": "sd21"}.get(family, family)
    states = {part: plain_state(getattr(pipeline, part)) for part in ("unet", "vae", *_ENCODER_PREFIXES[family])}
    return _write_full(name, path, states, lambda network, key: states[network][key], metadata)


@cache
def tiny_pipeline(name):
    """Shared between tests: do not change it."""
    from support.oracles import seeded_pipeline

    return seeded_pipeline(name)


@cache
def tiny_file(name):
    """`tiny_pipeline(name)` as a single file, written once. Do not change it."""
    return write_single_file(tiny_pipeline(name), Path(scratch().name) / f"{name}.safetensors")


@cache
def tiny_folder(name):
    """`tiny_pipeline(name)` as a diffusers folder, written once. Do not change it."""
    return write_folder(tiny_pipeline(name), Path(scratch().name) / name)


def seeded_file(name, folder, *, device="cpu", seed=0):
    """Writes `folder`/`name`.safetensors: full-size sd15, sd21, sdxl or sdxl-refiner in float16.

    The weights are those of `seeded_pipeline(name, full=True)` with the same device and seed.
    """
    from support.oracles import empty_network, network_names, plain_state, seeded_tensor

    states = {network: plain_state(empty_network(name, network, full=True)) for network in network_names(name)}

    def tensor(network, key):
        return seeded_tensor(network, key, states[network][key].shape, seed=seed, device=device)

    Path(folder).mkdir(parents=True, exist_ok=True)
    return _write_full(name, Path(folder) / f"{name}.safetensors", states, tensor, None)


def single_file_tensors(pipeline):
    """A tiny pipeline's tensors in float16 under a single file's names, for tests that edit them before writing."""
    import torch

    from support.oracles import plain_state

    family = _family(pipeline)
    tensors = {_UNET + key: tensor for key, tensor in ldm_unet(pipeline.unet).items()}
    tensors |= {_VAE + key: tensor for key, tensor in ldm_vae(pipeline.vae).items()}
    for network, prefix in _ENCODER_PREFIXES[family].items():
        state = plain_state(getattr(pipeline, network))
        if prefix.endswith(".model."):
            if family == "sd2":  # real files hold one more layer than is used
                layers = pipeline.text_encoder.config.num_hidden_layers
                state |= {k.replace(".0.", f".{layers}."): -v for k, v in state.items() if ".layers.0." in k}
            sources = _openclip_sources(state)
            state = {key: _joined(key, [state[name] for name in names]) for key, names in sources.items()}
        tensors |= {prefix + key: tensor for key, tensor in state.items()}
    return {key: tensor.to("cpu", torch.float16, copy=True) for key, tensor in tensors.items()}


def ldm_vae(vae):
    modules = {"quant_conv": vae.quant_conv, "post_quant_conv": vae.post_quant_conv}
    for side, half in (("encoder", vae.encoder), ("decoder", vae.decoder)):
        attention = half.mid_block.attentions[0]
        own = {"conv_in": half.conv_in, "norm_out": half.conv_norm_out, "conv_out": half.conv_out}
        own |= {f"mid.block_{index + 1}": block for index, block in enumerate(half.mid_block.resnets)}
        own |= {f"mid.attn_1.{letter}": getattr(attention, f"to_{letter}") for letter in "qkv"}
        own |= {"mid.attn_1.norm": attention.group_norm, "mid.attn_1.proj_out": attention.to_out[0]}
        way, levels = ("down", half.down_blocks) if side == "encoder" else ("up", half.up_blocks[::-1])
        for number, level in enumerate(levels):
            own |= {f"{way}.{number}.block.{index}": block for index, block in enumerate(level.resnets)}
            own |= {f"{way}.{number}.{way}sample": sampler for sampler in getattr(level, f"{way}samplers") or ()}
        modules |= {f"{side}.{name}": module for name, module in own.items()}
    return {
        f"{name}.{key.replace('conv_shortcut', 'nin_shortcut')}": tensor[..., None, None]
        if tensor.ndim == 2
        else tensor
        for name, module in modules.items()
        if module is not None
        for key, tensor in module.state_dict().items()
    }


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="impasto-tests-")  # removed at exit


def _family(pipeline):
    if hasattr(pipeline, "text_encoder_2"):
        return "sdxl" if pipeline.text_encoder else "sdxl-refiner"
    return "sd2" if pipeline.text_encoder.config.hidden_act == "gelu" else "sd1"


def ldm_unet(unet):
    """Lays the modules of a UNet or ControlNet out in LDM's nested lists and reads the names off those."""

    def steps(level):
        attentions = list(getattr(level, "attentions", ()))
        return [[resnet, *attentions[index : index + 1]] for index, resnet in enumerate(level.resnets)]

    inputs, outputs = [[unet.conv_in]], []
    for level in unet.down_blocks:
        inputs += steps(level) + [[{"op": sampler.conv}] for sampler in level.downsamplers or ()]
    for level in getattr(unet, "up_blocks", ()):
        outputs += steps(level)
        outputs[-1] += level.upsamplers or ()
    time = unet.time_embedding
    tree = {
        "time_embed": [time.linear_1, None, time.linear_2],
        "time_embedding": {"cond_proj": time.cond_proj},
        "input_blocks": inputs,
        "middle_block": [module for step in steps(unet.mid_block) for module in step] if unet.mid_block else None,
        "output_blocks": outputs,
    }
    if hint := getattr(unet, "controlnet_cond_embedding", None):
        tree["input_hint_block"] = [m for conv in (hint.conv_in, *hint.blocks, hint.conv_out) for m in (conv, None)]
        tree["zero_convs"] = [[conv] for conv in unet.controlnet_down_blocks]
        tree["middle_block_out"] = [unet.controlnet_mid_block]
    else:
        tree["out"] = [unet.conv_norm_out, None, unet.conv_out]
    if added := getattr(unet, "add_embedding", None):
        tree["label_emb"] = [[added.linear_1, None, added.linear_2]]
    return _flattened(tree)


def _flattened(node):
    if hasattr(node, "time_emb_proj"):
        node = {
            "in_layers": [node.norm1, None, node.conv1],
            "emb_layers": [None, node.time_emb_proj],
            "out_layers": [node.norm2, None, None, node.conv2],
            "skip_connection": node.conv_shortcut,
        }
    if not isinstance(node, list | dict):
        return {} if node is None else node.state_dict()
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {f"{name}.{key}": tensor for name, child in children for key, tensor in _flattened(child).items()}


def _openclip_sources(state):
    """OpenCLIP's name -> the names in transformers of what it is made of."""
    sources = {
        "token_embedding.weight": ["embeddings.token_embedding.weight"],
        "positional_embedding": ["embeddings.position_embedding.weight"],
        "text_projection": ["text_projection.weight"],
    }
    layers = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn.out_proj": "self_attn.out_proj"}
    layers |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for kind in ("weight", "bias"):
        sources[f"ln_final.{kind}"] = [f"final_layer_norm.{kind}"]
        for index in range(32):
            block, layer = f"transformer.resblocks.{index}", f"encoder.layers.{index}"
            sources[f"{block}.attn.in_proj_{kind}"] = [f"{layer}.self_attn.{x}_proj.{kind}" for x in "qkv"]
            sources |= {f"{block}.{old}.{kind}": [f"{layer}.{new}.{kind}"] for old, new in layers.items()}
    return {key: names for key, names in sources.items() if names[0] in state}


def _joined(key, parts):
    import torch

    if key.endswith("text_projection"):
        return parts[0].T
    return torch.cat(parts) if parts[1:] else parts[0]


def _write_full(name, path, states, tensor, metadata):
    """`states` says which tensors exist and `tensor(network, key)` gives one. The listing's other keys hold zeros."""
    import torch

    from support.oracles import FAMILIES

    listing, unet_map = _LAYOUTS[name]
    layout = {key: ("F16", shape) for key, (_, shape) in read_layout(listing).items()}
    sources = {}
    for network, prefix, modules in (("unet", _UNET, read_map(unet_map)), ("vae", _VAE, read_map("vae"))):
        for key in (key for key in layout if key.startswith(prefix)):
            module, _, kind = key.removeprefix(prefix).rpartition(".")
            sources[key] = network, [f"{modules[module]}.{kind}"]
    for network, prefix in _ENCODER_PREFIXES[name if name in _ENCODER_PREFIXES else FAMILIES[name]].items():
        state = states[network]
        own = _openclip_sources(state) if prefix.endswith(".model.") else {key: [key] for key in state}
        sources |= {prefix + key: (network, names) for key, names in own.items()}
    written = {(network, part) for key, (network, names) in sources.items() if key in layout for part in names}
    assert written == {(network, key) for network, state in states.items() for key in state}

    def data(key):
        if key not in sources:
            return bytes(2 * math.prod(layout[key][1]))
        network, names = sources[key]
        joined = _joined(key, [tensor(network, part) for part in names])
        return joined.to(torch.float16).contiguous().cpu().numpy().data

    return write_layout(path, layout, data, metadata)
