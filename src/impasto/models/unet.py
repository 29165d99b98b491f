"""The UNet of SD 1, SD 2 and SDXL."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.blocks import attention, res_block
from impasto.models.config import UNetConfig
from impasto.models.step_cache import FIRST_BLOCK, LAST_BLOCK

SKIP = "skip"  # the tap at each skip connection, in the order that they are made, and then at the middle's result
FEATURE = "feature"  # at the same points, but a change flows on through the first half too
# The two halves of each join in the second half, numbered by their level from the smallest. Near both are the
# backbone and the first skip, which has the UNet's narrowest width.
BACKBONE, JOINED_SKIP = "backbone", "joined skip"


def unet(
    config: UNetConfig,
    images: int,
    height: int,
    width: int,
    tokens: int,
    *,
    paired: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """The graph for latents of `height` x `width` cells and a context of `tokens` rows.

    Inputs: latent [images, height, width, 4], time [images, c] (see `timestep_embedding`), context [rows, tokens, c],
    and where the config has them added [rows, c] and guidance [images, c]. Output: prediction [rows, height, width, 4].
    If `paired`, each image has two rows in a row, its prompt's and its negative's; otherwise one.
    An inpainting model's latent has 9 channels: the 4 usual ones, the mask, and the latent of the masked picture.
    """
    g = Builder(rewrites=rewrites)
    latent = g.input("latent", images, height, width, config.in_channels)
    blocks = conditioned_blocks(g, config, images, tokens, paired=paired)
    x = g.conv("conv_in", latent, config.levels[0].channels)
    features = blocks.encode(g, g.repeat(x) if paired else x)
    g.tap(FIRST_BLOCK, features[1], near=(features[0],))
    x = blocks.decode(g, [g.tap(SKIP, x, number) for number, x in enumerate(features)])
    x = g.silu(g.group_norm("conv_norm_out", g.tap(LAST_BLOCK, x), config.groups, config.eps))
    return g.graph(prediction=g.conv("conv_out", x, config.out_channels))


@dataclass(frozen=True)
class UNetBlocks:
    """The two halves of a UNet, given what all their blocks read. A ControlNet is a copy of the first half."""

    config: UNetConfig
    time: Value
    context: Value

    def encode(self, g: Builder, x: Value) -> list[Value]:
        """The skip connections, starting with x, and then the middle's result."""
        levels, skips = self.config.levels, [x]
        for number, level in enumerate(levels):
            down = g / f"down_blocks.{number}"
            for index, depth in enumerate(level.down):
                x = self._block(down, index, x, level.channels, level.heads, depth)
                skips.append(x := g.tap(FEATURE, x, len(skips)))
            if number < len(levels) - 1:
                x = down.conv("downsamplers.0.conv", x, level.channels, stride=2)
                skips.append(x := g.tap(FEATURE, x, len(skips)))
        for index, depth in enumerate(self.config.middle):
            x = self._block(g / "mid_block", index, x, x.channels, levels[-1].heads, depth)
        return [*skips, g.tap(FEATURE, x, len(skips))]

    def decode(self, g: Builder, features: list[Value]) -> Value:
        *skips, x = features
        for number, level in enumerate(reversed(self.config.levels)):
            up = g / f"up_blocks.{number}"
            for index, depth in enumerate(level.up):
                near = (x, features[0])
                x, skip = g.tap(BACKBONE, x, number, near), g.tap(JOINED_SKIP, skips.pop(), number, near)
                x = self._block(up, index, up.concat(x, skip), level.channels, level.heads, depth)
            if skips:
                x = up.conv("upsamplers.0.conv", up.upsample(x, *skips[-1].shape[1:3]), level.channels)
        return x

    def _block(self, g: Builder, index: int, x: Value, channels: int, heads: int, depth: int) -> Value:
        groups = self.config.groups
        x = res_block(g / f"resnets.{index}", x, self.time, channels, groups, self.config.eps)
        return _transformer(g / f"attentions.{index}", x, self.context, heads, depth, groups) if depth else x


def conditioned_blocks(g: Builder, config: UNetConfig, images: int, tokens: int, *, paired: bool) -> UNetBlocks:
    """Declares the inputs context and time, and added and guidance where the config has them."""
    rows = 2 * images if paired else images
    context = g.input("context", rows, tokens, config.context_width, rate=Rate.PROMPT)
    time = g.input("time", images, config.levels[0].channels, rate=Rate.TIMESTEP)
    if config.guidance_width:
        guidance = g.input("guidance", images, config.guidance_width, rate=Rate.JOB)
        time = g.add(time, g.linear("time_embedding.cond_proj", guidance, time.channels, bias=False))
    time = embed(g / "time_embedding", time, config.time_width)
    if paired:
        time = g.repeat(time)
    if config.added_width:
        added = g.input("added", rows, config.added_width, rate=Rate.PROMPT)
        time = g.add(time, embed(g / "add_embedding", added, config.time_width))
    return UNetBlocks(config, time, context)


def embed(g: Builder, x: Value, width: int) -> Value:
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
