"""CLIP's vision encoder: its files, under transformers' names, and how it is shown a picture."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from PIL import Image

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline, usual_heads
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    checked,
    damaged,
    require_divisible,
    require_within,
    shapes_of,
)
from impasto.models.clip import CLASS_TABLE, PATCH_LAYER, POSITION_TABLE, clip_vision
from impasto.models.config import ClipVisionConfig
from impasto.tensors.stored import Floats, Tensors

_NAME = "image encoder"
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_OPENCLIP_HEADS = {1280: 16, 1664: 16}  # by width: ViT-H and ViT-bigG. OpenAI's are narrower, and have quick_gelu
_MOST_SIDE = 64  # tokens
_MOST_ELONGATED = 16  # a thinner strip is cut before it is scaled, which could make it huge


def read_clip_vision(found: Named, settings: JsonConfig | None) -> Network[ClipVisionConfig]:
    """The file may hold a whole CLIP."""
    tensors = {name.removeprefix("vision_model."): tensor for name, tensor in found.items()}
    outline, filters = Outline(_NAME, tensors), f"{PATCH_LAYER}.weight"
    width, layers = outline.outputs(PATCH_LAYER), outline.count("encoder.layers")
    side = math.isqrt(outline.outputs(POSITION_TABLE.removesuffix(".weight")) - 1)
    require_within(f"layers in the {_NAME}", layers, MAX_LAYERS)
    require_within(f"tokens along the {_NAME}'s picture", side, _MOST_SIDE)
    if (
        tensors[filters].shape[1:] != (3, patch := tensors[filters].shape[-1], patch)
        or not tensors[filters].is_contiguous
    ):
        raise damaged(f"the {_NAME} lacks a usable {filters}")
    tensors[filters] = replace(tensors[filters], shape=(width, 3 * patch**2), strides=())
    if settings and settings.get("vision_config"):
        settings = settings.section("vision_config")
    heads = settings.count("num_attention_heads", 12) if settings and settings.values else _OPENCLIP_HEADS.get(width)
    activation: Literal["gelu", "quick_gelu"] = "gelu" if width in _OPENCLIP_HEADS else "quick_gelu"
    config = ClipVisionConfig(
        width=width,
        heads=heads or usual_heads(_NAME, width),
        hidden_width=outline.outputs("encoder.layers.0.mlp.fc1"),
        layers=layers,
        activation=settings.choice("hidden_act", activation, ("gelu", "quick_gelu")) if settings else activation,
        patch=patch,
        side=side,
        projection_width=outline.outputs("visual_projection") if outline.has("visual_projection") else 0,
    )
    require_divisible(_NAME, width, config.heads, "heads")
    shapes = shapes_of(clip_vision(config, pooled=bool(config.projection_width)))
    tables = {CLASS_TABLE: (width,), POSITION_TABLE: (config.tokens, width)}
    return Network(config, checked(_NAME, {**shapes, **tables}, tensors))


def seen_pixels(picture: Image.Image, config: ClipVisionConfig) -> Floats:
    """The middle square of an RGB picture, scaled and normalised as by transformers' CLIPImageProcessor."""
    size, shortest = config.side * config.patch, min(picture.size)
    kept = _middle(picture, *(min(side, _MOST_ELONGATED * shortest) for side in picture.size))
    width, height = (int(size * side / shortest) for side in kept.size)
    pixels = np.asarray(_middle(kept.resize((width, height), Image.Resampling.BICUBIC), size, size), np.float32)
    return np.asarray((pixels / 255 - _MEAN) / _DEVIATION, np.float32)


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def vision_inputs(pixels: Floats, config: ClipVisionConfig, tensors: Tensors) -> dict[str, Floats]:
    """The graph's inputs for `seen_pixels`."""
    patches = pixels.reshape(config.side, config.patch, config.side, config.patch, 3).transpose(0, 2, 4, 1, 3)
    positions = tensors[POSITION_TABLE].read().astype(np.float32)
    positions[0] += tensors[CLASS_TABLE].read().astype(np.float32)
    return {
        "patches": np.pad(patches.reshape(1, config.side**2, -1), ((0, 0), (1, 0), (0, 0))),
        "positions": positions[None],
    }
