"""T2I-Adapter (Mou et al. 2023): a small network that turns a hint into features for the UNet's first half."""

from dataclasses import dataclass
from typing import NamedTuple

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.config import UNetConfig
from impasto.models.controlnet import gain_name, residual_name
from impasto.models.unet import FEATURE


class FeaturePlace(NamedTuple):
    tap: int  # the number of the UNet's FEATURE tap
    channels: int
    halvings: int  # of the latent's size


@dataclass(frozen=True)
class T2IAdapterConfig:
    places: tuple[FeaturePlace, ...]
    blocks: int  # residual blocks for each feature
    colours: int  # of the hint: 3, or 1 for grey
    unshuffle: int  # the side of the squares of pixels that are folded into the input's channels


def feature_places(config: UNetConfig) -> tuple[FeaturePlace, ...]:
    """As in diffusers: after each level's last attention, or at its end if it has none, and then after the middle."""
    places, tap, last = [], 0, len(config.levels) - 1
    for number, level in enumerate(config.levels):
        tap += len(level.down)
        shrunk = number < last and not any(level.down)
        places.append(FeaturePlace(tap + shrunk, level.channels, number + shrunk))
        tap += number < last
    return (*places, FeaturePlace(tap + 1, config.levels[-1].channels, last))


def t2i_adapter(config: T2IAdapterConfig, height: int, width: int) -> Graph:
    """squares [1, height, width, colours * unshuffle²] in 0..1 -> the features, named by their index."""
    g, features, halvings = Builder(), {}, config.places[0].halvings
    x = g.conv(
        "conv_in", g.input("squares", 1, height, width, config.colours * config.unshuffle**2), config.places[0].channels
    )
    for index, place in enumerate(config.places):
        if place.halvings > halvings:
            x, halvings = _pooled(g, x), place.halvings
        if place.channels != x.channels:
            x = g.linear(f"body.{index}.in_conv", x, place.channels)
        for block in (g / f"body.{index}.resnets.{number}" for number in range(config.blocks)):
            x = g.add(x, block.linear("block2", g.rectify(block.conv("block1", x, x.channels)), x.channels))
        features[str(index)] = x
    return g.graph(**features)


def _pooled(g: Builder, x: Value) -> Value:
    """The means of 2x2 pixels. An odd side's last pixel counts twice."""

    def paired(x: Value) -> Value:
        x = g.join_tokens(x, g.slice_tokens(x, x.tokens - 1, 1)) if x.tokens % 2 else x
        return g.add(*g.split(g.reshape(x, x.images, x.tokens // 2, 2 * x.channels), x.channels, x.channels))

    _, height, width, channels = x.shape
    across = paired(g.reshape(x, height, width, channels))
    down = paired(g.reshape(across, 1, 1, height, across.tokens * channels))
    return g.scaled(g.reshape(down, 1, down.tokens, across.tokens, channels), 1 / 4)


def adding_features(control: int, places: tuple[FeaturePlace, ...]) -> Rewrite:
    """A rewrite of the UNet that adds the inputs `residual_name(control, index)`, times `gain_name(control)`."""
    gain, indices = Builder().gain(gain_name(control)), {place.tap: index for index, place in enumerate(places)}

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name != FEATURE or tap.number not in indices:
            return x
        return g.add_scaled(x, g.input(residual_name(control, indices[tap.number]), *x.shape, rate=Rate.JOB), gain=gain)

    return rewrite
