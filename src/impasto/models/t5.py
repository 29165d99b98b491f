"""T5's encoder."""

from dataclasses import dataclass

import numpy as np

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.tensors.stored import Floats

# The host reads both tables, so they never reach a device.
TOKEN_TABLE = "shared.weight"
BIAS_TABLE = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


@dataclass(frozen=True)
class T5Config:
    width: int
    heads: int
    head_size: int
    hidden_width: int
    layers: int
    gated: bool = True  # gated GELU, as from T5 1.1 on; or else ReLU
    buckets: int = 32
    max_distance: int = 128
    eps: float = 1e-6


T5_XXL = T5Config(4096, 64, 64, 10240, 24)


def t5(config: T5Config, length: int) -> Graph:
    """embeddings [1, length, width] and the `position_bias` that all layers share -> hidden, after the final norm."""
    g = Builder("encoder")
    x = g.input("embeddings", 1, length, config.width)
    bias = g.table("position_bias", 1, config.heads, length, length)
    for index in range(config.layers):
        first, second = g / f"block.{index}.layer.0", g / f"block.{index}.layer.1"
        x = g.add(x, _attention(first / "SelfAttention", first.rms_norm("layer_norm", x, config.eps), bias, config))
        x = g.add(x, _feed_forward(second / "DenseReluDense", second.rms_norm("layer_norm", x, config.eps), config))
    return g.graph(hidden=g.rms_norm("final_layer_norm", x, config.eps))


def position_bias(config: T5Config, table: Floats, length: int) -> Floats:
    """[1, heads, queries, keys], from BIAS_TABLE's [buckets, heads]. It is a read-only view of few numbers.

    Each direction has half of the buckets. Half of those are single distances, and the rest widen geometrically.
    """
    offsets, near = np.arange(1 - length, length), config.buckets // 4  # key less query
    steps = np.log(np.maximum(abs(offsets), near) / near) / np.log(config.max_distance / near)
    far = near + (steps * (config.buckets // 2 - near) + 1e-9).astype(int)  # some distances lie exactly on an edge
    buckets = np.where(abs(offsets) < near, abs(offsets), np.minimum(far, config.buckets // 2 - 1))
    by_offset = np.ascontiguousarray(table[buckets + (offsets > 0) * (config.buckets // 2)].T)
    return np.lib.stride_tricks.sliding_window_view(by_offset, length, axis=1)[None, :, ::-1]


def _attention(g: Builder, x: Value, bias: Value, config: T5Config) -> Value:
    q, k, v = (g.linear(name, x, config.heads * config.head_size, bias=False) for name in "qkv")
    return g.linear("o", g.attention(q, k, v, config.heads, scale=1.0, bias=bias), config.width, bias=False)


def _feed_forward(g: Builder, x: Value, config: T5Config) -> Value:
    if config.gated:
        gate, up = (g.linear(name, x, config.hidden_width, bias=False) for name in ("wi_0", "wi_1"))
        h = g.gated(gate, "gelu_tanh", up)
    else:
        h = g.rectify(g.linear("wi", x, config.hidden_width, bias=False))
    return g.linear("wo", h, config.width, bias=False)
