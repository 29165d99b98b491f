"""The VAE, which turns latents into pixels and back."""

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.blocks import attention, res_block
from impasto.models.config import VaeConfig

# FLUX.2's statistics. The host applies them, so they never reach a device.
MEAN_TABLE, VARIANCE_TABLE = "bn.running_mean", "bn.running_var"

_EPS = 1e-6


def vae_decoder(config: VaeConfig, images: int, height: int, width: int) -> Graph:
    """latent [images, height, width, c], in the VAE's own scale -> pixels [..., 3] in about -1..1."""
    root = Builder()
    g = root / "decoder"
    x = root.input("latent", images, height, width, config.latent_channels)
    if config.quant_convs:
        x = root.linear("post_quant_conv", x, x.channels)
    levels = (config.decoder_channels or config.channels)[::-1]
    x = _middle(g / "mid_block", g.conv("conv_in", x, levels[0]), config.groups)
    for number, channels in enumerate(levels):
        up = g / f"up_blocks.{number}"
        for index in range(config.blocks + 1):
            x = res_block(up / f"resnets.{index}", x, None, channels, config.groups, _EPS)
        if number < len(config.channels) - 1:
            x = up.conv("upsamplers.0.conv", up.upsample(x, 2 * x.shape[1], 2 * x.shape[2]), channels)
    return g.graph(pixels=_head(g, x, 3, config.groups))


def vae_encoder(config: VaeConfig, images: int, height: int, width: int) -> Graph:
    """pixels [images, height, width, 3] in -1..1 -> moments [..., 2c]: the latent's mean, then its log variance."""
    root = Builder()
    g = root / "encoder"
    x = g.conv("conv_in", root.input("pixels", images, height, width, 3), config.channels[0])
    for number, channels in enumerate(config.channels):
        down = g / f"down_blocks.{number}"
        for index in range(config.blocks):
            x = res_block(down / f"resnets.{index}", x, None, channels, config.groups, _EPS)
        if number < len(config.channels) - 1:
            x = down.conv("downsamplers.0.conv", x, channels, stride=2, pad=0)
    x = _head(g, _middle(g / "mid_block", x, config.groups), 2 * config.latent_channels, config.groups)
    return g.graph(moments=root.linear("quant_conv", x, x.channels) if config.quant_convs else x)


def _middle(g: Builder, x: Value, groups: int) -> Value:
    x = res_block(g / "resnets.0", x, None, x.channels, groups, _EPS)
    normed = g.group_norm("attentions.0.group_norm", x, groups, _EPS)
    x = g.add(x, attention(g / "attentions.0", normed, normed, heads=1, bias=True))
    return res_block(g / "resnets.1", x, None, x.channels, groups, _EPS)


def _head(g: Builder, x: Value, channels: int, groups: int) -> Value:
    return g.conv("conv_out", g.silu(g.group_norm("conv_norm_out", x, groups, _EPS)), channels)
