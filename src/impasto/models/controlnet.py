"""ControlNet: a copy of the UNet's first half that turns a hint, such as a map of edges, into residuals for the UNet.

It is two graphs, because the hint's embedding is the same at every step and for every image.
"""

import math
from dataclasses import replace
from itertools import pairwise

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.config import ControlNetConfig
from impasto.models.unet import SKIP, conditioned_blocks, embed

TASK_TABLE = "task_embedding"  # of a union ControlNet; the host reads one row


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
    """pixels [images, 8 height, 8 width, 3] in 0..1 -> hint [images, height, width, c].

    A union ControlNet also takes task [images, 1, c], a row of TASK_TABLE.
    """
    g = (root := Builder()) / "controlnet_cond_embedding"
    pixels = g.input("pixels", images, config.scale * height, config.scale * width, 3, rate=Rate.JOB)
    x = g.silu(g.conv("conv_in", pixels, config.hint_channels[0]))
    for number, (narrow, wide) in enumerate(pairwise(config.hint_channels)):
        x = g.silu(g.conv(f"blocks.{2 * number}", x, narrow))
        x = g.silu(g.conv(f"blocks.{2 * number + 1}", x, wide, stride=2))
    x = g.conv("conv_out", x, config.encoder.levels[0].channels)
    return root.graph(hint=_with_task(root, x, config) if config.tasks else x)


def _with_task(g: Builder, hint: Value, config: ControlNetConfig) -> Value:
    """A union ControlNet shifts the hint by what a small transformer makes of its mean and its kind.

    With one hint, that transformer's attention has only equal tokens to choose from, so it passes on their values.
    """
    task, width = g.input("task", hint.images, 1, hint.channels, rate=Rate.JOB), hint.channels
    x = g.add(task, g.attention(g.scaled(task, 0), hint, hint, width // math.gcd(width, 64)))  # a query of 0 averages
    for index in range(config.task_layers):
        layer = g / f"transformer_layes.{index}"
        x = g.add(
            x, layer.linear("attn.out_proj", layer.linear("attn.values", layer.layer_norm("ln_1", x), width), width)
        )
        hidden = g.activate(layer.linear("mlp.c_fc", layer.layer_norm("ln_2", x), 4 * width), "quick_gelu")
        x = g.add(x, layer.linear("mlp.c_proj", hidden, width))
    return g.add_image_bias(hint, g.token(g.linear("spatial_ch_projs", x, width), 0))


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

    A union ControlNet also takes tasks [rows, c]: for each kind of hint, the sinusoid of 1 if it is that, or of 0.

    The outputs are the residuals, unscaled, under the names that `adding_residuals(control)` reads.
    """
    g, encoder = Builder(), config.encoder
    latent = g.input("latent", images, height, width, encoder.in_channels)
    hint = g.input("hint", images, height, width, encoder.levels[0].channels, rate=Rate.JOB)
    blocks = conditioned_blocks(g, encoder, images, tokens, paired=paired)
    if config.tasks:
        tasks = g.input("tasks", blocks.time.images, config.tasks * config.task_width, rate=Rate.JOB)
        blocks = replace(blocks, time=g.add(blocks.time, embed(g / "control_add_embedding", tasks, encoder.time_width)))
    x = g.add(hint, g.conv("conv_in", latent, hint.channels))
    features = blocks.encode(g, g.repeat(x) if paired else x)
    layers = [*(f"controlnet_down_blocks.{index}" for index in range(len(features) - 1)), "controlnet_mid_block"]
    residuals = (g.linear(layer, x, x.channels) for layer, x in zip(layers, features, strict=True))
    return g.graph(**{residual_name(control, index): residual for index, residual in enumerate(residuals)})
