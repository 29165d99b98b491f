"""Every name that a file may give each tensor. Python's readers rename what they find; the library looks names up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from impasto.bundle.weights import FileKey, NetworkKeys, Shape
from impasto.families.base import DENOISER, DenoiserShape, text_role
from impasto.families.common.clip import VOCABULARY
from impasto.families.common.ldm_vae import ldm_vae_entries
from impasto.families.common.lora_names import modules_of
from impasto.families.common.validate import shapes_of
from impasto.families.sd.architecture import StableDiffusion
from impasto.families.sd.ldm_names import ldm_unet_modules, openclip_name
from impasto.graph.graph import Graph
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import TinyVaeConfig
from impasto.models.tiny_vae import tiny_decoder
from impasto.tensors.stored import assumed_tensors

DECODER, ENCODER, TINY_DECODER = "decoder", "encoder", "taesd"
TAESD = TinyVaeConfig(64, (3, 3, 3, 1))
FIRST_FILTER, GUIDANCE_MATRIX = "conv_in.weight", "time_embedding.cond_proj.weight"

# What a file is if a tensor's name holds one of the marks. The first match wins, and is asked for only after a misfit.
OTHER_FILES = {
    "a LoRA": ("lora_down.", "lora_A.", "lora.down.", ".hada_w1_a", ".lokr_w1"),
    "a ControlNet": ("input_hint_block.", "controlnet_cond_embedding."),
    "Wan": ("head.modulation", "condition_embedder.text_embedder."),
    "HunyuanVideo or HunyuanImage": ("individual_token_refiner.", "context_embedder.token_refiner."),
    "HiDream": ("double_stream_blocks.0.block.",),
    "Z-Image": ("cap_pad_token",),
    "Lumina 2": ("noise_refiner.",),
    "Chroma": ("distilled_guidance_layer.",),
    "FLUX.2": ("double_stream_modulation_img.",),
    "FLUX": ("double_blocks.", "single_transformer_blocks."),
    "SD 3": ("joint_blocks.", "pos_embed.proj."),
    "Qwen-Image": ("transformer_blocks.0.img_mlp.",),
    "Krea 2": ("txtfusion.", "text_fusion."),
    "Anima": ("llm_adapter.",),
    "PixArt": ("t_block.1.", "adaln_single."),
    "AuraFlow": ("double_layers.0.", "joint_transformer_blocks."),
    "Stable Cascade": ("clip_txt_mapper.", "clip_txt_pooled_mapper."),
    "SDXL": ("label_emb.0.0.", "add_embedding.linear_1."),
    "SD 2": ("cond_stage_model.model.", "conditioner.embedders.0.model."),
    "SD 1": ("cond_stage_model.transformer.",),
}

_FIRST_ENCODER = ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer.")
_ONLY_ENCODER = ("cond_stage_model.model.", "conditioner.embedders.0.model.")
_SECOND_ENCODER = ("conditioner.embedders.1.model.", "cond_stage_model.1.transformer.")
_OLD_VAE_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
# LoRAs' names are looked up with underscores for dots.
_PEFT = ("", "base_model_model_")
_LORA_PREFIXES = {
    DENOISER: ("lora_unet_", "lycoris_", "unet_", "model_diffusion_model_", "diffusion_model_", ""),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder_", "text_encoders_clip_l_transformer_", ""),
    "text_encoder_2": ("lora_te2_", "text_encoder_2_", "text_encoders_clip_g_transformer_"),
}


def network_keys(architecture: StableDiffusion) -> list[NetworkKeys]:
    return [
        _unet(architecture),
        *(_text_encoder(architecture, index) for index in range(len(architecture.text_encoders))),
        _vae_half(architecture, DECODER, architecture.decoder(8, 8)),
        _vae_half(architecture, ENCODER, architecture.encoder(8, 8)),
        _taesd(),
    ]


def _unet(architecture: StableDiffusion) -> NetworkKeys:
    shapes = shapes_of(architecture.denoiser(DenoiserShape(1, 8, 8, CHUNK_LENGTH)))
    modules = ldm_unet_modules(architecture.unet, modules_of(shapes))

    def names(name: str) -> Iterator[str]:
        module, _, parameter = name.rpartition(".")
        yield from (f"{modules[module]}.{parameter}", name, name.replace("time_embedding.cond", "time_embed.cond"))

    return NetworkKeys(
        DENOISER,
        "UNet",
        ("model.diffusion_model.", ""),
        shapes,
        {name: _plain(names(name)) for name in shapes},
        {FIRST_FILTER: {"fewer_inputs": architecture.latent_channels}, GUIDANCE_MATRIX: {"optional": True}},
        ["".join(each) for each in product(_LORA_PREFIXES[DENOISER], _PEFT)],
        _lora_names(architecture, DENOISER, shapes),
        quantisable=True,
    )


def _text_encoder(architecture: StableDiffusion, index: int) -> NetworkKeys:
    config, role, count = architecture.text_encoders[index], text_role(index), len(architecture.text_encoders)
    tables = {TOKEN_TABLE: (VOCABULARY, config.width), POSITION_TABLE: (CHUNK_LENGTH, config.width)}
    shapes = {**tables, **shapes_of(clip(config, 1, config.layers, normed=True))}
    prefixes = _SECOND_ENCODER if index else _FIRST_ENCODER + _ONLY_ENCODER * (count == 1)
    lora_prefixes = product(_LORA_PREFIXES[architecture.folder_names[role]], _PEFT, ("text_model_", ""))
    return NetworkKeys(
        role,
        "second text encoder" if index else "text encoder",
        (*prefixes, ""),
        shapes,
        {name: list(_clip_keys(name)) for name in shapes},
        {TOKEN_TABLE: {"more_rows": True}} | {name: {"optional": True} for name in architecture.idle_tensors(role)},
        ["".join(each) for each in lora_prefixes],
        _lora_names(architecture, role, shapes),
        quantisable=True,
    )


def _clip_keys(name: str) -> Iterator[FileKey]:
    yield from _plain((f"text_model.{name}", name))
    layer, openclip = name.split(".")[-2], openclip_name(name)
    if layer == "text_projection":  # x @ W, where a linear layer computes x @ W.T
        yield from (FileKey(prefix + openclip, transposed=True) for prefix in ("", "text_model."))
    else:
        yield FileKey(openclip, "qkv".index(layer[0]), 3) if "in_proj" in openclip else FileKey(openclip)


def _vae_half(architecture: StableDiffusion, half: str, graph: Graph) -> NetworkKeys:
    tensors = assumed_tensors(graph.weights)

    def names(name: str, ldm: str) -> Iterator[str]:
        yield from (ldm, name)
        yield from (name.replace(f".{new}.", f".{old}.") for new, old in _OLD_VAE_ATTENTION.items())

    entries = zip(tensors, ldm_vae_entries(architecture.vae, tensors, ""), strict=True)
    keys = {name: _plain(names(name, entry.key)) for name, entry in entries}
    return NetworkKeys(half, f"VAE's {half}", ("first_stage_model.", "vae.", ""), shapes_of(graph), keys)


def _taesd() -> NetworkKeys:
    """Files number its layers, those without weights too. diffusers leaves out the first, which is the clamp."""
    numbers, number = {"decoder.conv_in": 1}, 3
    for level, blocks in enumerate(TAESD.blocks):
        if level:
            numbers[f"decoder.levels.{level}.resample"], number = number + 1, number + 2
        numbers |= {f"decoder.levels.{level}.blocks.{block}": number + block for block in range(blocks)}
        number += blocks
    numbers["decoder.conv_out"] = number

    shapes = shapes_of(tiny_decoder(TAESD, 1, 8, 8))
    keys = {
        name: _plain((f"decoder.layers.{number - 1}{name[len(layer) :]}", f"{number}{name[len(layer) :]}"))
        for name in shapes
        for layer, number in numbers.items()
        if name.startswith(f"{layer}.")
    }
    unbiased = {name: {"optional": True} for name in shapes if name.endswith(".resample.bias")}
    return NetworkKeys(TINY_DECODER, "TAESD decoder", ("", "decoder.", "taesd_decoder."), shapes, keys, unbiased)


def _plain(names: Iterable[str]) -> list[FileKey]:
    return [FileKey(name) for name in dict.fromkeys(names)]


def _lora_names(architecture: StableDiffusion, role: str, shapes: Mapping[str, Shape]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for flat, (module,) in architecture.lora_modules(role, tuple(shapes)).items():
        if len(shapes[name := f"{module}.weight"]) > 1:
            names[name].append(flat)
    return names
