"""Seeded diffusers pipelines of Chroma, SD 3.5, FLUX 3 klein and Anima, small enough for whole jobs."""

from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import transformers

from support.checkpoints import scratch
from support.oracles import clip_tokenizer, seeded_module
from support.pipelines import PROMPT, expected
from support.text_encoders import seeded_t5
from support.transformers import as_pipeline, flux1_vae, t5_tokenizer

SIZE = {"width": 80, "height": 48}
STEPS = 2
_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}


def _chroma():
    sizes = {"num_layers": 2, "num_single_layers": 2, "approximator_hidden_dim": 48, "approximator_layers": 2}
    model = diffusers.ChromaTransformer2DModel(**_HEADS, **sizes, axes_dims_rope=(4, 14, 14), joint_attention_dim=48)
    seeded_module(model, "transformer").distilled_guidance_layer.out_proj.weight *= 0.25
    # diffusers makes the mask a float, which attention adds to the logits. The model's own code masks.
    model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": named["attention_mask"].bool()}), with_kwargs=True
    )
    parts = {"transformer": model, "vae": flux1_vae(), "text_encoder": seeded_t5(), "tokenizer": t5_tokenizer()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return as_pipeline("ChromaPipeline", parts | {"scheduler": scheduler})


def _clip(width, activation):
    sizes = {"hidden_size": width, "projection_dim": width, "num_attention_heads": width // 64, "num_hidden_layers": 2}
    config = transformers.CLIPTextConfig(**sizes, intermediate_size=96, hidden_act=activation)
    return seeded_module(transformers.CLIPTextModelWithProjection(config), f"clip {width}")


def _sd35():
    sizes = {"joint_attention_dim": 224, "pooled_projection_dim": 192, "caption_projection_dim": 64, "num_layers": 3}
    model = diffusers.SD3Transformer2DModel(
        **_HEADS, **sizes, pos_embed_max_size=12, dual_attention_layers=(0,), qk_norm="rms_norm"
    )
    seeded_module(model, "transformer").pos_embed.pos_embed *= 64
    parts = {"transformer": model, "vae": flux1_vae(1.5305, 0.0609)}
    parts |= {"text_encoder": _clip(64, "quick_gelu"), "tokenizer": clip_tokenizer()}
    parts |= {"text_encoder_2": _clip(128, "gelu"), "tokenizer_2": clip_tokenizer("!")}
    parts |= {"text_encoder_3": seeded_t5(d_model=224), "tokenizer_3": t5_tokenizer()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return as_pipeline("StableDiffusion3Pipeline", parts | {"scheduler": scheduler})


_MAKERS = {"chroma": _chroma, "sd35": _sd35}


@cache
def small_pipeline(name):
    """Shared between tests, so not to be changed."""
    return _MAKERS[name]()


@cache
def small_folder(name):
    """`small_pipeline(name)` in diffusers' layout, written once. Do not change it."""
    small_pipeline(name).save_pretrained(folder := Path(scratch().name) / f"small-{name}")
    return folder


def by_diffusers(name, prompt=PROMPT, **settings):
    """SD 3's pipeline would shift its last noise level twice, so every pipeline is given the usual levels."""
    sigmas = np.linspace(1, 1 / STEPS, STEPS).tolist()
    return expected(small_pipeline(name), prompt, steps=STEPS, sigmas=sigmas, **SIZE | settings)
