"""The published architectures with seeded float16 weights: the same numbers for diffusers and for Impasto."""

import sys
from pathlib import Path
from typing import Any

import torch

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.families.base import text_role
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.families.training import Training
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.tensors.seeded import SeededTensor, seeded_tensors
from impasto.tensors.stored import Tensors

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.roles import encoders_of

PROMPT = "a lighthouse on a cliff at dusk, oil painting"
NEGATIVE = "blurry, low contrast"
_SDXL_UNET = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": (5, 10, 20),
    "transformer_layers_per_block": (1, 2, 10),
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def checkpoint(name: str) -> Checkpoint:
    model = ARCHITECTURES[name]
    encoders = tuple(
        {
            **seeded_tensors([clip(config, 1, config.layers, normed=True)]),
            TOKEN_TABLE: SeededTensor(TOKEN_TABLE, (49408, config.width)),
            POSITION_TABLE: SeededTensor(POSITION_TABLE, (CHUNK_LENGTH, config.width)),
        }
        for config in model.text_encoders
    )
    denoiser = seeded_tensors([unet(model.unet, 1, 8, 8, CHUNK_LENGTH)])
    vae = seeded_tensors([vae_decoder(model.vae, 1, 8, 8), vae_encoder(model.vae, 1, 64, 64)])
    tensors = {"unet": denoiser, "vae": vae, **{text_role(index): own for index, own in enumerate(encoders)}}
    return Checkpoint(name, Path(name), "seeded", model, Training(), tensors)


def _filled(make: Any, tensors: Tensors) -> Any:
    with torch.device("cuda"):
        module = make().half().eval().requires_grad_(False)
    for key, parameter in module.named_parameters():
        parameter.copy_(torch.from_numpy(tensors[key.removeprefix("text_model.")].read()).view(parameter.shape))
    return module


def _options(name: str) -> dict[str, Any]:
    return {"cross_attention_dim": ARCHITECTURES[name].unet.context_width, **(_SDXL_UNET if name == "sdxl" else {})}


def diffusers_unet(name: str) -> Any:
    from diffusers import UNet2DConditionModel

    size = 128 if name == "sdxl" else 64
    return _filled(lambda: UNet2DConditionModel(sample_size=size, **_options(name)), checkpoint(name).tensors["unet"])


def _controlnet(name: str) -> Any:
    from diffusers import ControlNetModel

    return ControlNetModel(**{key: value for key, value in _options(name).items() if key != "up_block_types"})


def controlnet_tensors(name: str) -> Tensors:
    with torch.device("meta"):
        return {key: SeededTensor(key, tuple(value.shape)) for key, value in _controlnet(name).named_parameters()}


def diffusers_controlnet(name: str) -> Any:
    return _filled(lambda: _controlnet(name), controlnet_tensors(name))


def diffusers_vae() -> Any:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    options = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "force_upcast": False}
    return _filled(lambda: AutoencoderKL(sample_size=512, **options, **blocks), checkpoint("sd15").tensors["vae"])


def diffusers_pipeline(name: str) -> Any:
    import diffusers
    import transformers
    from support.oracles import clip_tokenizer

    parts = {}
    for suffix, config, tensors in zip(
        ("", "_2"), ARCHITECTURES[name].text_encoders, encoders_of(checkpoint(name)), strict=False
    ):
        settings = transformers.CLIPTextConfig(
            hidden_size=config.width,
            intermediate_size=config.hidden_width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            hidden_act=config.activation,
            projection_dim=config.width,
        )
        kind = transformers.CLIPTextModelWithProjection if config.projection_width else transformers.CLIPTextModel
        parts[f"text_encoder{suffix}"] = _filled(lambda kind=kind, settings=settings: kind(settings), tensors)
        parts[f"tokenizer{suffix}"] = clip_tokenizer("!") if suffix else clip_tokenizer()
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    parts |= {"unet": diffusers_unet(name), "vae": diffusers_vae()}
    parts["scheduler"] = diffusers.EulerDiscreteScheduler(**betas, steps_offset=1)
    if name == "sdxl":
        pipeline = diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False)
    else:
        absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(**parts, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
