"""Z-Image, Turbo and base: one stream of tokens, with Qwen3 as the text encoder and FLUX.1's VAE."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from impasto.backends.base import Array
from impasto.families.base import text_role
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import MAX_TOKENS, QwenEncoder
from impasto.families.common.transformer import UNDISTILLED, Grid, ModelVariant, Transformer, read_rotary
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, Network, require_divisible, require_within
from impasto.families.common.wanted import wanted_flux1_vae, wanted_qwen
from impasto.families.latents import FLUX1_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import Encoding, TokenizedPrompt
from impasto.families.training import Training
from impasto.models.config import FLUX1_VAE, VaeConfig
from impasto.models.embeddings import timestep_embedding
from impasto.models.qwen import QWEN3_4B, QwenConfig
from impasto.models.transformer import PATCH, ROTATIONS, TIME_WIDTH, Positions, grid_positions
from impasto.models.z_image import ZImageConfig, padded, z_image
from impasto.tensors.stored import Floats
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import QWEN_VOCABULARY

_PUBLISHED = ZImageConfig()
_FIXED = {"all_f_patch_size": 1, "all_patch_size": PATCH, "qk_norm": True, "siglip_feat_dim": None, "t_scale": 1000}
_ENDS = {"t_embedder.mlp.0": "t_embedder.in_layer", "t_embedder.mlp.2": "t_embedder.out_layer"}
_BLOCK = {
    "adaLN_modulation.0": "mod",
    **{"feed_forward.w1": "mlp_gate", "feed_forward.w2": "mlp_down", "feed_forward.w3": "mlp_up"},
}


def _layers(ends: Mapping[str, str], attention: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    block = _BLOCK | {f"attention.{module}": layers for module, layers in attention.items()}
    stacks = (layer_map(block, f"{name}.#.", f"{name}.#.") for name in ("noise_refiner", "context_refiner", "layers"))
    return {module: layers for each in (layer_map({**_ENDS, **ends}), *stacks) for module, layers in each.items()}


def _states(config: QwenConfig) -> tuple[int, ...]:
    return (config.layers - 1,)


class ZImage(Transformer[ZImageConfig]):
    family, title = "z-image", "Z-Image"
    overflows_f16 = (text_role(0),)
    usual_tokens = (1, 128, MAX_TOKENS)
    variants: ClassVar = {
        "turbo": ModelVariant(8, shift=3, names=rf"^(?!.*{UNDISTILLED}).*(turbo|(?<![a-z])zit(?![a-z]))"),
        # The base model's own files are called by the family's name and a precision.
        "base": ModelVariant(
            50,
            5,
            shift=6,
            names=rf"base|{UNDISTILLED}|(?<![a-z])zib(?![a-z])|(^|--)z.?image([-_.](b?f|fp|q|nv|int)|$|\.)",
            peer_shifts={"ComfyUI": 3},
        ),
    }
    diffusers_class = "ZImageTransformer2DModel"
    own_layers = _layers(
        {"final_layer.adaLN_modulation.1": "final_layer.mod"},
        {"qkv": "q k v", "q_norm": "q_norm", "k_norm": "k_norm", "out": "proj"},
    )
    diffusers_layers = _layers(
        {
            "all_x_embedder.2-1": "x_embedder",
            "all_final_layer.2-1.adaLN_modulation.1": "final_layer.mod",
            "all_final_layer.2-1.linear": "final_layer.linear",
        },
        {"to_q": "q", "to_k": "k", "to_v": "v", "norm_q": "q_norm", "norm_k": "k_norm", "to_out.0": "proj"},
    )
    telling_layers = ("cap_embedder.1", "noise_refiner.0.mod", "final_layer.linear")
    gguf_name, quantised_stacks = "lumina2", ("layers.",)
    usual, network = _PUBLISHED, z_image
    channels_first = False

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> ZImageConfig:
        if settings:
            settings.require(_FIXED)
        config = ZImageConfig(
            width=outline.outputs("x_embedder"),
            hidden_width=outline.inputs("layers.0.mlp_down"),
            blocks=outline.count("layers"),
            refiner_blocks=outline.count("noise_refiner"),
            channels=outline.inputs("x_embedder"),
            context_width=outline.inputs("cap_embedder.1"),
            embedder_width=outline.outputs("t_embedder.in_layer"),
            rotary=read_rotary(_PUBLISHED.rotary, outline.length("layers.0.q_norm"), settings, "axes_dims"),
            eps=settings.number("norm_eps", _PUBLISHED.eps) if settings else _PUBLISHED.eps,
        )
        require_within("blocks", config.blocks + config.refiner_blocks, MAX_LAYERS)
        require_divisible("transformer", config.width, config.head_size, "channels of a head")
        return config

    @classmethod
    def assemble(cls, config: ZImageConfig, parts: PartFinder) -> tuple[ZImage, Sequence[Network[Any] | None]]:
        found = parts.find(wanted_qwen(config.context_width, _states))
        qwen = found.network.config if found else replace(QWEN3_4B, width=config.context_width)
        vae = replace(FLUX1_VAE, latent_channels=config.channels // PATCH**2)
        vocabulary = found.vocabulary if found else QWEN_VOCABULARY
        return cls(vae, config, (QwenEncoder(qwen, _states(qwen)),), vocabulary), [found.network if found else None]

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_flux1_vae(self.vae)

    def latent_format(self, training: Training) -> LatentFormat:
        return FLUX1_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        (encoder,) = self.text_encoders
        assert isinstance(encoder, QwenEncoder)
        prompt = encoder.tokenize(text, self.vocabulary, thinking=True)
        return replace(prompt, rows=padded(prompt.rows))

    def context_rows(self, tokens: int) -> int:
        return min(padded(max(tokens, 1)), MAX_TOKENS)

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        image = grid_positions(text_tokens + 1, *map(range, picture))
        padding = np.zeros((padded(len(image)) - len(image), 3), int)
        return np.concatenate([image, padding, grid_positions(range(1, text_tokens + 1), 0, 0)])

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        count, tokens = len(hidden := encodings[0].hidden), self.tokens_in(size)
        kept = (np.arange(rows := padded(count)) < count).astype(np.float32)[:, None]
        rotations = self.rotations(rows, size)
        return {
            "context": np.pad(hidden, ((0, rows - count), (0, 0))),
            "text_kept": kept,
            "text_padding": 1 - kept,
            "image_padding": np.ones((padded(tokens) - tokens, 1), np.float32),
            ROTATIONS: rotations,
            "image_rotations": rotations[:-rows],
            "text_rotations": rotations[-rows:],
        }

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        """Its time runs from noise to picture, so what it predicts is minus the velocity too."""
        return {"time": timestep_embedding([1000 - each for each in timesteps], TIME_WIDTH)}

    def unpack(self, prediction: Array, height: int, width: int) -> Array:
        return -1.0 * super().unpack(prediction, height, width)


Z_IMAGE = TransformerFamily(
    {"z-image": ZImage(FLUX1_VAE, _PUBLISHED, (QwenEncoder(QWEN3_4B, _states(QWEN3_4B)),), QWEN_VOCABULARY)}
)
