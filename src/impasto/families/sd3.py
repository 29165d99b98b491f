"""SD 3.5 large, large Turbo and medium, with CLIP-L, CLIP-G and T5 as their text encoders."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from impasto.errors import RequestError
from impasto.families.base import text_role
from impasto.families.common.clip import ClipStates
from impasto.families.common.config_key import config_key
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.t5 import T5Encoder
from impasto.families.common.transformer import Grid, ModelVariant, Transformer
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    Shapes,
    UnusableError,
    damaged,
    require_divisible,
    require_within,
)
from impasto.families.common.wanted import wanted_clip, wanted_t5, wanted_vae
from impasto.families.flux.base import diffusers_layers
from impasto.families.latents import SD3_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import Encoding, TextEncoder, TokenizedPrompt
from impasto.families.training import Training
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import CLIP_L, OPENCLIP_G, SD3_VAE, ClipConfig, VaeConfig
from impasto.models.embeddings import timestep_embedding
from impasto.models.sd3 import POSITION_TABLE, Sd3Config, sd3
from impasto.models.t5 import T5_XXL, T5Config
from impasto.models.transformer import PATCH, Positions, grid_positions
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import T5_VOCABULARY

_LARGE = Sd3Config()
_MEDIUM = Sd3Config(1536, 6144, 24, heads=24, table_side=384, dual_blocks=tuple(range(13)))
_NAMES = {_LARGE: "sd35-large", _MEDIUM: "sd35-medium"}
_T5_TOKENS = 256
_ROWS = CHUNK_LENGTH + _T5_TOKENS
_REPOSITORY = "stabilityai/stable-diffusion-3.5-large"

_OWN_ATTENTION = {"qkv": "q k v", "ln_q": "q_norm", "ln_k": "k_norm", "proj": "proj"}
# The last block's text has a shift and a scale where the others have a whole modulation.
_OWN_STREAM = {
    **{f"attn.{module}": layers for module, layers in _OWN_ATTENTION.items()},
    **{"adaLN_modulation.1": "shift scale mod", "mlp.fc1": "mlp_up", "mlp.fc2": "mlp_down"},
}
_DUAL = {"to_q": "q", "to_k": "k", "to_v": "v", "norm_q": "q_norm", "norm_k": "k_norm", "to_out.0": "proj"}
_AS_FLUX = diffusers_layers("time_text_embed", {}, {"net.0.proj": "mlp_up", "net.2": "mlp_down"}, {})


def _encoders(first: ClipConfig, second: ClipConfig, t5: T5Config) -> tuple[TextEncoder, ...]:
    return ClipStates(first), ClipStates(second), T5Encoder(t5, _T5_TOKENS)


class Sd3(Transformer[Sd3Config]):
    family, title = "sd35", "SD 3.5"
    published_type = "float16"
    overflows_f16 = (text_role(2),)
    usual_tokens = (1, _ROWS, _ROWS)
    variants: ClassVar = {
        "base": ModelVariant(40, 4.5, shift=3, names="^(?!.*turbo).*(large|medium)"),
        "turbo": ModelVariant(4, shift=3, names="turbo"),
    }
    diffusers_class = "SD3Transformer2DModel"
    own_layers: ClassVar = {
        **layer_map({"x_embedder.proj": "img_in", "context_embedder": "txt_in"}),
        **layer_map({"0": "in_layer", "2": "out_layer"}, "t_embedder.mlp.", "time_in."),
        **layer_map({"0": "in_layer", "2": "out_layer"}, "y_embedder.mlp.", "vector_in."),
        **layer_map({"adaLN_modulation.1": "shift scale"}, "final_layer.", "final_layer."),
        **layer_map(_OWN_STREAM, "joint_blocks.#.x_block.", "double_blocks.#.img."),
        **layer_map(_OWN_STREAM, "joint_blocks.#.context_block.", "double_blocks.#.txt."),
        **layer_map(_OWN_ATTENTION, "joint_blocks.#.x_block.attn2.", "double_blocks.#.img.dual."),
    }
    diffusers_layers: ClassVar = {
        **{module: layers for module, layers in _AS_FLUX.items() if module != "x_embedder"},
        **layer_map({"proj": "img_in", "pos_embed": "pos_embed"}, "pos_embed."),
        **layer_map({"norm1_context.linear": "scale shift mod"}, "transformer_blocks.#.", "double_blocks.#.txt."),
        **layer_map(_DUAL, "transformer_blocks.#.attn2.", "double_blocks.#.img.dual."),
    }
    telling_layers = ("img_in", "pos_embed", "vector_in.in_layer", "double_blocks.0.txt.q", "final_layer.linear")
    gguf_name, quantised_stacks = "sd3", ("joint_blocks.",)
    network = sd3
    predicts_channels_last = True

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> Sd3Config:
        if not outline.has("double_blocks.0.img.q_norm"):
            raise UnusableError("SD 3.0 is not supported. Use SD 3.5.")
        if settings:
            settings.require({"patch_size": PATCH, "qk_norm": "rms_norm"})
        width, head_size = outline.outputs("img_in"), outline.length("double_blocks.0.img.q_norm")
        require_divisible("transformer", width, head_size, "channels of a head")
        require_within("blocks", blocks := outline.count("double_blocks"), MAX_LAYERS)
        if POSITION_TABLE not in tensors or tensors[POSITION_TABLE].size < width:
            raise damaged("the transformer lacks a usable pos_embed")
        channels = outline.outputs("final_layer.linear")
        return Sd3Config(
            width=width,
            hidden_width=outline.inputs("double_blocks.0.img.mlp_down"),
            double_blocks=blocks,
            in_channels=channels,
            out_channels=channels,
            context_width=outline.inputs("txt_in"),
            pooled_width=outline.inputs("vector_in.in_layer"),
            heads=width // head_size,
            table_side=math.isqrt(tensors[POSITION_TABLE].size // width),
            dual_blocks=tuple(n for n in range(blocks) if outline.has(f"double_blocks.{n}.img.dual.proj")),
        )

    @classmethod
    def assemble(cls, config: Sd3Config, parts: PartFinder) -> tuple[Sd3, Sequence[Network[Any] | None]]:
        # The two CLIPs share the pooled vector as the published ones do, in whole heads.
        width = config.pooled_width * CLIP_L.width // _LARGE.pooled_width // 64 * 64
        first = parts.find(wanted_clip(CLIP_L, width, "text_encoder", projected=True))
        wanted = wanted_clip(OPENCLIP_G, config.pooled_width - width, "text_encoder_2")
        second = parts.find(replace(wanted, published=f"text_encoders/clip_g.safetensors in {_REPOSITORY}"))
        t5 = parts.find(wanted_t5(config.context_width, "text_encoder_3"))
        encoders = _encoders(
            first.config if first else CLIP_L,
            second.config if second else OPENCLIP_G,
            t5.network.config if t5 else T5_XXL,
        )
        vae = replace(SD3_VAE, latent_channels=config.out_channels // PATCH**2)
        found = [first, second, t5.network if t5 else None]
        return cls(vae, config, encoders, t5.vocabulary if t5 else T5_VOCABULARY), found

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        names = "(sd|stablediffusion)35?(large|medium)?vae"
        return wanted_vae(self.vae, "SD 3's", f"the folder vae of {_REPOSITORY}", names)

    def shapes(self) -> Shapes:
        return {**super().shapes(), POSITION_TABLE: (self.config.table_side**2, self.config.width)}

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name == "img_in.weight":
            return shape[0], shape[1] // PATCH**2, PATCH, PATCH
        return (1, *shape) if name == POSITION_TABLE else shape

    def own_key(self, name: str) -> str:
        return name.removesuffix(".weight") if name == POSITION_TABLE else name

    @property
    def key(self) -> str:
        return _NAMES.get(self.config) or config_key(self.family, self.config)

    @property
    def lora_title(self) -> str:
        return self.title + {_LARGE: " large", _MEDIUM: " medium"}.get(self.config, "")

    def latent_format(self, training: Training) -> LatentFormat:
        return SD3_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        clip, _, t5 = self.text_encoders
        assert isinstance(clip, ClipStates) and isinstance(t5, T5Encoder)
        prompt = t5.tokenize(text, self.vocabulary)
        return replace(prompt, pieces={**clip.tokenize(text).pieces, **prompt.pieces}, rows=_ROWS)

    def context_rows(self, tokens: int) -> int:
        return _ROWS

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        """Only the picture's tokens have places: they lie in the middle of the table."""
        if max(picture) > (side := self.config.table_side):
            most = side * PATCH * self.vae.scale
            raise RequestError(f"This {self.title} model draws sides of at most {most} pixels. Ask for a smaller size.")
        return grid_positions(*(range((side - count) // 2, (side + count) // 2) for count in picture))

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        *clips, t5 = encodings
        states = np.concatenate([each.hidden for each in clips], axis=1)
        states = np.pad(states, ((0, 0), (0, self.context_width - states.shape[1])))
        return {"context": np.concatenate([states, t5.hidden]), "vector": np.concatenate([x.pooled for x in clips])}

    def table_inputs(
        self, tensors: Tensors, encodings: Sequence[Encoding], size: tuple[int, int]
    ) -> Mapping[str, Floats]:
        places = self.positions(0, self.grid(size)) @ (self.config.table_side, 1)
        return {"positions": tensors[POSITION_TABLE].read_rows(places.astype(np.intp)).astype(np.float32)}

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        return {"time": timestep_embedding(timesteps, self.config.time_width)}


SD3 = TransformerFamily(
    {
        name: Sd3(SD3_VAE, config, _encoders(CLIP_L, OPENCLIP_G, T5_XXL), T5_VOCABULARY)
        for config, name in _NAMES.items()
    }
)
