"""IP-Adapter (Ye et al. 2023): a picture's CLIP embedding becomes further keys and values for each cross-attention.

They are the same at every step, so the adapter is a graph of its own that runs once. The UNet only reads its result.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.blocks import CROSS_ATTENTION
from impasto.models.config import UNetConfig

QUERY_TABLE = "image_proj.latents"  # Plus's learned queries, which the host reads
HEAD_SIZE = 64  # in Plus's resampler

Layers = tuple[tuple[str, int], ...]  # each cross-attention's path in the UNet, and its channels


@dataclass(frozen=True)
class IPAdapterConfig:
    # "plain" projects the pooled embedding. "plus" resamples the encoder's tokens, and "full" projects each of them.
    design: Literal["plain", "plus", "full"]
    image_width: int
    context_width: int
    layers: Layers
    tokens: int = 0  # that a picture becomes; "full" has as many as the encoder
    width: int = 0  # of the resampler, or of "full"'s hidden layer
    depth: int = 0
    heads: int = 0
    hidden_width: int = 0


def cross_attentions(config: UNetConfig) -> Layers:
    """The layers in the order in which adapters' files number them: the middle comes last."""
    blocks = [
        *((f"down_blocks.{n}", level.down, level.channels) for n, level in enumerate(config.levels)),
        *((f"up_blocks.{n}", level.up, level.channels) for n, level in enumerate(reversed(config.levels))),
        ("mid_block", config.middle, config.levels[-1].channels),
    ]
    return tuple(
        (f"{block}.attentions.{index}.transformer_blocks.{layer}.attn2", channels)
        for block, depths, channels in blocks
        for index, depth in enumerate(depths)
        for layer in range(depth)
    )


def ip_adapter(config: IPAdapterConfig, tokens: int) -> Graph:
    """embedding [1, tokens, image_width] -> keys_values [1, own tokens, c]: each layer's keys, then its values.

    Plus also takes queries, which is QUERY_TABLE.
    """
    root = Builder()
    g, x = root / "image_proj", root.input("embedding", 1, tokens, config.image_width)
    if config.design == "plain":
        x = g.linear("proj", x, config.tokens * config.context_width)
        x = g.layer_norm("norm", g.reshape(x, 1, config.tokens, config.context_width))
    elif config.design == "full":
        x = g.activate(g.linear("proj.0", x, config.width), "gelu")
        x = g.layer_norm("proj.3", g.linear("proj.2", x, config.context_width))
    else:
        x = _resampled(
            g, g.linear("proj_in", x, config.width), root.input("queries", 1, config.tokens, config.width), config
        )
    layers = {
        f"ip_adapter.{2 * index + 1}.to_{which}_ip": channels
        for index, (_, channels) in enumerate(config.layers)
        for which in "kv"
    }
    return root.graph(keys_values=root.linears(x, layers))


def _resampled(g: Builder, seen: Value, x: Value, config: IPAdapterConfig) -> Value:
    inner = config.heads * HEAD_SIZE
    for index in range(config.depth):
        attention, mlp = g / f"layers.{index}.0", g / f"layers.{index}.1"
        asking = attention.layer_norm("norm2", x)
        both = g.join_tokens(attention.layer_norm("norm1", seen), asking)
        k, v = g.split(attention.linear("to_kv", both, 2 * inner, bias=False), inner, inner)
        attended = g.attention(attention.linear("to_q", asking, inner, bias=False), k, v, config.heads)
        x = g.add(x, attention.linear("to_out", attended, x.channels, bias=False))
        hidden = g.activate(mlp.linear("1", mlp.layer_norm("0", x), config.hidden_width, bias=False), "gelu")
        x = g.add(x, mlp.linear("3", hidden, x.channels, bias=False))
    return g.layer_norm("norm_out", g.linear("proj_out", x, config.context_width))


def keys_values_name(adapter: int) -> str:
    return f"image_prompt_{adapter}"


def image_gain_name(adapter: int) -> str:
    return f"image_gain_{adapter}"


def attending_to_pictures(adapter: int, layers: Layers, tokens: int) -> Rewrite:
    """A rewrite of the UNet that adds a second attention to each of these layers, times `image_gain_name(adapter)`.

    Its keys and values are the input `keys_values_name(adapter)`: [rows, tokens, c], as `ip_adapter` gives them.
    """
    *starts, width = accumulate((2 * channels for _, channels in layers), initial=0)
    places, gain = dict(zip(dict(layers), starts, strict=True)), Builder().gain(image_gain_name(adapter))
    given = cache(lambda rows: Builder().input(keys_values_name(adapter), rows, tokens, width, rate=Rate.JOB))

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name != CROSS_ATTENTION or g.path not in places:
            return x
        k, v = (given(x.images).view(places[g.path] + offset, x.channels) for offset in (0, x.channels))
        return g.add_scaled(x, g.attention(tap.near[0], k, v, tap.number, cross=True), gain=gain)

    return rewrite
