"""The UNet of SD 1, SD 2 and SDXL."""

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.blocks import attention, res_block
from impasto.models.config import UNetConfig


def unet(config: UNetConfig, images: int, height: int, width: int, tokens: int, *, paired: bool = False) -> Graph:
    """The graph for latents of `height` x `width` cells and a context of `tokens` rows.

    Inputs: latent [images, height, width, 4], time [images, c] (see `timestep_embedding`), context [rows, tokens, c],
    and where the config has them added [rows, c] and guidance [images, c]. Output: prediction [rows, height, width, 4].
    If `paired`, each image has two rows in a row, its prompt's and its negative's; otherwise one.
    """
    g = Builder()
    rows = 2 * images if paired else images

    def per_row(x: Value) -> Value:
        return g.repeat(x) if paired else x

    x = per_row(g.input("latent", images, height, width, config.in_channels))
    context = g.input("context", rows, tokens, config.context_width)
    time = g.input("time", images, config.levels[0].channels)
    if config.guidance_width:
        guidance = g.input("guidance", images, config.guidance_width)
        time = g.add(time, g.linear("time_embedding.cond_proj", guidance, time.channels, bias=False))
    time = per_row(_embed(g / "time_embedding", time, config.time_width))
    if config.added_width:
        time = g.add(time, _embed(g / "add_embedding", g.input("added", rows, config.added_width), config.time_width))

    def block(g: Builder, index: int, x: Value, channels: int, heads: int, depth: int) -> Value:
        x = res_block(g / f"resnets.{index}", x, time, channels, config.groups, config.eps)
        return _transformer(g / f"attentions.{index}", x, context, heads, depth, config.groups) if depth else x

    x = g.conv("conv_in", x, config.levels[0].channels)
    skips = [x]
    for number, level in enumerate(config.levels):
        down = g / f"down_blocks.{number}"
        for index, depth in enumerate(level.down):
            skips.append(x := block(down, index, x, level.channels, level.heads, depth))
        if number < len(config.levels) - 1:
            skips.append(x := down.conv("downsamplers.0.conv", x, level.channels, stride=2))

    for index, depth in enumerate(config.middle):
        x = block(g / "mid_block", index, x, x.channels, config.levels[-1].heads, depth)

    for number, level in enumerate(reversed(config.levels)):
        up = g / f"up_blocks.{number}"
        for index, depth in enumerate(level.up):
            x = block(up, index, up.concat(x, skips.pop()), level.channels, level.heads, depth)
        if skips:
            x = up.conv("upsamplers.0.conv", up.upsample(x, *skips[-1].shape[1:3]), level.channels)

    x = g.silu(g.group_norm("conv_norm_out", x, config.groups, config.eps))
    return g.graph(prediction=g.conv("conv_out", x, config.out_channels))


def _embed(g: Builder, x: Value, width: int) -> Value:
    return g.linear("linear_2", g.silu(g.linear("linear_1", x, width)), width)


def _transformer(g: Builder, x: Value, context: Value, heads: int, depth: int, groups: int) -> Value:
    h = g.linear("proj_in", g.group_norm("norm", x, groups, 1e-6), x.channels)
    for index in range(depth):
        layer = g / f"transformer_blocks.{index}"
        normed = layer.layer_norm("norm1", h)
        h = g.add(h, attention(layer / "attn1", normed, normed, heads))
        h = g.add(h, attention(layer / "attn2", layer.layer_norm("norm2", h), context, heads))
        gated = g.activate(layer.linear("ff.net.0.proj", layer.layer_norm("norm3", h), 8 * x.channels), "geglu")
        h = g.add(h, layer.linear("ff.net.2", gated, x.channels))
    return g.add(x, g.linear("proj_out", h, x.channels))
