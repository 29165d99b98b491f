"""FreeU (Si et al. 2023): in the UNet's two smallest levels, a stronger backbone and skips with weaker low frequencies.

The paper's Fourier filter scales only four frequencies, so it is a projection on eight waves. Attention with keys or
queries of zero is a weighted mean whose weights are a table, so two of those do it, and no back end needs an FFT.
"""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Rate, Value
from impasto.models.unet import BACKBONE, JOINED_SKIP
from impasto.tensors.stored import Floats

_WAVES = 8  # a sine and a cosine of each of the frequencies 0 and 1 along both axes; the first is all zeros
_LEAST_WEIGHT = 1e-20


class FreeUScales(NamedTuple):
    """The backbone's and the skips' factors, in the smallest level and in the next."""

    b1: float
    b2: float
    s1: float
    s2: float


def freeing(version: int, by_width: bool) -> Rewrite:
    """A rewrite of the UNet, whose inputs come from `freeu_inputs`.

    The second version strengthens each pixel of the backbone by its level. diffusers picks the joins by their place.
    `by_width` picks those whose backbone is four times and twice as wide as the first layer, as ComfyUI and Forge do.
    """
    vector = cache(lambda name, *shape: Builder().input(name, *shape, rate=Rate.JOB))
    table = cache(lambda name, *shape: Builder().table(name, *shape, rate=Rate.JOB))
    gain = cache(Builder().gain)

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name not in (BACKBONE, JOINED_SKIP):
            return x
        backbone, first = (each.channels for each in tap.near)
        stages, mark = ((4 * first, 2 * first), backbone) if by_width else ((0, 1), tap.number)
        if mark not in stages:
            return x
        stage, (rows, height, width, channels) = stages.index(mark), x.shape
        if tap.name == BACKBONE:
            more = vector(f"freeu backbone {stage} {channels}", rows, channels)
            return g.add_gated(x, g.emphasis(x), more) if version == 2 else g.modulate(x, more)
        zeros, heads = vector(f"freeu zeros {channels}", rows, _WAVES, channels), channels // math.gcd(channels, 64)
        means = g.attention(zeros, x, x, heads, bias=table(f"freeu gather {height} {width}", 1, 1, _WAVES, x.tokens))
        signed = g.join_tokens(means, g.scaled(means, -1))
        spread = table(f"freeu spread {height} {width}", 1, 1, x.tokens, 2 * _WAVES)
        low = g.attention(x, g.join_tokens(zeros, zeros), signed, heads, bias=spread, cross=True)
        return g.add_scaled(x, low, gain=gain(f"freeu gain {height} {width} {stage}"))

    return rewrite


def freeu_inputs(ports: Mapping[str, Value], scales: FreeUScales) -> dict[str, Floats]:
    """What to write into those of the UNet's `ports` that the rewrite added. Each is broadcast to its port."""
    inputs: dict[str, Floats] = {}
    for name in ports:
        match [int(word) if word.isdecimal() else word for word in name.split()]:
            case ["freeu", "backbone", int(stage), int(channels)]:
                inputs[name] = np.where(np.arange(channels) < channels // 2, scales[stage] - 1, 0).astype(np.float32)
            case ["freeu", "zeros", _]:
                inputs[name] = np.zeros(1, np.float32)
            case ["freeu", "gather", int(height), int(width)]:
                inputs[name] = _tables(height, width)[0]
            case ["freeu", "spread", int(height), int(width)]:
                inputs[name] = _tables(height, width)[1]
            case ["freeu", "gain", int(height), int(width), int(stage)]:
                inputs[name] = np.full(1, (scales[2 + stage] - 1) * _tables(height, width)[2], np.float32)
    return inputs


@lru_cache(8)
def _tables(height: int, width: int) -> tuple[Floats, Floats, float]:
    """The logarithms of both means' weights, and the factor that makes the second mean the projection."""
    down, across = np.meshgrid(np.arange(height) / height, np.arange(width) / width, indexing="ij")
    phases = math.tau * np.stack([0 * down, down, across, down + across], -1).reshape(-1, 4)
    distinct = np.array([True, height > 1, width > 1, min(height, width) > 1])  # a side of 1 has only frequency 0
    waves = np.concatenate([np.sin(phases) * distinct, np.cos(phases) * distinct], axis=1)
    # Weights cannot be negative, so each wave is lifted by 1, and the plain mean is taken off again afterwards.
    gather = (1 + waves).T
    spread = waves * gather.mean(axis=1)
    spread[:, 0] -= waves.sum(axis=1)
    # A negative weight goes to the mean's negation. Equal weights on both cancel, and give all pixels one total.
    totals = np.abs(spread).sum(axis=1, keepdims=True)
    both = np.concatenate([spread, -spread], axis=1).clip(0) + (totals.max() - totals) / (2 * _WAVES)
    first, second = (np.log(each.clip(_LEAST_WEIGHT)).astype(np.float32) for each in (gather, both))
    return first, second, float(totals.max())
