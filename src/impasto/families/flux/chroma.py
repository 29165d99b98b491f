"""Chroma: FLUX.1 schnell, made smaller and trained for true guidance, with T5 as its only text encoder."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from impasto.families.base import text_role
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.t5 import T5Encoder
from impasto.families.common.transformer import Grid, ModelVariant
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, Network, require_divisible, require_within
from impasto.families.common.wanted import wanted_flux1_vae, wanted_t5
from impasto.families.flux.base import Flux
from impasto.families.flux.flux1 import Flux1
from impasto.families.latents import FLUX1_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import TokenizedPrompt
from impasto.families.training import Training
from impasto.models.chroma import APPROXIMATOR, ChromaConfig, approximator_input, chroma
from impasto.models.config import FLUX1_VAE, VaeConfig
from impasto.models.flux import FluxConfig
from impasto.models.t5 import T5_XXL
from impasto.models.transformer import PATCH, Positions, grid_positions
from impasto.tensors.stored import Floats
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import T5_VOCABULARY

_LAYERS = f"{APPROXIMATOR}.layers.#."


class Chroma(Flux):
    family, title = "chroma", "Chroma"
    usual = ChromaConfig()
    overflows_f16 = (text_role(0),)
    usual_tokens = (1, 128, T5Encoder.tokens)
    variants: ClassVar = {"base": ModelVariant(35, 5, peer_shifts={"ComfyUI": math.exp(1.15)})}
    diffusers_class = "ChromaTransformer2DModel"
    diffusers_layers: ClassVar = {
        **Flux1.diffusers_layers,
        **layer_map({"linear_1": "in_layer", "linear_2": "out_layer"}, _LAYERS, _LAYERS),
    }
    telling_layers = ("img_in", f"{APPROXIMATOR}.in_proj", "final_layer.linear")
    network = chroma
    time_layer = f"{APPROXIMATOR}.in_proj"

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> FluxConfig:
        config = ChromaConfig(
            **vars(super().infer(outline, tensors, settings)),
            approximator_width=outline.outputs(cls.time_layer),
            approximator_layers=outline.count(f"{APPROXIMATOR}.norms"),
        )
        require_within("layers in the approximator", config.approximator_layers, MAX_LAYERS)
        require_divisible("approximator", config.time_width, 8, "runs of sines and cosines")
        return replace(config, in_channels=config.out_channels)

    @classmethod
    def assemble(cls, config: FluxConfig, parts: PartFinder) -> tuple[Chroma, Sequence[Network[Any] | None]]:
        t5 = parts.find(wanted_t5(config.context_width, "text_encoder"))
        encoder = T5Encoder(t5.network.config if t5 else T5_XXL, masked=True)
        vae = replace(FLUX1_VAE, latent_channels=config.out_channels // PATCH**2)
        return cls(vae, config, (encoder,), t5.vocabulary if t5 else T5_VOCABULARY), [t5.network if t5 else None]

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_flux1_vae(self.vae)

    def own_key(self, name: str) -> str:
        return re.sub(r"(\.norms\.\d+)\.weight", r"\1.scale", super().own_key(name))

    def latent_format(self, training: Training) -> LatentFormat:
        return FLUX1_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        (encoder,) = self.text_encoders
        assert isinstance(encoder, T5Encoder)
        return encoder.tokenize(text, self.vocabulary)

    def context_rows(self, tokens: int) -> int:
        """An empty prompt has an end mark and a row of padding."""
        return min(max(tokens, 2), T5Encoder.tokens)

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        return np.concatenate([np.zeros((text_tokens, 3), int), grid_positions(0, *map(range, picture))])

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        assert isinstance(self.config, ChromaConfig)
        return {"time": approximator_input(self.config, timesteps)}


CHROMA = TransformerFamily(
    {"chroma": Chroma(FLUX1_VAE, Chroma.usual, (T5Encoder(T5_XXL, masked=True),), T5_VOCABULARY)}
)
