"""The decoder layers of Qwen and Llama, used as a text encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.tensors.stored import Floats

TOKEN_TABLE = "embed_tokens.weight"  # the host looks a prompt's rows up, so it never reaches a device


@dataclass(frozen=True)
class QwenConfig:
    width: int
    heads: int
    key_heads: int
    head_size: int
    hidden_width: int
    layers: int
    head_norms: bool = True  # of q and k, as in Qwen3
    biases: bool = False  # of q, k and v, as in Qwen2
    theta: float = 1e6
    eps: float = 1e-6
    vision: bool = False  # whether these are the text layers of Qwen-VL, whose weights differ from the plain model's


QWEN3_06B = QwenConfig(1024, 16, 8, 128, 3072, 28)
QWEN3_4B = QwenConfig(2560, 32, 8, 128, 9728, 36)
QWEN3_8B = QwenConfig(4096, 32, 8, 128, 12288, 36)
QWEN3_VL_4B = replace(QWEN3_4B, theta=5e6, vision=True)
QWEN3_VL_8B = replace(QWEN3_8B, theta=5e6, vision=True)
QWEN25_VL_7B = QwenConfig(3584, 28, 4, 128, 18944, 28, head_norms=False, biases=True, vision=True)


def qwen(
    config: QwenConfig,
    length: int,
    states: Sequence[int],
    *,
    masked: bool = False,
    normed: bool = True,
    before_layer: Callable[[Builder, int, Value], Value] = lambda g, index, x: x,
) -> Graph:
    """embeddings [1, length, width] and `qwen_rotations` -> these `states`, side by side. Later layers are left out.

    State N is transformers' hidden_states[N]: the output of N layers, with the final norm only after the last layer,
    and only if `normed`. `before_layer` may change what enters each layer.
    With `masked` there is also an input `mask` [1, 1, 1, length], which is minus infinity at the keys to pass over.
    """
    g = Builder()
    x = g.input("embeddings", 1, length, config.width)
    rotations = g.table("rotations", 1, length, config.head_size)
    mask = g.table("mask", 1, 1, 1, length) if masked else None
    found = {}
    for number in range(1, max(states) + 1):
        x = _layer(g / f"layers.{number - 1}", before_layer(g, number - 1, x), rotations, mask, config)
        if number in states:
            found[number] = g.rms_norm("norm", x, config.eps) if normed and number == config.layers else x
    return g.graph(states=_side_by_side(g, [found[number] for number in states]))


def _side_by_side(g: Builder, xs: Sequence[Value]) -> Value:
    """Joined by halves, so that few widths need a kernel."""
    half = len(xs) // 2
    return g.concat(_side_by_side(g, xs[:half]), _side_by_side(g, xs[half:])) if half else xs[0]


@lru_cache(4)
def qwen_rotations(config: QwenConfig, length: int) -> Floats:
    angles = np.outer(np.arange(length), config.theta ** -(np.arange(0, config.head_size, 2) / config.head_size))
    table = np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32).reshape(1, length, -1)
    table.flags.writeable = False  # all prompts share it
    return table


def _layer(g: Builder, x: Value, rotations: Value, mask: Value | None, config: QwenConfig) -> Value:
    x = g.add(x, _attention(g / "self_attn", g.rms_norm("input_layernorm", x, config.eps), rotations, mask, config))
    h = g.rms_norm("post_attention_layernorm", x, config.eps)
    gate, up = (g.linear(f"mlp.{name}_proj", h, config.hidden_width, bias=False) for name in ("gate", "up"))
    return g.add(x, g.linear("mlp.down_proj", g.gated(gate, "silu", up), config.width, bias=False))


def _attention(g: Builder, x: Value, rotations: Value, mask: Value | None, config: QwenConfig) -> Value:
    heads = {"q": config.heads, "k": config.key_heads, "v": config.key_heads}
    q, k, v = (g.linear(f"{name}_proj", x, heads[name] * config.head_size, bias=config.biases) for name in "qkv")
    if config.head_norms:
        q = g.rms_norm("q_norm", q, config.eps, heads=config.heads)
        k = g.rms_norm("k_norm", k, config.eps, heads=config.key_heads)
    q, k = g.rope(q, rotations, halves=True), g.rope(k, rotations, halves=True)
    return g.linear("o_proj", g.attention(q, k, v, config.heads, causal=True, bias=mask), config.width, bias=False)
