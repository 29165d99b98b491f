"""Seeded diffusers pipelines of Chroma, SD 3.5, FLUX 3 klein and Anima, small enough for whole jobs."""

from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.transformers import transformer_cosmos

from support.checkpoints import scratch
from support.oracles import clip_tokenizer, seeded_module
from support.pipelines import PROMPT, exact_float32, expected
from support.qwen_parts import qwen_vae, seeded_qwen3_vl
from support.text_encoders import qwen_tokenizer, seeded_qwen, seeded_t5
from support.transformers import as_pipeline, flux1_vae, flux2_vae, t5_tokenizer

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


def _modular(blocks, parts):
    pipeline = blocks.init_pipeline()
    for name, part in parts.items():
        setattr(pipeline, name, part)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@cache
def _qwen3_vl():
    return seeded_qwen3_vl(hidden_size=16, intermediate_size=16, num_hidden_layers=33)


def _flux3(*, distilled):
    sizes = {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (8,) * 4, "joint_attention_dim": 8 * 16}
    model = seeded_module(diffusers.Flux3Transformer2DModel(**_HEADS, **sizes, flow_map=distilled), "transformer")
    blocks = diffusers.Flux3DistilledAutoBlocks() if distilled else diffusers.Flux3AutoBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")
    chat = partial(qwen_tokenizer().apply_chat_template, enable_thinking=True)  # Qwen3-VL's has no thoughts
    processor = SimpleNamespace(tokenizer=qwen_tokenizer(), apply_chat_template=chat)
    parts = {"transformer": model, "vae": flux2_vae(), "text_encoder": _qwen3_vl(), "tokenizer": processor}
    return _modular(blocks, parts)


def spare_cosmos_torchvision():
    """Anima's transformer needs it only to resize a mask of zeros."""
    if not hasattr(transformer_cosmos, "transforms"):
        functional = SimpleNamespace(resize=lambda x, size, interpolation: torch.nn.functional.interpolate(x, size))
        modes = SimpleNamespace(NEAREST="nearest")
        transformer_cosmos.transforms = SimpleNamespace(functional=functional, InterpolationMode=modes)


def _anima():
    spare_cosmos_torchvision()
    sizes = {"num_layers": 2, "text_embed_dim": 32, "adaln_lora_dim": 16, "rope_scale": (1.0, 4.0, 4.0)}
    model = diffusers.CosmosTransformer3DModel(**_HEADS, **sizes, extra_pos_embed_type=None)
    adapter = diffusers.AnimaTextConditioner(48, 32, 32, num_layers=2, num_attention_heads=2)
    parts = {"transformer": seeded_module(model, "transformer"), "text_conditioner": seeded_module(adapter, "adapter")}
    parts |= {"vae": qwen_vae(), "text_encoder": seeded_qwen(num_hidden_layers=2), "tokenizer": qwen_tokenizer()}
    parts |= {"t5_tokenizer": t5_tokenizer(), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)}
    return _modular(diffusers.AnimaAutoBlocks(), parts)


_MAKERS = {"chroma": _chroma, "sd35": _sd35, "anima": _anima}
_MAKERS |= {"flux3": partial(_flux3, distilled=True), "flux3-base": partial(_flux3, distilled=False)}


@cache
def small_pipeline(name):
    """Shared between tests, so not to be changed."""
    return _MAKERS[name]()


@cache
def small_folder(name):
    """`small_pipeline(name)` in diffusers' layout, written once. Do not change it."""
    pipeline, folder = small_pipeline(name), Path(scratch().name) / f"small-{name}"
    if not isinstance(pipeline, diffusers.ModularPipeline):
        pipeline.save_pretrained(folder)
        return folder
    for part in ("transformer", "text_conditioner", "text_encoder", "vae", "scheduler"):
        if hasattr(pipeline, part):
            getattr(pipeline, part).save_pretrained(folder / part)
    return folder


def by_diffusers(name, prompt=PROMPT, **settings):
    """SD 3's pipeline would shift its last noise level twice, so every pipeline is given the usual levels."""
    sigmas = np.linspace(1, 1 / STEPS, STEPS).tolist()
    if not isinstance(pipeline := small_pipeline(name), diffusers.ModularPipeline):
        return expected(pipeline, prompt, steps=STEPS, sigmas=sigmas, **SIZE | settings)
    if "cfg_scale" in settings:
        pipeline.guider = diffusers.ClassifierFreeGuidance(guidance_scale=settings.pop("cfg_scale"))
    usual = SIZE | {"num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(7)}
    with exact_float32():
        return np.stack(pipeline(prompt=prompt, output="images", **usual | settings))
