"""A transformer's other networks as an all-in-one file holds them, with what their shapes do not show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from impasto.families.base import VAE, text_role
from impasto.families.common.clip import ClipPooler
from impasto.families.common.ldm_vae import ldm_vae_entries
from impasto.families.common.qwen import VISION, QwenEncoder
from impasto.families.common.qwen_vae import qwen_vae_entries
from impasto.families.common.record import clip_section, section_of
from impasto.families.common.t5 import T5Encoder
from impasto.families.text import TextEncoder
from impasto.models.config import VaeConfig
from impasto.models.qwen import QWEN3_06B, QWEN3_8B
from impasto.models.qwen_vae import QwenVaeConfig
from impasto.tensors.files.writing import TensorEntry, kept_entry
from impasto.tensors.stored import Tensors

DENOISER_PREFIX = "model.diffusion_model."
_TABLES = ("embed", "shared.", "relative_attention_bias")


def other_entries(
    encoders: Sequence[TextEncoder], vae: VaeConfig, tensors: Mapping[str, Tensors], *, gguf: bool
) -> Iterator[TensorEntry]:
    for index, encoder in enumerate(encoders):
        prefix = f"text_encoders.{_place(encoder, index, gguf=gguf)}."
        for name, tensor in tensors[text_role(index)].items():
            # Qwen-VL is known by its names, since its source may lack the vision tower.
            inner = "language_model." * (_has_vision(encoder) and not name.startswith(VISION))
            spared = any(word in name for word in _TABLES)
            key = (prefix + inner + name).replace("text_model.text_projection", "text_projection")
            yield kept_entry(key, tensor.shape, [tensor], spared=spared)
    if isinstance(vae, QwenVaeConfig):
        yield from qwen_vae_entries(tensors[VAE], "vae.")
        return
    for entry in ldm_vae_entries(vae, tensors[VAE], "vae."):
        yield kept_entry(entry.key, entry.shape, entry.parts, spared=True)


def other_sections(
    encoders: Sequence[TextEncoder], vae: VaeConfig, tensors: Mapping[str, Tensors]
) -> dict[str, dict[str, Any]]:
    sources: dict[str, object] = dict.fromkeys(("vae", "latents"), vae) if tensors[VAE] else {}
    for index, encoder in enumerate(encoders):
        assert isinstance(encoder, QwenEncoder | T5Encoder | ClipPooler)
        if tensors[text_role(index)]:
            is_clip = isinstance(encoder, ClipPooler)
            sources[clip_section(second=index > 0) if is_clip else encoder.vocabulary] = encoder.config
    return {section: section_of(section, source) for section, source in sources.items()}


def _place(encoder: TextEncoder, index: int, *, gguf: bool) -> str:
    """ComfyUI's path. Only stable-diffusion.cpp takes encoders from a GGUF file, and it has its own for Qwen3."""
    if not isinstance(encoder, QwenEncoder):
        return "t5xxl.transformer" if isinstance(encoder, T5Encoder) else f"clip_{'lg'[index]}.transformer.text_model"
    size = {QWEN3_06B.width: "06", QWEN3_8B.width: "8"}.get(encoder.config.width, "4")
    name = f"qwen3{'vl' * encoder.config.vision}_{size}b" if encoder.config.head_norms else "qwen25_7b"
    return "llm.model" if gguf else f"{name}.transformer.model"


def _has_vision(encoder: TextEncoder) -> bool:
    return isinstance(encoder, QwenEncoder) and encoder.config.vision
