"""Seeded diffusers pipelines of the transformer families, small or at full size, and the files that users have."""

import gzip
import json
import re
from functools import cache
from importlib.resources import files
from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file
from torch import nn

from impasto.families.base import DenoiserShape
from impasto.families.text import Encoding
from support.checkpoints import scratch
from support.oracles import clip_tokenizer, network_config, seeded_module
from support.pipelines import exact_float32
from support.running import run_graph
from support.shared import shared_file
from support.text_encoders import qwen_tokenizer, seeded_qwen, seeded_t5

NO_QUANT_CONVS = {"use_quant_conv": False, "use_post_quant_conv": False}
FAMILIES = ("z-image", "flux2", "flux1")

_FLUX1 = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (4, 14, 14), "guidance_embeds": True}
_FLUX1 |= {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 48, "pooled_projection_dim": 64}
_FLUX2 = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8,) * 4, "guidance_embeds": False}
_FLUX2 |= {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 96}
_Z_IMAGE = {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "axes_dims": (8, 12, 12), "n_layers": 2, "n_refiner_layers": 1}
# Each model's transformer, its small config, and its pipeline.
_MODELS = {
    "z-image": ("ZImageTransformer2DModel", _Z_IMAGE | {"cap_feat_dim": 48}, "ZImagePipeline"),
    "flux2": ("Flux2Transformer2DModel", _FLUX2, "Flux2KleinPipeline"),
    "flux1": ("FluxTransformer2DModel", _FLUX1, "FluxPipeline"),
    "flux1-schnell": ("FluxTransformer2DModel", _FLUX1 | {"guidance_embeds": False}, "FluxPipeline"),
    "flux1-kontext": ("FluxTransformer2DModel", _FLUX1, "FluxKontextPipeline"),
    "flux1-fill": ("FluxTransformer2DModel", _FLUX1 | {"in_channels": 384, "out_channels": 64}, "FluxFillPipeline"),
    "flux1-canny": ("FluxTransformer2DModel", _FLUX1 | {"in_channels": 128, "out_channels": 64}, "FluxControlPipeline"),
}
_SHIFTS = {"z-image": {"shift": 3.0}, "flux1-schnell": {"shift": 1.0}}


def flux1_vae(scale=0.3611, shift=0.1159, **changes):
    config = network_config("sd15", "vae") | {"latent_channels": 16, "scaling_factor": scale, "shift_factor": shift}
    return seeded_module(diffusers.AutoencoderKL(**config | NO_QUANT_CONVS | changes), "vae")


@cache
def flux2_vae(**changes):
    sizes = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
    vae = diffusers.AutoencoderKLFlux2(**sizes | changes)
    statistics, vae.bn = vae.bn, None
    seeded_module(vae, "vae").bn = statistics
    statistics.running_mean.copy_(torch.linspace(-1, 1, 128).sin())
    statistics.running_var.copy_(torch.linspace(0, 9, 128) % 2 + 1e-3)
    return vae


def taef(latent_channels):
    """diffusers has taef1's design. taef2 adds a normed branch before each block at the latent's resolution."""
    sizes = {"encoder_block_out_channels": (16,) * 4, "decoder_block_out_channels": (16,) * 4}
    tiny = diffusers.AutoencoderTiny(latent_channels=latent_channels, **sizes)
    for block in (*tiny.decoder.layers[2:5], *tiny.encoder.layers[-4:-1]) if latent_channels == 32 else ():
        wider, narrower = nn.Conv2d(16, 64, 1, bias=False), nn.Conv2d(64, 16, 1, bias=False)
        block.pool = nn.Sequential(wider, nn.GroupNorm(4, 64), nn.ReLU(), narrower)
        block.register_forward_pre_hook(lambda block, given: given[0] + block.pool(given[0]))
    return seeded_module(tiny, "taef")


@cache
def tiny_autoencoder_file(latent_channels):
    return save(taef(latent_channels).state_dict(), Path(scratch().name) / f"taef-{latent_channels}.safetensors")


def seeded_transformer(name, *, device="cpu", dtype=torch.float32, **changes):
    kind, config, _ = _MODELS[name]
    with torch.device("meta"):
        empty = getattr(diffusers, kind)(**config | changes)
    return seeded_module(empty, "transformer", device=device, dtype=dtype)


def klein_from_file(path):
    """diffusers' klein 4B, or as many of its blocks as a file holds. The weights stay mapped, in the file's type."""
    state = convert_flux2_transformer_checkpoint_to_diffusers(load_file(path))
    blocks = {
        name: len({key.split(".")[1] for key in state if key.startswith(prefix)})
        for name, prefix in (("num_layers", "transformer_blocks"), ("num_single_layers", "single_transformer_blocks"))
    }
    config = json.loads(shared_file("configs", "flux2-klein-4b", "transformer", "config.json").read_text())
    with torch.device("meta"):
        module = diffusers.Flux2Transformer2DModel.from_config(config | blocks)
    module.load_state_dict(state, assign=True)
    return module.eval().requires_grad_(False)


@cache
def t5_tokenizer():
    text = gzip.decompress(files("impasto.text").joinpath("t5_tokenizer.json.gz").read_bytes()).decode()
    fast = tokenizers.Tokenizer.from_str(text)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=fast, pad_token="<pad>", model_max_length=512)


def _text_parts(name):
    if name == "z-image":
        return {"text_encoder": seeded_qwen(), "tokenizer": qwen_tokenizer()}
    if name == "flux2":  # klein reads the 27th state
        return {"text_encoder": seeded_qwen(hidden_size=32, num_hidden_layers=28), "tokenizer": qwen_tokenizer()}
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 96, "num_hidden_layers": 2}
    clip = seeded_module(transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)), "text_encoder")
    return {
        "text_encoder": clip,
        "tokenizer": clip_tokenizer(),
        "text_encoder_2": seeded_t5(),
        "tokenizer_2": t5_tokenizer(),
    }


@cache
def small_pipeline(name):
    """Shared between tests, so not to be changed."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**_SHIFTS.get(name, {"use_dynamic_shifting": True}))
    vae = flux2_vae() if name == "flux2" else flux1_vae()
    parts = {"transformer": seeded_transformer(name), "vae": vae, "scheduler": scheduler, **_text_parts(name)}
    return as_pipeline(_MODELS[name][2], parts)


def as_pipeline(kind, parts):
    pipeline = getattr(diffusers, kind)(**{name: part for name, part in parts.items() if part is not None})
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@cache
def small_folder(name):
    """`small_pipeline(name)` in diffusers' layout, written once. Do not change it."""
    small_pipeline(name).save_pretrained(folder := Path(scratch().name) / f"small-{name}")
    return folder


# From diffusers' names to those of the models' own code. Tensors that get one name are stacked in the order of _RANKS.
_STREAM = r"^transformer_blocks\.(\d+)\."
_SINGLE = r"^single_transformer_blocks\.(\d+)\."
_FLUX_NAMES = {
    _STREAM + r"attn\.to_[qkv]\.": r"double_blocks.\1.img_attn.qkv.",
    _STREAM + r"attn\.add_[qkv]_proj\.": r"double_blocks.\1.txt_attn.qkv.",
    _STREAM + r"attn\.to_out\.0": r"double_blocks.\1.img_attn.proj",
    _STREAM + r"attn\.to_add_out": r"double_blocks.\1.txt_attn.proj",
    _STREAM + r"attn\.norm_([qk])\.weight": r"double_blocks.\1.img_attn.norm.\2_norm.scale",
    _STREAM + r"attn\.norm_added_([qk])\.weight": r"double_blocks.\1.txt_attn.norm.\2_norm.scale",
    _STREAM + r"norm1\.linear": r"double_blocks.\1.img_mod.lin",
    _STREAM + r"norm1_context\.linear": r"double_blocks.\1.txt_mod.lin",
    _STREAM + r"ff\.": r"double_blocks.\1.img_mlp.",
    _STREAM + r"ff_context\.": r"double_blocks.\1.txt_mlp.",
    _SINGLE + r"(attn\.to_[qkv]|proj_mlp|attn\.to_qkv_mlp_proj)\.": r"single_blocks.\1.linear1.",
    _SINGLE + r"(proj_out|attn\.to_out)": r"single_blocks.\1.linear2",
    _SINGLE + r"attn\.norm_([qk])\.weight": r"single_blocks.\1.norm.\2_norm.scale",
    _SINGLE + r"norm\.linear": r"single_blocks.\1.modulation.lin",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
    r"q_norm": "query_norm",
    r"k_norm": "key_norm",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
_Z_IMAGE_NAMES = {r"^all_(\w+)\.2-1": r"\1", r"to_[qkv]\.": "qkv.", r"to_out\.0": "out", r"norm_([qk])": r"\1_norm"}
_RANKS = (r"(to|add)_q", r"(to|add)_k", r"(to|add)_v", "")


def own_names(name, state):
    """A transformer's tensors as its makers and ComfyUI store them."""
    stacks = {}
    for key in sorted(state, key=lambda key: next(n for n, rank in enumerate(_RANKS) if re.search(rank, key))):
        own = key
        for pattern, replacement in (_Z_IMAGE_NAMES if name == "z-image" else _FLUX_NAMES).items():
            own = re.sub(pattern, replacement, own)
        stacks.setdefault(own, []).extend(state[key].chunk(2)[::-1] if key.startswith("norm_out") else [state[key]])
    return {key: torch.cat(parts) for key, parts in stacks.items()}


def part_files(name):
    """The tensors of ComfyUI's files, by their paths in its models folder. The denoiser comes first."""
    pipeline = small_pipeline(name)
    parts = {f"diffusion_models/{name}": own_names(name, pipeline.transformer.state_dict())}
    if name.startswith("flux1"):
        parts["text_encoders/clip_l"] = pipeline.text_encoder.state_dict()
        parts["text_encoders/t5xxl_fp16"] = pipeline.text_encoder_2.state_dict()
    else:
        parts["text_encoders/qwen_3_4b"] = {f"model.{key}": t for key, t in pipeline.text_encoder.state_dict().items()}
    return parts | {"vae/flux2-vae" if name == "flux2" else "vae/ae": pipeline.vae.state_dict()}


def save(tensors, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, path)
    return Path(path)


def write_comfyui(name, models):
    """Writes the model's parts into a `models` folder, and gives their paths."""
    return [save(tensors, Path(models) / f"{place}.safetensors") for place, tensors in part_files(name).items()]


@cache
def small_file(name):
    """The denoiser's file in a ComfyUI folder that holds the other parts too, written once. Do not change them."""
    return write_comfyui(name, Path(scratch().name) / f"comfyui-{name}")[0]


def write_all_in_one(name, path):
    prefixes = {
        "diffusion_models": "model.diffusion_model.",
        "text_encoders": "text_encoders.{}.transformer.",
        "vae": "vae.",
    }
    parts = ((*place.split("/"), tensors) for place, tensors in part_files(name).items())
    return save({prefixes[kind].format(stem) + key: t for kind, stem, own in parts for key, t in own.items()}, path)


def diffusers_inputs(name, latent, context, pooled, timestep, guidance=3.5):
    """The keywords of one call of diffusers' transformer. `latent` is [rows, channels, height, width]."""
    (rows, _, height, width), like = latent.shape, {"device": latent.device}
    time = torch.full((rows,), timestep / 1000, **like)
    if name == "z-image":
        return {"x": list(latent[:, :, None]), "t": 1 - time, "cap_feats": list(context)}
    inputs = {"encoder_hidden_states": context, "timestep": time}
    if name.startswith("flux2"):
        steps, packed = diffusers.Flux2KleinPipeline, torch.nn.functional.pixel_unshuffle(latent, 2)
        ids = {"img_ids": steps._prepare_latent_ids(packed), "txt_ids": steps._prepare_text_ids(context)}
        return inputs | {"hidden_states": steps._pack_latents(packed)} | {key: t.to(**like) for key, t in ids.items()}
    steps = diffusers.FluxPipeline
    return inputs | {
        "hidden_states": steps._pack_latents(latent, *latent.shape),
        "img_ids": steps._prepare_latent_image_ids(rows, height // 2, width // 2, latent.device, torch.float32),
        "txt_ids": torch.zeros(context.shape[1], 3, **like),
        "pooled_projections": pooled,
        "guidance": torch.full((rows,), guidance, **like),
    }


def velocity(name, output, height, width):
    """What diffusers' transformer gave, as the velocity [rows, height, width, channels]."""
    if name == "z-image":
        return -torch.stack(output)[:, :, 0].permute(0, 2, 3, 1)
    packed = output.transpose(1, 2).unflatten(2, (height // 2, width // 2))
    return torch.nn.functional.pixel_shuffle(packed, 2).permute(0, 2, 3, 1)


class TransformerCall:
    """One call of a transformer on random inputs, by diffusers and by Impasto."""

    def __init__(self, name, architecture, height, width, text_tokens, *, timestep=700.0, guidance=3.5):
        self.guidance = guidance
        self.name, self.architecture, self.timestep, draw = name, architecture, timestep, np.random.default_rng(0)
        self.latent = draw.standard_normal((1, height, width, architecture.latent_channels), np.float32)
        self.context = draw.standard_normal((text_tokens, architecture.context_width), np.float32)
        self.pooled = draw.standard_normal(getattr(architecture.config, "pooled_width", 0), np.float32)

    def diffusers_inputs(self, module):
        like = {"device": module.device, "dtype": module.dtype}
        given = (self.latent.transpose(0, 3, 1, 2), self.context[None], self.pooled[None])
        return diffusers_inputs(
            self.name, *(torch.from_numpy(each).to(**like) for each in given), self.timestep, self.guidance
        )

    def by_diffusers(self, module):
        with exact_float32():
            (output,) = module(**self.diffusers_inputs(module), return_dict=False)
        return velocity(self.name, output, *self.latent.shape[1:3]).float().cpu().numpy()

    def conditioning(self):
        size = tuple(side * self.architecture.vae.scale for side in self.latent.shape[2:0:-1])
        return self.architecture.conditioning(
            [Encoding(self.context, self.pooled)], size, self.guidance, negative=False
        )

    def by_impasto(self, backend, tensors, precision):
        architecture, (_, height, width, _), rows = self.architecture, self.latent.shape, self.conditioning()
        inputs = {name: row[None] for name, row in rows.items()} | architecture.timestep_inputs([self.timestep])
        inputs["latent"] = architecture.pack(self.latent)
        graph = architecture.denoiser(
            DenoiserShape(1, height, width, len(rows["context"]), f16=precision in ("f16", "fp8"))
        )
        used = {value.name: inputs[value.name] for value in graph.inputs}
        return architecture.unpack(run_graph(backend, graph, tensors, used, precision)["prediction"], height, width)
