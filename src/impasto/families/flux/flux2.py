"""FLUX.2 klein, 4B and 9B, distilled and base, with Qwen3 as the text encoder. Each can edit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import RequestError
from impasto.families.base import text_role
from impasto.families.common.config_key import config_key
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import MAX_TOKENS, QwenEncoder
from impasto.families.common.transformer import NATIVE_SIZE, UNDISTILLED, Grid, ModelVariant
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import Network, UnusableError
from impasto.families.common.wanted import wanted_qwen, wanted_vae
from impasto.families.flux.base import Flux, diffusers_layers
from impasto.families.latents import FLUX2_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import TokenizedPrompt
from impasto.families.training import ShiftLine, Training
from impasto.models.config import FLUX2_VAE, VaeConfig
from impasto.models.flux import FluxConfig
from impasto.models.qwen import QWEN3_4B, QWEN3_8B
from impasto.models.transformer import PATCH, Positions, Rotary, grid_positions
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import QWEN_VOCABULARY

_KLEIN_4B = FluxConfig(3072, 9216, 5, 20, 128, 128, 7680, 0, 256, False, True, Rotary((32, 32, 32, 32), 2000.0))
_KLEIN_9B = replace(_KLEIN_4B, width=4096, hidden_width=12288, double_blocks=8, single_blocks=24, context_width=12288)
_NAMES = {_KLEIN_4B: "flux2-klein-4b", _KLEIN_9B: "flux2-klein-9b"}
_STATES = (9, 18, 27)
MOST_REFERENCES = 10
_PEER_SHIFTS = {"ComfyUI": math.exp(2.02)}
_REFERENCE_SPACING = 10  # between the pictures, along the first axis of the positions
# Its makers' fit of the best shift's logarithm: a slope and an intercept in tokens, for 10 and for 200 steps.
_AT_10_STEPS, _AT_200_STEPS, _MOST_FITTED_TOKENS = (8.73809524e-05, 1.89833333), (0.00016927, 0.45666666), 4300


class Flux2Pictures(Flux):
    """FLUX.2's latents and reference pictures, which FLUX 3 keeps."""

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_vae(self.vae, "FLUX.2's", "flux2-vae.safetensors in Comfy-Org/flux2-dev", "(flux2)?v?ae")

    def arrange_noise(self, drawn: Array) -> Array:
        """Its noise is drawn for the tokens' channels, and not the latent's."""
        images, channels, height, width = drawn.shape
        return self.unpack(drawn.reshape(images, channels * PATCH**2, -1).swapaxes(1, 2), height, width)

    def latent_format(self, training: Training) -> LatentFormat:
        return FLUX2_LATENTS

    def as_reference(self, picture: Image.Image) -> Image.Image:
        """At most a megapixel, with what does not fill a token cropped from both sides."""
        if (scale := NATIVE_SIZE / math.sqrt(picture.width * picture.height)) < 1:
            size = (max(int(picture.width * scale), 1), max(int(picture.height * scale), 1))
            picture = picture.resize(size, Image.Resampling.LANCZOS)
        if min(picture.size) < self.size_step:
            raise RequestError(
                f"A reference picture's sides must have at least {self.size_step} pixels. Use a larger one."
            )
        (left, width), (top, height) = (
            (side % self.size_step // 2, side - side % self.size_step) for side in picture.size
        )
        return picture.crop((left, top, left + width, top + height))


class Flux2(Flux2Pictures):
    family, title = "flux2", "FLUX.2 klein"
    usual = _KLEIN_4B
    overflows_f16 = (text_role(0),)
    variants: ClassVar = {
        "distilled": ModelVariant(
            4,
            references=MOST_REFERENCES,
            names=rf"^(?!.*{UNDISTILLED})(.*distill|(?!.*base).*klein.?[49]b)",
            peer_shifts=_PEER_SHIFTS,
        ),
        "base": ModelVariant(50, 4, references=MOST_REFERENCES, names=f"base|{UNDISTILLED}", peer_shifts=_PEER_SHIFTS),
    }
    diffusers_class = "Flux2Transformer2DModel"
    diffusers_layers = diffusers_layers(
        "time_guidance_embed",
        {
            **{f"double_stream_modulation_{name}.linear": f"{name}.mod" for name in ("img", "txt")},
            "single_stream_modulation.linear": "single.mod",
        },
        {"linear_in": "mlp_gate mlp_up", "linear_out": "mlp_down"},
        {"attn.to_qkv_mlp_proj": "q k v mlp_gate mlp_up", "attn.to_out": "proj"},
    )
    telling_layers = ("img_in", "img.mod", "single.mod", "final_layer.linear")

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> FluxConfig:
        config = super().infer(outline, tensors, settings)
        if config.embeds_guidance or config.context_width % len(_STATES) or config.in_channels != config.out_channels:
            raise UnusableError("FLUX.2 dev, whose text encoder is Mistral, is not supported. Use FLUX.2 klein.")
        return config

    @classmethod
    def assemble(cls, config: FluxConfig, parts: PartFinder) -> tuple[Flux2, Sequence[Network[Any] | None]]:
        found = parts.find(wanted_qwen(width := config.context_width // len(_STATES), lambda _: _STATES))
        usual = QWEN3_8B if width == QWEN3_8B.width else replace(QWEN3_4B, width=width)
        encoder = QwenEncoder(found.network.config if found else usual, _STATES, padded=True)
        vae = replace(FLUX2_VAE, latent_channels=config.out_channels // PATCH**2)
        vocabulary = found.vocabulary if found else QWEN_VOCABULARY
        return cls(vae, config, (encoder,), vocabulary), [found.network if found else None]

    def stated_variant(self, index: JsonConfig) -> str | None:
        return ("distilled" if index.get("is_distilled") else "base") if index.values else None

    @property
    def key(self) -> str:
        return _NAMES.get(self.config) or config_key(self.family, self.config)

    @property
    def lora_title(self) -> str:
        return self.title + {_KLEIN_4B: " 4B", _KLEIN_9B: " 9B"}.get(self.config, "")

    def log_shift(self, line: ShiftLine, tokens: int, steps: int) -> float:
        few, many = (slope * tokens + intercept for slope, intercept in (_AT_10_STEPS, _AT_200_STEPS))
        return many if tokens > _MOST_FITTED_TOKENS else few + (many - few) * (steps - 10) / (200 - 10)

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        (encoder,) = self.text_encoders
        assert isinstance(encoder, QwenEncoder)
        return encoder.tokenize(text, self.vocabulary, thinking=False)

    def context_rows(self, tokens: int) -> int:
        return MAX_TOKENS

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        grids = enumerate((picture, *references))
        pictures = (grid_positions(_REFERENCE_SPACING * index, *map(range, grid), 0) for index, grid in grids)
        return np.concatenate([grid_positions(0, 0, 0, range(text_tokens)), *pictures])


FLUX2 = TransformerFamily(
    {
        _NAMES[config]: Flux2(FLUX2_VAE, config, (QwenEncoder(qwen, _STATES, padded=True),), QWEN_VOCABULARY)
        for config, qwen in ((_KLEIN_4B, QWEN3_4B), (_KLEIN_9B, QWEN3_8B))
    }
)
