"""ControlNet: a copy of the UNet's first half that turns a hint, such as a map of edges, into residuals for the UNet.

It is two graphs, because the hint's embedding is the same at every step and for every image.
"""

from itertools import pairwise

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.config import ControlNetConfig
from impasto.models.unet import SKIP, conditioned_blocks


def gain_name(control: int) -> str:
    return f"gain_{control}"


def residual_name(control: int, index: int) -> str:
    return f"residual_{control}_{index}"


def adding_residuals(control: int) -> Rewrite:
    """A rewrite of the UNet that adds the input `residual_name(control, index)`, [rows, ...], at each skip connection.

    Each is multiplied by the input `gain_name(control)`, float32 [1, 1]. Scaling a residual as it is added takes one
    pass over it, and the gain can change from step to step.
    """
    gain = Builder().gain(gain_name(control))

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name != SKIP:
            return x
        return g.add_scaled(x, g.input(residual_name(control, tap.number), *x.shape), gain=gain)

    return rewrite


def hint_encoder(config: ControlNetConfig, images: int, height: int, width: int) -> Graph:
    """pixels [images, 8 height, 8 width, 3] in 0..1 -> hint [images, height, width, c]."""
    g = Builder("controlnet_cond_embedding")
    pixels = g.input("pixels", images, config.scale * height, config.scale * width, 3, rate=Rate.JOB)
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

    The outputs are the residuals, unscaled, under the names that `adding_residuals(control)` reads.
    """
    g, encoder = Builder(), config.encoder
    latent = g.input("latent", images, height, width, encoder.in_channels)
    hint = g.input("hint", images, height, width, encoder.levels[0].channels, rate=Rate.JOB)
    blocks = conditioned_blocks(g, encoder, images, tokens, paired=paired)
    x = g.add(hint, g.conv("conv_in", latent, hint.channels))
    features = blocks.encode(g, g.repeat(x) if paired else x)
    layers = [*(f"controlnet_down_blocks.{index}" for index in range(len(features) - 1)), "controlnet_mid_block"]
    residuals = (g.linear(layer, x, x.channels) for layer, x in zip(layers, features, strict=True))
    return g.graph(**{residual_name(control, index): residual for index, residual in enumerate(residuals)})
