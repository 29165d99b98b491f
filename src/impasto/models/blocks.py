"""Blocks that the UNet and the VAE share."""

from impasto.graph.builder import Builder
from impasto.graph.values import Value

# The taps at each attention's result. Their number is the count of heads, and q, k and v are near.
SELF_ATTENTION, CROSS_ATTENTION = "self-attention", "cross-attention"


def res_block(g: Builder, x: Value, time: Value | None, channels: int, groups: int, eps: float) -> Value:
    """x: [images, height, width, c]; time: [images, t]."""
    # The shortcut comes first, so that the norm is x's last reader and may overwrite it.
    shortcut = x if x.channels == channels else g.linear("conv_shortcut", x, channels)
    h = g.conv("conv1", g.silu(g.group_norm("norm1", x, groups, eps)), channels)
    if time is not None:
        h = g.add_image_bias(h, g.linear("time_emb_proj", g.silu(time), channels))
    h = g.conv("conv2", g.silu(g.group_norm("norm2", h, groups, eps)), channels)
    return g.add(shortcut, h)


def attention(g: Builder, x: Value, source: Value, heads: int, *, bias: bool = False) -> Value:
    """x attends to source. `bias` says whether q, k and v have one."""
    q = g.linear("to_q", x, x.channels, bias=bias)
    k = g.linear("to_k", source, x.channels, bias=bias)
    v = g.linear("to_v", source, x.channels, bias=bias)
    attended = g.attention(q, k, v, heads, cross=source is not x)
    attended = g.tap(SELF_ATTENTION if source is x else CROSS_ATTENTION, attended, heads, near=(q, k, v))
    return g.linear("to_out.0", attended, x.channels)
