"""The ESRGAN family, under Real-ESRGAN's names. Moving pixels into and out of channels is left to the host."""

import numpy as np

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.config import UpscalerConfig
from impasto.tensors.stored import Floats

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2


def upscaler(config: UpscalerConfig, images: int, height: int, width: int) -> Graph:
    """For pictures of `height` x `width`: pixels, from `upscaler_input` -> enlarged, for `upscaler_output`."""
    g, side = Builder(), config.unshuffle
    x = g.input("pixels", images, -(-height // side), -(-width // side), 3 * side * side)
    return g.graph(enlarged=_rrdb_net(g, x, config) if config.growth else _compact(g, x, config))


def upscaler_input(config: UpscalerConfig, pixels: Floats) -> Floats:
    """pixels: [images, height, width, 3] in 0..1."""
    side = config.unshuffle
    images, height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)), mode="reflect")
    squares = padded.reshape(images, padded.shape[1] // side, side, -1, side, 3).transpose(0, 1, 3, 5, 2, 4)
    return squares.reshape(*squares.shape[:3], -1)


def upscaler_output(config: UpscalerConfig, pixels: Floats, enlarged: Floats) -> Floats:
    """[images, scale height, scale width, 3] in about 0..1. `pixels` are those that `upscaler_input` was given."""
    scale = config.scale
    images, height, width, _ = pixels.shape
    if config.growth:
        return enlarged[:, : scale * height, : scale * width]
    squares = enlarged.reshape(images, height, width, 3, scale, scale) + pixels[..., None, None]
    return squares.transpose(0, 1, 4, 2, 5, 3).reshape(images, scale * height, scale * width, 3)


def _compact(g: Builder, x: Value, config: UpscalerConfig) -> Value:
    for index in range(config.blocks + 1):
        x = g.prelu(f"body.{2 * index + 1}", g.conv(f"body.{2 * index}", x, config.channels))
    return g.conv(f"body.{2 * config.blocks + 2}", x, 3 * config.scale**2)


def _rrdb_net(g: Builder, x: Value, config: UpscalerConfig) -> Value:
    x = first = g.conv("conv_first", x, config.channels)
    for index in range(config.blocks):
        h = x
        for number in (1, 2, 3):
            h = _dense_block(g / f"body.{index}.rdb{number}", h, config.growth)
        x = g.add_scaled(x, h, _RESIDUAL_SCALE)
    x = g.add(first, g.conv("conv_body", x, x.channels))
    for number in range(1, (config.scale * config.unshuffle).bit_length()):
        x = g.rectify(g.conv(f"conv_up{number}", g.upsample(x, 2 * x.shape[1], 2 * x.shape[2]), x.channels), _SLOPE)
    return g.conv("conv_last", g.rectify(g.conv("conv_hr", x, x.channels), _SLOPE), 3)


def _dense_block(g: Builder, x: Value, growth: int) -> Value:
    """Each layer reads x and the results of all layers before it.

    A convolution reads two parts without joining them. Joining in pairs then copies 256 channels at the published
    sizes, where a concatenation for each layer would copy 576.
    """

    def layer(name: str, x: Value) -> Value:
        return g.rectify(g.conv(name, x, growth), _SLOPE)

    first = layer("conv1", x)
    second = layer("conv2", g.concat(x, first))
    early = g.concat(x, g.concat(first, second))
    third = layer("conv3", early)
    fourth = layer("conv4", g.concat(early, third))
    return g.add_scaled(x, g.conv("conv5", g.concat(early, g.concat(third, fourth)), x.channels), _RESIDUAL_SCALE)
