"""FLUX.1 dev, schnell, Kontext, Fill, Canny and Depth, with CLIP-L and T5 as their text encoders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.families.base import Architecture, text_role
from impasto.families.common.clip import ClipPooler
from impasto.families.common.config_key import config_key
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.t5 import T5Encoder
from impasto.families.common.transformer import UNDISTILLED, Grid, ModelVariant
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import Network, UnusableError
from impasto.families.common.wanted import wanted_clip, wanted_flux1_vae, wanted_t5
from impasto.families.flux.base import Flux, diffusers_layers
from impasto.families.latents import FLUX1_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import TokenizedPrompt
from impasto.families.training import Training
from impasto.models.config import CLIP_L, FLUX1_VAE, ClipConfig, VaeConfig
from impasto.models.flux import FluxConfig
from impasto.models.t5 import T5_XXL, T5Config
from impasto.models.transformer import PATCH, Positions, grid_positions
from impasto.tensors.stored import Floats
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import T5_VOCABULARY

_SCHNELL_TOKENS = 256
_UNGUIDED = ("schnell", "base")  # the variants without a guidance embedding; the second had its distillation undone
_UNDISTILLED = f"{UNDISTILLED}|(open|libre).?flux"
_CONTROLS = ("canny", "depth")
_FIRST_MATRIX = "img_in.weight"
_PEER_SHIFTS = dict.fromkeys(("ComfyUI", "Forge"), math.exp(1.15))  # they use the shift for a megapixel at every size
# The upright sizes at which Kontext saw its reference pictures. It saw each on its side too.
_KONTEXT_SIZES = ((672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184),
                  (944, 1104), (1024, 1024))  # fmt: skip


def _encoders(clip: ClipConfig, t5: T5Config) -> tuple[ClipPooler, T5Encoder]:
    return ClipPooler(clip), T5Encoder(t5)


def _fill_channels(config: FluxConfig, vae: VaeConfig) -> int:
    """A token of Fill's holds the noisy latent, the masked picture's latent, and the mask's pixels."""
    return 2 * config.out_channels + (PATCH * vae.scale) ** 2


class Flux1(Flux):
    family, title = "flux1", "FLUX.1"
    usual = FluxConfig()
    overflows_f16 = (text_role(1),)
    takes_controlnets = True
    variants: ClassVar = {
        "dev": ModelVariant(28, guidance=3.5, names="^(?!.*kontext).*(dev|krea)", peer_shifts=_PEER_SHIFTS),
        "kontext": ModelVariant(28, guidance=3.5, references=1, names="kontext", peer_shifts=_PEER_SHIFTS),
        "schnell": ModelVariant(4, shift=1, names=f"^(?!.*({_UNDISTILLED})).*schnell", peer_shifts={"Forge": math.e}),
        "base": ModelVariant(28, 3.5, names=_UNDISTILLED, peer_shifts={"ComfyUI": 1, "Forge": math.e}),
        "fill": ModelVariant(50, guidance=30, strength=1, peer_shifts=_PEER_SHIFTS),
        "canny": ModelVariant(50, guidance=30, names="canny", peer_shifts=_PEER_SHIFTS),
        "depth": ModelVariant(30, guidance=10, names="depth", peer_shifts=_PEER_SHIFTS),
    }
    diffusers_class = "FluxTransformer2DModel"
    diffusers_layers = diffusers_layers(
        "time_text_embed",
        {},
        {"net.0.proj": "mlp_up", "net.2": "mlp_down"},
        {"norm.linear": "mod", "proj_mlp": "mlp_up", "proj_out": "proj"},
    )
    lora_layers: ClassVar = {  # XLabs'
        **layer_map({"qkv1": "q k v", "proj1": "proj"}, "double_blocks.#.", "double_blocks.#.img."),
        **layer_map({"qkv2": "q k v", "proj2": "proj"}, "double_blocks.#.", "double_blocks.#.txt."),
        **layer_map({"qkv": "q k v"}, "single_blocks.#.", "single_blocks.#."),
    }
    telling_layers = ("img_in", "vector_in.in_layer", "single_blocks.0.mod", "final_layer.linear")

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> FluxConfig:
        config = super().infer(outline, tensors, settings)
        if config.out_channels < config.in_channels < 2 * config.out_channels:
            raise UnusableError(f"no FLUX.1 model has {config.in_channels} input channels. Use a published one.")
        return config

    @classmethod
    def assemble(cls, config: FluxConfig, parts: PartFinder) -> tuple[Flux1, Sequence[Network[Any] | None]]:
        clip = parts.find(wanted_clip(CLIP_L, config.pooled_width, "text_encoder"))
        t5 = parts.find(wanted_t5(config.context_width, "text_encoder_2"))
        encoders = _encoders(clip.config if clip else CLIP_L, t5.network.config if t5 else T5_XXL)
        vae = replace(FLUX1_VAE, latent_channels=config.out_channels // PATCH**2)
        return cls(vae, config, encoders, t5.vocabulary if t5 else T5_VOCABULARY), [clip, t5.network if t5 else None]

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_flux1_vae(self.vae)

    def possible_variants(self) -> Sequence[str]:
        if self.needs_control:
            return _CONTROLS
        return ("fill",) if self.is_inpainting else ("dev", "kontext") if self.config.embeds_guidance else _UNGUIDED

    def as_variant(self, name: str) -> tuple[Architecture, Training]:
        _, training = super().as_variant(name)
        latents = 1 + (name in _CONTROLS)
        channels = _fill_channels(self.config, self.vae) if name == "fill" else latents * self.config.out_channels
        config = replace(self.config, in_channels=channels, embeds_guidance=name not in _UNGUIDED)
        return Flux1(self.vae, config, _encoders(CLIP_L, T5_XXL), self.vocabulary).for_variant(name), training

    def for_variant(self, variant: str) -> Flux1:
        clip, t5 = self.text_encoders
        assert isinstance(t5, T5Encoder)
        tokens = _SCHNELL_TOKENS if variant == "schnell" else T5Encoder.tokens
        return replace(self, text_encoders=(clip, replace(t5, tokens=tokens)))

    def stated_variant(self, index: JsonConfig) -> str | None:
        return {"FluxPipeline": "dev", "FluxKontextPipeline": "kontext"}.get(str(index.get("_class_name")))

    @property
    def key(self) -> str:
        """The variants differ only in their first layers, so they share their engines."""
        plain = replace(self.config, in_channels=self.config.out_channels, embeds_guidance=True)
        return self.family if plain == self.usual else config_key(self.family, plain)

    @property
    def is_inpainting(self) -> bool:
        return self.config.in_channels > 2 * self.config.out_channels

    def inpainting_input(self, latent: Floats, repainted: NDArray[np.bool_]) -> Floats:
        """Fill sees the mask at full size: each latent cell's pixels are channels."""
        height, width, _ = latent.shape
        mask = repainted.reshape(height, self.vae.scale, width, -1).swapaxes(1, 2).reshape(height, width, -1)
        return np.asarray(self.pack(np.concatenate([latent, mask], axis=-1, dtype=np.float32)[None]))

    def vae_misfit(self, vae: VaeConfig, training: Training) -> str | None:
        if self.is_inpainting and self.config.in_channels != _fill_channels(self.config, vae):
            return f"shrinks pictures {vae.scale} times, which does not suit this model's mask"
        return super().vae_misfit(vae, training)

    def lora_columns(self, tensor_name: str) -> int | None:
        """Fill, Canny and Depth take dev's LoRAs."""
        is_wider = self.config.in_channels > self.config.out_channels
        return self.config.out_channels if is_wider and tensor_name == _FIRST_MATRIX else None

    @property
    def control_input(self) -> str | None:
        return None if self.is_inpainting else _FIRST_MATRIX

    @property
    def needs_control(self) -> bool:
        return self.config.in_channels == 2 * self.config.out_channels

    def control_guidance(self, name: str) -> float | None:
        return next((self.variants[kind].guidance for kind in _CONTROLS if kind in name.lower()), None)

    def latent_format(self, training: Training) -> LatentFormat:
        return FLUX1_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        clip, t5 = self.text_encoders
        assert isinstance(clip, ClipPooler) and isinstance(t5, T5Encoder)
        prompt = t5.tokenize(text, self.vocabulary)
        return replace(prompt, pieces={**clip.tokenize(text).pieces, **prompt.pieces})

    def context_rows(self, tokens: int) -> int:
        return self.text_encoders[1].length(tokens)

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        pictures = (grid_positions(index, *map(range, grid)) for index, grid in enumerate((picture, *references)))
        return np.concatenate([np.zeros((text_tokens, 3), int), *pictures])

    def as_reference(self, picture: Image.Image) -> Image.Image:
        sizes = (*_KONTEXT_SIZES, *(size[::-1] for size in _KONTEXT_SIZES))
        nearest = min(sizes, key=lambda size: abs(size[0] / size[1] - picture.width / picture.height))
        return picture.resize(nearest, Image.Resampling.LANCZOS)


FLUX1 = TransformerFamily(
    {"flux1": Flux1(FLUX1_VAE, Flux1.usual, (ClipPooler(CLIP_L), T5Encoder(T5_XXL)), T5_VOCABULARY)}
)
