"""TAESD, a small stand-in for the VAE. Its latents have the sampler's scale, and its pixels are in 0..1."""

import numpy as np
from numpy.typing import NDArray

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.config import TinyVaeConfig


def soft_clamp(latent: NDArray[np.float32]) -> NDArray[np.float32]:
    """The decoder's first layer. It runs on the host, so that no back end needs a tanh."""
    return np.asarray(3 * np.tanh(latent / 3))


def tiny_decoder(config: TinyVaeConfig, images: int, height: int, width: int) -> Graph:
    """latent [images, height, width, c], after `soft_clamp` -> pixels [images, 8 height, 8 width, 3]."""
    g = Builder("decoder")
    x = g.rectify(g.conv("conv_in", g.input("latent", images, height, width, config.latent_channels), config.channels))
    for number, blocks in enumerate(config.blocks):
        level = g / f"levels.{number}"
        if number:
            x = level.conv("resample", level.upsample(x, 2 * x.shape[1], 2 * x.shape[2]), config.channels)
        x = _blocks(level, x, blocks, pooled=config.pooled and number == 0)
    return g.graph(pixels=g.conv("conv_out", x, 3))


def tiny_encoder(config: TinyVaeConfig, images: int, height: int, width: int) -> Graph:
    """pixels [images, height, width, 3] -> latent [images, height / 8, width / 8, c]."""
    g = Builder("encoder")
    x = g.conv("conv_in", g.input("pixels", images, height, width, 3), config.channels)
    for number, blocks in enumerate(config.blocks):
        level = g / f"levels.{number}"
        if number:
            x = level.conv("resample", x, config.channels, stride=2)
        x = _blocks(level, x, blocks, pooled=config.pooled and number == len(config.blocks) - 1)
    return g.graph(latent=g.conv("conv_out", x, config.latent_channels))


def _blocks(g: Builder, x: Value, count: int, *, pooled: bool) -> Value:
    for index in range(count):
        block = g / f"blocks.{index}"
        if pooled:
            h = block.group_norm("pool.1", block.linear("pool.0", x, 4 * x.channels, bias=False), 4, 1e-5)
            x = g.add(x, block.linear("pool.3", g.rectify(h), x.channels, bias=False))
        h = g.rectify(block.conv("conv.0", x, x.channels))
        h = g.rectify(block.conv("conv.2", h, x.channels))
        x = g.rectify(g.add(x, block.conv("conv.4", h, x.channels)))
    return x
