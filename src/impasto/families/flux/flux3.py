"""FLUX 3 klein, distilled and base, with Qwen3-VL as the text encoder and FLUX.2's VAE. Each can edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from impasto.families.base import DenoiserShape, text_role
from impasto.families.common.config_key import config_key
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import QwenEncoder
from impasto.families.common.transformer import Grid, ModelVariant, read_rotary
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, Network, Shapes, require_divisible, require_within, shapes_of
from impasto.families.common.wanted import wanted_qwen
from impasto.families.flux.flux2 import MOST_REFERENCES, Flux2Pictures
from impasto.families.parts import PartFinder
from impasto.families.text import Encoding, Inputs, TokenizedPrompt
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import ceil_div
from impasto.models.config import FLUX2_VAE
from impasto.models.embeddings import timestep_embedding
from impasto.models.flux import FluxConfig
from impasto.models.flux3 import PICTURE, REFERENCES, STREAMS, TEXT, Flux3Config, flux3
from impasto.models.qwen import QWEN3_VL_4B, qwen_rotations
from impasto.models.transformer import PATCH, REFERENCE_ROTATIONS, ROTATIONS, Positions, grid_positions
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import QWEN_VOCABULARY, Tokens

_KLEIN = Flux3Config()
_STATES = tuple(range(4, 33, 4))
_TOKEN_MULTIPLE, _MOST_TOKENS = 80, 8192
_SHIFT = 6.93
_GRID_SCALE = 0.5  # of a picture's rows and columns, as positions

_OWN_BLOCK = {
    **{f"{name}_proj": name for name in "qkv"},
    **{"norm.query_norm": "q_norm", "norm.key_norm": "k_norm", "attn_out": "proj"},
    **{"mlp_in": "mlp_gate mlp_up", "mlp_out": "mlp_down"},
}
_OWN_STACKS = "content_mode_blocks", "single_blocks"
_DIFFUSERS_BLOCK = {
    **{f"attn.to_{name}": name for name in "qkv"},
    **{"attn.norm_q": "q_norm", "attn.norm_k": "k_norm", "attn.to_out.0": "proj"},
    **{"ff.linear_in": "mlp_gate mlp_up", "ff.linear_out": "mlp_down"},
}


def _blocks(block: Mapping[str, str], pictures: str, single: str) -> dict[str, tuple[str, ...]]:
    stacks = {f"{pictures}.{name}": f"early.{name}" for name in (PICTURE, REFERENCES)}
    stacks |= {"txt_mode_blocks": f"early.{TEXT}", single: "single_blocks"}
    maps = (layer_map(block, f"{stack}.#.", f"{own}.#.") for stack, own in stacks.items())
    return {module: layers for each in maps for module, layers in each.items()}


def _modulations(linear: str) -> dict[str, tuple[str, ...]]:
    pairs = ((stage, name) for stage in ("early", "single") for name in STREAMS)
    return {f"{stage}_stream_modulations.{name}.{linear}": (f"{stage}.{name}.mod",) for stage, name in pairs}


def _padded(tokens: int) -> int:
    return min(ceil_div(max(tokens, 1), _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE, _MOST_TOKENS)


@dataclass(frozen=True)
class Flux3Encoder(QwenEncoder):
    """The denoiser attends to the padding's rows too, and all of those lie at position 1."""

    padded: bool = True

    def length(self, rows: int) -> int:
        return rows

    def inputs(self, tensors: Tensors, piece: Tokens, length: int) -> Inputs:
        places = np.where(np.arange(length) < len(piece.ids), np.arange(length), 1)
        return {**super().inputs(tensors, piece, length), "rotations": qwen_rotations(self.config, length)[:, places]}

    def encoding(self, outputs: Mapping[str, Floats], piece: Tokens) -> Encoding:
        return Encoding(outputs["states"][0], np.empty(0, np.float32))


class Flux3(Flux2Pictures):
    config: Flux3Config

    family, title = "flux3", "FLUX 3 klein"
    overflows_f16 = (text_role(0),)
    usual_tokens = (1, 320, 960)
    variants: ClassVar = {
        "distilled": ModelVariant(16, shift=_SHIFT, references=MOST_REFERENCES),
        "base": ModelVariant(50, 3.5, shift=_SHIFT, references=MOST_REFERENCES),
    }
    diffusers_class = "Flux3Transformer2DModel"
    own_layers: ClassVar = {
        **_blocks(_OWN_BLOCK, *_OWN_STACKS),
        **_modulations("lin"),
        **layer_map({PICTURE: "img_in", REFERENCES: "cond_in"}, "emb_in."),
        **layer_map({"in_layer": "in_layer", "out_layer": "out_layer"}, "ref_time_in.", "target_in."),
        **layer_map({"adaLN_modulation.1": "shift scale", "linear": "linear"}, "final_layer.image.", "final_layer."),
    }
    diffusers_layers: ClassVar = {
        **_blocks(_DIFFUSERS_BLOCK, "mode_blocks", "single_transformer_blocks"),
        **_blocks({"qkv": "q k v"}, *_OWN_STACKS),  # ComfyUI's int8 files: read like these, and never written
        **_modulations("linear"),
        **layer_map({PICTURE: "img_in", REFERENCES: "cond_in"}, "x_embedders."),
        **layer_map({"linear_1": "in_layer", "linear_2": "out_layer"}, "timestep_embedder.", "time_in."),
        **layer_map({"linear_1": "in_layer", "linear_2": "out_layer"}, "target_timestep_embedder.", "target_in."),
        **layer_map({"context_embedder": "txt_in", "proj_out": "final_layer.linear"}),
        **layer_map({"linear": "scale shift"}, "norm_out.", "final_layer."),
    }
    telling_layers = ("img_in", f"early.{PICTURE}.mod", "final_layer.linear")
    quantised_stacks = ("content_mode_blocks.", "txt_mode_blocks.", "single_blocks.")

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> Flux3Config:
        config = Flux3Config(
            width=outline.outputs("img_in"),
            hidden_width=outline.inputs("single_blocks.0.mlp_down"),
            single_blocks=outline.count("single_blocks"),
            in_channels=outline.inputs("img_in"),
            out_channels=outline.inputs("img_in"),
            context_width=outline.inputs("txt_in"),
            time_width=outline.inputs("time_in.in_layer"),
            rotary=read_rotary(_KLEIN.rotary, outline.length("single_blocks.0.q_norm"), settings, "axes_dims_rope"),
            eps=settings.number("eps", _KLEIN.eps) if settings else _KLEIN.eps,
            early_blocks=outline.count(f"early.{PICTURE}"),
            embeds_target=outline.has("target_in.in_layer"),
        )
        require_within("blocks of a kind", max(config.early_blocks, config.single_blocks), MAX_LAYERS)
        require_divisible("transformer", config.width, config.head_size, "channels of a head")
        require_divisible("prompt", config.context_width, len(_STATES), "states")
        return config

    @classmethod
    def assemble(cls, config: FluxConfig, parts: PartFinder) -> tuple[Flux3, Sequence[Network[Any] | None]]:
        found = parts.find(wanted_qwen(width := config.context_width // len(_STATES), lambda _: _STATES, "Qwen3-VL"))
        encoder = Flux3Encoder(found.network.config if found else replace(QWEN3_VL_4B, width=width), _STATES)
        vae = replace(FLUX2_VAE, latent_channels=config.out_channels // PATCH**2)
        vocabulary = found.vocabulary if found else QWEN_VOCABULARY
        return cls(vae, config, (encoder,), vocabulary), [found.network if found else None]

    def shapes(self) -> Shapes:
        return shapes_of(flux3(self.config, 1, 1, 1, references=1))

    def possible_variants(self) -> Sequence[str]:
        return ("distilled" if self.config.embeds_target else "base",)

    def for_variant(self, variant: str) -> Flux3:
        config: Any = replace(self.config, embeds_target=variant == "distilled")  # mypy cannot see the narrowed field
        return replace(self, config=config)

    @property
    def key(self) -> str:
        """The variants differ only in their first layers, so they share their engines."""
        plain = replace(self.config, embeds_target=True)
        return "flux3-klein" if plain == _KLEIN else config_key(self.family, plain)

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        sizes = shape.images, (shape.height // PATCH) * (shape.width // PATCH), shape.tokens
        return flux3(
            self.config, *sizes, paired=shape.paired, f16=shape.f16, references=sum(shape.references), rewrites=rewrites
        )

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        tokens, notes = self.vocabulary.tokens(self.vocabulary.chat(text, thinking=True), _MOST_TOKENS)
        return TokenizedPrompt({Flux3Encoder.vocabulary: (tokens,)}, _padded(len(tokens.ids)), notes)

    def context_rows(self, tokens: int) -> int:
        return _padded(tokens)

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        pictures = (grid_positions(0, *map(range, grid), -index) for index, grid in enumerate((picture, *references)))
        places = np.concatenate([grid_positions(0, 0, 0, range(text_tokens)), *pictures])
        return np.asarray(places * (1, _GRID_SCALE, _GRID_SCALE, 1))

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        rotations = self.rotations(rows := len(encodings[0].hidden), size)
        return {
            "context": encodings[0].hidden,
            "no_time": timestep_embedding([0], self.config.time_width)[0],
            ROTATIONS: rotations,
            f"{TEXT}_rotations": rotations[:rows],
            f"{PICTURE}_rotations": rotations[rows:],
        }

    def reference_tables(
        self, text_tokens: int, size: tuple[int, int], references: Sequence[tuple[int, int]]
    ) -> Mapping[str, Floats]:
        table = self.rotations(text_tokens, size, *references)
        return {REFERENCE_ROTATIONS: table, f"{REFERENCES}_rotations": table[text_tokens + self.tokens_in(size) :]}

    def target_inputs(self, targets: Sequence[float]) -> Mapping[str, Floats]:
        return {"target": timestep_embedding(targets, self.config.time_width)}


FLUX3 = TransformerFamily(
    {"flux3-klein": Flux3(FLUX2_VAE, _KLEIN, (Flux3Encoder(QWEN3_VL_4B, _STATES),), QWEN_VOCABULARY)}
)
