"""ControlNet: a copy of the UNet's first half that turns a hint, such as a map of edges, into residuals for the UNet.

It is two graphs, because the hint's embedding is the same at every step and for every image.
"""

from itertools import pairwise

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.models.config import ControlNetConfig
from impasto.models.unet import conditioned_blocks, residual_name


def hint_encoder(config: ControlNetConfig, images: int, height: int, width: int) -> Graph:
    """pixels [images, 8 height, 8 width, 3] in 0..1 -> hint [images, height, width, c]."""
    g = Builder("controlnet_cond_embedding")
    pixels = g.input("pixels", images, config.scale * height, config.scale * width, 3)
    x = g.silu(g.conv("conv_in", pixels, config.hint_channels[0]))
    for number, (narrow, wide) in enumerate(pairwise(config.hint_channels)):
        x = g.silu(g.conv(f"blocks.{2 * number}", x, narrow))
        x = g.silu(g.conv(f"blocks.{2 * number + 1}", x, wide, stride=2))
    return g.graph(hint=g.conv("conv_out", x, config.encoder.levels[0].channels))


def controlnet(
    config: ControlNetConfig,
    images: int,
    height: int,
    width: int,
    tokens: int,
    *,
    paired: bool = False,
    control: int = 0,
) -> Graph:
    """Takes `unet`'s inputs, with a latent of 4 channels, and hint [images, height, width, c] from `hint_encoder`.

    The outputs are the residuals, unscaled, under the names that the UNet gives those of its `control`.
    """
    g, encoder = Builder(), config.encoder
    latent = g.input("latent", images, height, width, encoder.in_channels)
    hint = g.input("hint", images, height, width, encoder.levels[0].channels)
    blocks = conditioned_blocks(g, encoder, images, tokens, paired=paired)
    x = g.add(hint, g.conv("conv_in", latent, hint.channels))
    features = blocks.encode(g, g.repeat(x) if paired else x)
    layers = [*(f"controlnet_down_blocks.{index}" for index in range(len(features) - 1)), "controlnet_mid_block"]
    residuals = (g.linear(layer, x, x.channels) for layer, x in zip(layers, features, strict=True))
    return g.graph(**{residual_name(control, index): residual for index, residual in enumerate(residuals)})
