"""The VAEs of Wan's design, for one frame. Qwen-Image's is Wan 2.1's, and Qwen-Image 2.1's has Wan 2.2's shortcuts.

Layers have the names of Wan's own code. Of a causal filter in time, one frame meets only the last slice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.config import VaeConfig
from impasto.tensors.stored import Floats

ODD_ROWS = "odd_rows"  # an input, [images, height, width, 1], which is 1 in those rows and 0 in the others
FIXED = "fixed."  # how the names of the shortcuts' weights start. No file holds them: see `fixed_weight`
SHORTCUT_WIDTHS = (1, 2, 4, 8, 8)  # the levels' channels, in the only proportions for which the shortcuts are written

_EPS = 1e-12


@dataclass(frozen=True)
class QwenVaeConfig(VaeConfig):
    shortcuts: bool = False  # whether a branch without weights goes round each level
    mean: tuple[float, ...] = ()  # of each of the latent's channels
    deviation: tuple[float, ...] = ()


def qwen_decoder(config: QwenVaeConfig, images: int, height: int, width: int) -> Graph:
    """latent [images, height, width, c], in the VAE's own scale -> pixels [..., 3 or 4] in about -1..1."""
    root = Builder()
    g, levels = root / "decoder", (config.decoder_channels or config.channels)[::-1]
    x = root.linear(
        "conv2", root.input("latent", images, height, width, config.latent_channels), config.latent_channels
    )
    x = _middle(g / "middle", g.conv("conv1", x, levels[0]))
    for number, (channels, layers) in enumerate(zip(levels, _layers(g, "upsamples", config), strict=False)):
        before = x
        for _ in range(config.blocks + 1):
            x = _res_block(next(layers), x, channels)
        if number < len(levels) - 1:
            x = next(layers).conv("resample.1", _doubled(g, x), channels if config.shortcuts else channels // 2)
            if config.shortcuts:
                x = _with_up_shortcut(root / f"{FIXED}up.{number}", x, before, by_rows=number == len(levels) - 2)
    return g.graph(pixels=_head(g, x, config.pixel_channels))


def qwen_encoder(config: QwenVaeConfig, images: int, height: int, width: int) -> Graph:
    """pixels [images, height, width, 3 or 4] in -1..1 -> moments [..., 2c]: the mean, then the log variance."""
    root = Builder()
    g = root / "encoder"
    x = g.conv("conv1", root.input("pixels", images, height, width, config.pixel_channels), config.channels[0])
    for number, (channels, layers) in enumerate(zip(config.channels, _layers(g, "downsamples", config), strict=False)):
        shortcut, shrinks = x, number < len(config.channels) - 1
        if config.shortcuts and shrinks:
            shortcut = (root / f"{FIXED}down.{number}").conv("pool", x, channels, stride=2, pad=0)
        for _ in range(config.blocks):
            x = _res_block(next(layers), x, channels)
        if shrinks:
            x = next(layers).conv("resample.1", x, channels, stride=2, pad=0)
        if config.shortcuts:
            x = g.add(shortcut, x)
    x = _head(g, _middle(g / "middle", x), 2 * config.latent_channels)
    return g.graph(moments=root.linear("conv1", x, x.channels))


def fixed_weight(name: str, shape: tuple[int, ...]) -> Floats:
    """The values of a weight whose name starts with FIXED."""
    weight, (layer, parameter) = np.zeros(shape, np.float32), name.split(".")[-2:]
    if layer == "ones":
        return weight + 1
    if parameter == "bias":
        return weight
    own = np.arange(min(shape[:2]))
    if layer == "pool":  # where channels double, the even ones average the empty frame before the first
        weight[own if shape[0] == shape[1] else 2 * own + 1, own, :2, :2] = 1 / 4
    else:
        weight[own, 2 * own], weight[own, 2 * own + 1] = {"even": (1, 0), "odd": (0, 1), "change": (-1, 1)}[layer]
    return weight


def odd_rows(value: Value) -> Floats:
    """What the input ODD_ROWS holds."""
    return np.zeros(value.shape, np.float32) + (np.arange(value.shape[1], dtype=np.float32) % 2)[:, None, None]


def _layers(g: Builder, name: str, config: QwenVaeConfig) -> Iterator[Iterator[Builder]]:
    """For each level, its layers in turn. Without shortcuts, all levels' layers are in one list."""

    def listed(path: str) -> Iterator[Builder]:
        return (g / f"{path}.{index}" for index in count())

    flat = listed(name)
    return (listed(f"{name}.{number}.{name}") if config.shortcuts else flat for number in count())


def _with_up_shortcut(g: Builder, x: Value, before: Value, *, by_rows: bool) -> Value:
    """Where channels halve, x gets the odd ones or, `by_rows`, the even ones in even rows and the odd in odd rows."""

    def picked(layer: str) -> Value:
        return _doubled(g, before if before.channels == x.channels else g.linear(layer, before, x.channels, bias=False))

    if not by_rows:
        return g.add(x, picked("odd"))
    odd = g.learned_token("ones.weight", g.input(ODD_ROWS, *x.shape[:-1], 1), x.channels)
    return g.add(g.add(x, g.multiply(picked("change"), odd)), picked("even"))


def _doubled(g: Builder, x: Value) -> Value:
    return g.upsample(x, 2 * x.shape[1], 2 * x.shape[2])


def _res_block(g: Builder, x: Value, channels: int) -> Value:
    shortcut = x if x.channels == channels else g.linear("shortcut", x, channels)
    h = g.conv("residual.2", g.silu(g.rms_norm("residual.0", x, _EPS)), channels)
    return g.add(shortcut, g.conv("residual.6", g.silu(g.rms_norm("residual.3", h, _EPS)), channels))


def _middle(g: Builder, x: Value) -> Value:
    x = _res_block(g / "0", x, width := x.channels)
    q, k, v = g.split(g.linear("1.to_qkv", g.rms_norm("1.norm", x, _EPS), 3 * width), width, width, width)
    return _res_block(g / "2", g.add(x, g.linear("1.proj", g.attention(q, k, v, 1), width)), width)


def _head(g: Builder, x: Value, channels: int) -> Value:
    return g.conv("head.2", g.silu(g.rms_norm("head.0", x, _EPS)), channels)
