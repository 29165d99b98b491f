"""Small seeded IP-Adapters, their image encoder, and controls other than plain ControlNets. Do not change them."""

import copy
import inspect
from functools import cache
from pathlib import Path

import diffusers
import torch
import transformers

from support.checkpoints import scratch, tiny_pipeline, write_tensors
from support.oracles import network_config, seeded_module, seeded_tensor
from support.pipelines import recast

VISION = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 160, "num_hidden_layers": 3}
VISION |= {"image_size": 42, "patch_size": 14, "projection_dim": 96}


def scratch_file(name):
    return Path(scratch().name) / name


@cache
def tiny_image_encoder():
    with torch.device("meta"):
        module = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VISION))
    embeddings = seeded_module(module, "image_encoder").vision_model.embeddings
    embeddings.position_ids = torch.arange(embeddings.num_positions)[None]
    return module


@cache
def image_encoder_file():
    return write_tensors(scratch_file("clip-vision.safetensors"), tiny_image_encoder().state_dict())


def _projection_shapes(design, context, seen, pooled):
    def layer(name, *shape):
        return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    if design == "plain":
        return layer("proj", 4 * context, pooled) | layer("norm", context)
    if design == "full":
        return layer("proj.0", seen, seen) | layer("proj.2", context, seen) | layer("proj.3", context)
    shapes = {"latents": (1, 6, 96), **layer("proj_in", 96, seen), **layer("proj_out", context, 96)}
    for n in range(4):
        shapes |= layer(f"layers.{n}.0.norm1", 96) | layer(f"layers.{n}.0.norm2", 96) | layer(f"layers.{n}.1.0", 96)
        matrices = {
            "0.to_q": (128, 96),
            "0.to_kv": (256, 96),
            "0.to_out": (96, 128),
            "1.1": (384, 96),
            "1.3": (96, 384),
        }
        shapes |= {f"layers.{n}.{name}.weight": shape for name, shape in matrices.items()}
    return shapes | layer("norm_out", context)


def ip_adapter_state(unet, design="plain", seen=VISION["hidden_size"], pooled=VISION["projection_dim"]):
    """As in a .bin. The makers' code numbers the layers as it finds them among diffusers' processors."""
    context, layers = unet.config.cross_attention_dim, {}
    for number, name in enumerate(unet.attn_processors):
        if "attn2" in name:
            shape = unet.get_submodule(name.removesuffix(".processor")).to_k.weight.shape
            layers |= {f"{number}.to_{which}_ip.weight": shape for which in "kv"}
    parts = {"image_proj": _projection_shapes(design, context, seen, pooled), "ip_adapter": layers}
    return {
        part: {key: seeded_tensor(design, key, shape).float() for key, shape in shapes.items()}
        for part, shapes in parts.items()
    }


@cache
def ip_adapter_file(name, design="plain"):
    """Plus as a .bin, and the others as safetensors."""
    state = ip_adapter_state(tiny_pipeline(name).unet, design)
    if design == "plus":
        torch.save(state, path := scratch_file(f"ip-{design}-{name}.bin"))
        return path
    flat = {f"{part}.{key}": tensor for part, tensors in state.items() for key, tensor in tensors.items()}
    return write_tensors(scratch_file(f"ip-{design}-{name}.safetensors"), flat)


def with_ip_adapters(plain, *designs, kind=None):
    """A copy of a diffusers pipeline with these adapters loaded."""
    side = VISION["image_size"]
    extractor = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    parts = {"unet": copy.deepcopy(plain.unet), "image_encoder": tiny_image_encoder(), "feature_extractor": extractor}
    oracle = recast(plain, kind or type(plain), **parts)
    oracle.unet._load_ip_adapter_weights([ip_adapter_state(plain.unet, design) for design in designs])
    return oracle


@cache
def tiny_union():
    kind = diffusers.ControlNetUnionModel
    known = inspect.signature(kind.__init__).parameters
    config = {key: value for key, value in network_config("sdxl", "unet").items() if key in known}
    sizes = {"num_control_type": 8, "num_trans_channel": 64, "num_proj_channel": 64}
    with torch.device("meta"):
        module = kind.from_config(config | sizes | {"conditioning_embedding_out_channels": [8, 16, 16, 32]})
    seeded_module(module, "union")
    for key, weight in module.controlnet_cond_embedding.named_parameters():
        weight *= 2 if key.endswith("weight") else 1
    return module


@cache
def union_file():
    return write_tensors(scratch_file("union.safetensors"), tiny_union().state_dict())


@cache
def tiny_t2i_adapter(name):
    widths = list(network_config(name, "unet")["block_out_channels"])
    design = {"in_channels": 1, "channels": widths}
    if name == "sdxl":
        design = {"channels": [*widths, widths[-1]], "downscale_factor": 16, "adapter_type": "full_adapter_xl"}
    with torch.device("meta"):
        module = diffusers.T2IAdapter(**design)
    return seeded_module(module, "t2i")


@cache
def t2i_adapter_file(name):
    """SDXL's in diffusers' names, and SD 1's in its makers'."""
    state = tiny_t2i_adapter(name).state_dict()
    if name != "sdxl":
        for block in range(8):
            own = f"adapter.body.{block // 2}."
            state = {key.replace(f"{own}resnets.{block % 2}.", f"body.{block}."): t for key, t in state.items()}
            state = {key.replace(f"{own}in_conv", f"body.{block}.in_conv"): t for key, t in state.items()}
        state = {key.removeprefix("adapter."): tensor for key, tensor in state.items()}
    return write_tensors(scratch_file(f"t2i-{name}.safetensors"), state)


@cache
def tiny_flux_controlnet(union):
    sizes = {
        "attention_head_dim": 32,
        "num_attention_heads": 2,
        "axes_dims_rope": (4, 14, 14),
        "guidance_embeds": union,
    }
    sizes |= {"joint_attention_dim": 48, "pooled_projection_dim": 64, "num_layers": 2 - union}
    with torch.device("meta"):
        module = diffusers.FluxControlNetModel(**sizes, num_single_layers=2 * union, num_mode=10 if union else None)
    return seeded_module(module, "flux-controlnet")


@cache
def flux_controlnet_file(union):
    return write_tensors(scratch_file(f"flux-control-{union}.safetensors"), tiny_flux_controlnet(union).state_dict())
