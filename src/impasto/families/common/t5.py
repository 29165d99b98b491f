"""T5 as a text encoder: reading it, and running it on a prompt.

Its feed-forward layers overflow float16, so an architecture lists this encoder's role in `overflows_f16`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.tokens import embedded, from_llama_cpp, gguf_setting, table_shape
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    checked,
    damaged,
    require_divisible,
    require_known,
    require_within,
    shapes_of,
)
from impasto.families.text import Encoding, Inputs, TextEncoder, TokenizedPrompt
from impasto.graph.graph import Graph
from impasto.models.t5 import BIAS_TABLE, TOKEN_TABLE, T5Config, position_bias, t5
from impasto.tensors.stored import Floats, Tensors
from impasto.text.vocabulary import T5_VOCABULARY, Tokens, Vocabulary

_SHORTEST = 64  # lengths double from here, so that a new prompt seldom needs a new plan
_TIED_TABLE = "encoder.embed_tokens.weight"
_UNUSED = r"(decoder|dec|lm_head|output)\..+|encoder\.embed_tokens\.weight|spiece_model|logit_scale"
_GGUF_ENDS = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
_GGUF_LAYERS = {
    **{f"attn_{name}": f"layer.0.SelfAttention.{name}" for name in "qkvo"},
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "attn_norm": "layer.0.layer_norm",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_down": "layer.1.DenseReluDense.wo",
    "ffn_norm": "layer.1.layer_norm",
}


@dataclass(frozen=True)
class T5Encoder(TextEncoder):
    """Every prompt is padded to `tokens` rows, and the padding is attended to, as FLUX.1 was trained.

    If it is `masked`, as for Chroma, padding is passed over, and the encoding keeps only its first row.
    """

    config: T5Config
    tokens: int = 512
    masked: bool = False

    vocabulary = "t5"
    host_bytes = 128 << 20  # the tokenizer takes 41 MiB, T5-XXL's position bias 64, and each copy of its context 8

    def tokenize(self, text: str, vocabulary: Vocabulary = T5_VOCABULARY) -> TokenizedPrompt:
        tokens, notes = vocabulary.tokens(text, self.tokens)
        return TokenizedPrompt({self.vocabulary: (tokens,)}, self._rows(tokens), notes)

    def length(self, rows: int) -> int:
        return min(max(_SHORTEST, 1 << (rows - 1).bit_length()), self.tokens) if self.masked else self.tokens

    def graph(self, length: int) -> Graph:
        return t5(self.config, length)

    def inputs(self, tensors: Tensors, piece: Tokens, length: int) -> Inputs:
        bias = position_bias(self.config, tensors[BIAS_TABLE].exact().read().astype(np.float32), length)
        if self.masked:
            bias = np.where(np.arange(length) < len(piece.ids), bias, np.float32(-np.inf))
        return {"embeddings": embedded(tensors[TOKEN_TABLE], piece, length), "position_bias": bias}

    def encoding(self, outputs: Mapping[str, Floats], piece: Tokens) -> Encoding:
        hidden = outputs["hidden"][0]
        return Encoding(hidden[: self._rows(piece)].copy() if self.masked else hidden, np.empty(0, np.float32))

    def zeros(self, rows: int) -> Encoding:
        return Encoding(np.zeros((rows, self.config.width), np.float32), np.empty(0, np.float32))

    def _rows(self, tokens: Tokens) -> int:
        return min(len(tokens.ids) + 1, self.tokens) if self.masked else self.tokens


def t5_config(settings: JsonConfig) -> T5Config:
    settings.require({"model_type": "t5"})
    gated = settings.choice("feed_forward_proj", "relu", ("relu", "gated-gelu")) != "relu"
    activations = ("gelu_new", "gelu_pytorch_tanh") if gated else ("relu",)
    settings.choice("dense_act_fn", activations[0], activations)
    return T5Config(
        width=settings.count("d_model", 512),
        heads=settings.count("num_heads", 8),
        head_size=settings.count("d_kv", 64),
        hidden_width=settings.count("d_ff", 2048),
        layers=settings.count("num_layers", 6),
        gated=gated,
        buckets=settings.count("relative_attention_num_buckets", 32),
        max_distance=settings.count("relative_attention_max_distance", 128),
        eps=settings.number("layer_norm_epsilon", 1e-6),
    )


def t5_names(tensors: Named) -> Named:
    """The tensors under the graph's names, from transformers' or llama.cpp's. Either copy of the table will do."""
    up = {"ffn_up": "layer.1.DenseReluDense." + ("wi_1" if "enc.blk.0.ffn_gate.weight" in tensors else "wi")}
    renamed = from_llama_cpp(tensors, ("enc.blk", "encoder.block"), _GGUF_LAYERS | up, _GGUF_ENDS)
    return {TOKEN_TABLE: renamed[_TIED_TABLE], **renamed} if _TIED_TABLE in renamed else renamed


def infer_t5(tensors: Named) -> T5Config:
    outline, block = Outline("text encoder", tensors), "encoder.block.0.layer"
    table = BIAS_TABLE.removesuffix(".weight")
    channels, heads = outline.outputs(f"{block}.0.SelfAttention.q"), outline.inputs(table)
    require_divisible("text encoder", channels, heads, "heads")
    return T5Config(
        width=outline.inputs(f"{block}.0.SelfAttention.q"),
        heads=heads,
        head_size=channels // heads,
        hidden_width=outline.inputs(f"{block}.1.DenseReluDense.wo"),
        layers=outline.count("encoder.block"),
        gated=outline.has(f"{block}.1.DenseReluDense.wi_0"),
        buckets=outline.outputs(table),
        eps=gguf_setting(tensors[BIAS_TABLE], "attention.layer_norm_rms_epsilon", T5Config.eps),
    )


def checked_t5(config: T5Config, tensors: Named) -> Network[T5Config]:
    """The encoder's tensors. T5's decoder may be there too, but nothing else: UMT5 differs only by more tensors."""
    require_within("text encoder layers", config.layers, MAX_LAYERS)
    if not 0 < config.buckets // 4 < config.max_distance:
        raise damaged(f"the text encoder's {config.buckets} buckets do not suit distances to {config.max_distance}")
    tables = {TOKEN_TABLE: table_shape(tensors, TOKEN_TABLE, config.width), BIAS_TABLE: (config.buckets, config.heads)}
    shapes = {**tables, **shapes_of(t5(config, 1))}
    require_known("text encoder", tensors, shapes, _UNUSED)
    return Network(config, checked("text encoder", shapes, tensors))
