"""Anima: a Cosmos-Predict2 model for anime, with Qwen3-0.6B as the text encoder and Qwen-Image's VAE."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from impasto.families.base import DENOISER, text_role
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import MAX_TOKENS, QwenEncoder
from impasto.families.common.qwen_vae import QWEN_VAE
from impasto.families.common.tokens import embedded
from impasto.families.common.transformer import Grid, ModelVariant, Transformer
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, Network, Shapes, require_divisible, require_within
from impasto.families.common.wanted import wanted_qwen, wanted_qwen_vae
from impasto.families.latents import QWEN_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import Encoding, Inputs, TokenizedPrompt
from impasto.families.training import Training
from impasto.models.anima import ADAPTER, MASK_CHANNELS, QUERY_TABLE, AnimaConfig, anima, cosmos_rotary
from impasto.models.config import VaeConfig
from impasto.models.embeddings import timestep_embedding
from impasto.models.qwen import QWEN3_06B
from impasto.models.transformer import PATCH, ROTATIONS, Positions, Rotary, grid_positions
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import QWEN_VOCABULARY, T5_VOCABULARY, Tokens

_PUBLISHED = AnimaConfig()
_ADAPTER_FOLDER = "text_conditioner"
_ADAPTER_THETA = 10000.0
_ATTENTION = {
    **{f"to_{n}": f"{n}_proj" for n in "qkv"},
    **{f"norm_{n}": f"{n}_norm" for n in "qk"},
    "to_out.0": "output_proj",
}
_BLOCK = {
    **{f"attn1.{module}": f"self_attn.{layer}" for module, layer in _ATTENTION.items()},
    **{f"attn2.{module}": f"cross_attn.{layer}" for module, layer in _ATTENTION.items()},
    **{
        f"norm{number}.linear_{n}": f"adaln_modulation_{name}.{n}"
        for number, name in enumerate(("self_attn", "cross_attn", "mlp"), 1)
        for n in (1, 2)
    },
    **{"ff.net.0.proj": "mlp.layer1", "ff.net.2": "mlp.layer2"},
}
_ENDS = {
    **{f"time_embed.t_embedder.linear_{n}": f"t_embedder.1.linear_{n}" for n in (1, 2)},
    **{f"norm_out.linear_{n}": f"final_layer.adaln_modulation.{n}" for n in (1, 2)},
    **{
        "time_embed.norm": "t_embedding_norm",
        "patch_embed.proj": "x_embedder.proj.1",
        "proj_out": "final_layer.linear",
    },
}
_ADAPTER_LINEARS = ("mlp.0", "mlp.2", *(f"{kind}_attn.{n}_proj" for kind in ("self", "cross") for n in "qkvo"))


@dataclass(frozen=True)
class AnimaEncoder(QwenEncoder):
    """A piece is the prompt's tokens for Qwen3 and for T5. T5's ids are handed on as the encoding's `pooled`."""

    host_bytes = 144 << 20  # the two tokenizers peak at 137 MiB as they load

    def inputs(self, tensors: Tensors, piece: Any, length: int) -> Inputs:
        return super().inputs(tensors, piece[0], length)

    def encoding(self, outputs: Mapping[str, Floats], piece: Any) -> Encoding:
        return replace(super().encoding(outputs, piece[0]), pooled=np.array(piece[1].ids, np.float32))


class Anima(Transformer[AnimaConfig]):
    family, title = "anima", "Anima"
    overflows_f16 = (DENOISER, text_role(0))
    variants: ClassVar = {"base": ModelVariant(30, 4, shift=3)}
    diffusers_class = "CosmosTransformer3DModel"
    more_folders: ClassVar = {_ADAPTER_FOLDER: f"{ADAPTER}."}
    own_layers: ClassVar = {}  # the graph has the names of its files
    diffusers_layers: ClassVar = {**layer_map(_ENDS), **layer_map(_BLOCK, "transformer_blocks.#.", "blocks.#.")}
    lora_layers: ClassVar = {
        **layer_map({name: name for name in _ADAPTER_LINEARS}, f"{_ADAPTER_FOLDER}.blocks.#.", f"{ADAPTER}.blocks.#."),
        f"{_ADAPTER_FOLDER}.out_proj": (f"{ADAPTER}.out_proj",),
    }
    telling_layers = ("x_embedder.proj.1", f"{ADAPTER}.embed", "final_layer.linear")
    gguf_name, quantised_stacks = "cosmos", ("blocks.",)
    usual, network = _PUBLISHED, anima
    predicts_channels_last = True

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> AnimaConfig:
        head_size, first = outline.length("blocks.0.self_attn.q_norm"), f"{ADAPTER}.blocks.0"
        config = AnimaConfig(
            width=outline.outputs("x_embedder.proj.1"),
            hidden_width=outline.outputs("blocks.0.mlp.layer1"),
            blocks=outline.count("blocks"),
            rank=outline.outputs("final_layer.adaln_modulation.1"),
            channels=QWEN_VAE.latent_channels * PATCH**2,
            context_width=outline.inputs(f"{first}.cross_attn.k_proj"),
            adapter_width=outline.inputs(f"{ADAPTER}.embed"),
            adapter_hidden_width=outline.outputs(f"{first}.mlp.0"),
            adapter_blocks=outline.count(f"{ADAPTER}.blocks"),
            adapter_head_size=outline.length(f"{first}.cross_attn.q_norm"),
            queries=outline.outputs(f"{ADAPTER}.embed"),
            rotary=cosmos_rotary(head_size, _stretch(settings)) if settings else cosmos_rotary(head_size),
        )
        require_within("blocks of a kind", max(config.blocks, config.adapter_blocks), MAX_LAYERS)
        for width, size in ((config.width, head_size), (config.adapter_width, config.adapter_head_size)):
            require_divisible("transformer", width, size, "channels of a head")
            require_divisible("head", size, 2, "halves")
        return config

    @classmethod
    def assemble(cls, config: AnimaConfig, parts: PartFinder) -> tuple[Anima, Sequence[Network[Any] | None]]:
        wanted = wanted_qwen(config.context_width, lambda qwen: (qwen.layers,))
        found = parts.find(replace(wanted, usual_names=f"{wanted.usual_names}base"))
        qwen = found.network.config if found else replace(QWEN3_06B, width=config.context_width)
        vocabulary = found.vocabulary if found else QWEN_VOCABULARY
        return cls(QWEN_VAE, config, (AnimaEncoder(qwen, (qwen.layers,)),), vocabulary), [
            found.network if found else None
        ]

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_qwen_vae(QWEN_VAE)

    def shapes(self) -> Shapes:
        return {**super().shapes(), QUERY_TABLE: (self.config.queries, self.config.adapter_width)}

    def latent_format(self, training: Training) -> LatentFormat:
        return QWEN_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        (qwen, notes), (t5, t5_notes) = (each.tokens(text, MAX_TOKENS) for each in (self.vocabulary, T5_VOCABULARY))
        return TokenizedPrompt({AnimaEncoder.vocabulary: ((qwen, t5),)}, MAX_TOKENS, t5_notes or notes)

    def context_rows(self, tokens: int) -> int:
        return MAX_TOKENS

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        return grid_positions(0, *map(range, picture))

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        """An empty prompt has no states, so the adapter attends to one row of zeros, which adds nothing."""
        states, queries, places = encodings[0].hidden, len(encodings[0].pooled), np.arange(MAX_TOKENS)
        counts = {"context_mask": max(len(states), 1), "query_mask": queries}
        return {
            **{name: np.where(places < n, 0, -np.inf).astype(np.float32)[None, None] for name, n in counts.items()},
            "context": np.pad(states, ((0, MAX_TOKENS - len(states)), (0, 0))),
            "kept": np.outer((places < queries).astype(np.float32), np.ones(self.config.adapter_width, np.float32)),
            "no_padding": np.zeros((self.tokens_in(size), MASK_CHANNELS), np.float32),
            "text_rotations": Rotary((self.config.adapter_head_size,), _ADAPTER_THETA).table(places[:, None]),
            ROTATIONS: self.rotations(0, size),
        }

    def table_inputs(
        self, tensors: Tensors, encodings: Sequence[Encoding], size: tuple[int, int]
    ) -> Mapping[str, Floats]:
        tokens = Tokens(tuple(map(int, encodings[0].pooled)), 0)
        return {"queries": embedded(tensors[QUERY_TABLE], tokens, MAX_TOKENS).spread()[0]}

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        return {"time": timestep_embedding([each / 1000 for each in timesteps], self.config.width)}


def _stretch(settings: JsonConfig) -> float:
    """How far a folder's config stretches the positions of rows and columns."""
    _, rows, columns = settings.spread("rope_scale", settings.get("rope_scale", 1.0), 3)
    if rows != columns or type(rows) not in (int, float) or not 0 < rows < 1000:
        raise settings.refusal("rope_scale")
    return float(rows)


ANIMA = TransformerFamily(
    {"anima": Anima(QWEN_VAE, _PUBLISHED, (AnimaEncoder(QWEN3_06B, (QWEN3_06B.layers,)),), QWEN_VOCABULARY)}
)
