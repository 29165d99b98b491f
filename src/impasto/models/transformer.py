"""What the diffusion transformers share: their taps, rotary positions and the parts of a block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.builder import Builder
from impasto.graph.values import Value
from impasto.models.step_cache import FIRST_BLOCK

# The taps: the picture's tokens before and after they are embedded, and the table of every token's rotations.
TOKENS, EMBEDDED, ROTATIONS = "tokens", "embedded", "rotations"
# The inputs of a job with reference pictures: their tokens, and the table that takes the place of ROTATIONS.
REFERENCE_TOKENS, REFERENCE_ROTATIONS = "reference_tokens", "reference_rotations"
PATCH = 2  # a token is this many latent cells square
TIME_WIDTH = 256

Positions = NDArray[Any]  # [tokens, axes]; whole numbers in most families


@dataclass(frozen=True)
class Rotary:
    """Rotary positions in several axes, each of which turns its own run of a head's channels."""

    axes: tuple[int, ...]  # the channels of each
    theta: float

    def table(self, positions: Positions) -> NDArray[np.float32]:
        """[tokens, head size]: a cosine and a sine for each pair of channels."""
        runs = []
        for places, channels in zip(positions.T, self.axes, strict=True):
            distinct, index = np.unique(places, return_inverse=True)
            angles = np.outer(distinct, self.theta ** -(np.arange(0, channels, 2) / channels))
            runs.append(np.stack([np.cos(angles), np.sin(angles)], -1, dtype=np.float32).reshape(-1, channels)[index])
        return np.concatenate(runs, axis=1)


class TransformerConfig:
    """What the config of every diffusion transformer has. Each is a frozen dataclass, with its own defaults."""

    context_width: int
    rotary: Rotary
    eps: float

    @property
    def head_size(self) -> int:
        return sum(self.rotary.axes)


def grid_positions(*axes: int | Sequence[int]) -> Positions:
    """Every combination of the axes' places, with the last axis running fastest."""
    return np.stack(np.meshgrid(*map(np.asarray, axes), indexing="ij"), -1).reshape(-1, len(axes))


def centred(count: int) -> range:
    return range(count // 2 - count, count // 2)


def embedder(g: Builder, x: Value, hidden: int, channels: int, *, bias: bool = True) -> Value:
    """The two layers that turn a timestep, a guidance scale or a pooled prompt into a vector."""
    return g.linear("out_layer", g.silu(g.linear("in_layer", x, hidden, bias=bias)), channels, bias=bias)


def offset_norm(g: Builder, name: str, x: Value, eps: float, heads: int = 1) -> Value:
    """An RMS norm whose file holds the gain less one."""
    return g.add(g.normalise(x, eps, rms=True, heads=heads), g.rms_norm(name, x, eps, heads=heads))


def normed_heads(g: Builder, x: Value, heads: int, eps: float, *, bias: bool) -> tuple[Value, Value, Value]:
    """q, k and v of x, with an RMS norm of each head of the first two."""
    q, k, v = (g.linear(name, x, x.channels, bias=bias) for name in "qkv")
    return g.rms_norm("q_norm", q, eps, heads=heads), g.rms_norm("k_norm", k, eps, heads=heads), v


def rotary_attention(g: Builder, q: Value, k: Value, v: Value, rotations: Value, asking: range | None = None) -> Value:
    """The result for the tokens in `asking`, or for all."""
    q = only(g, g.rope(q, rotations), asking)
    return g.attention(q, g.rope(k, rotations), v, q.channels // rotations.channels)


def only(g: Builder, x: Value, tokens: range | None) -> Value:
    return g.slice_tokens(x, tokens.start, len(tokens)) if tokens else x


def after_block(g: Builder, index: int, before: Value, after: Value, picture: range) -> None:
    """Mark the first block for the step cache. `picture` are its tokens in a stream that holds others too."""
    if index == 0:
        before, after = (only(g, x, picture if x.tokens > len(picture) else None) for x in (before, after))
        g.tap(FIRST_BLOCK, after, near=(before,))


def swiglu(g: Builder, x: Value, channels: int, scale: float = 1.0) -> Value:
    """The hidden half of a gated feed-forward, times `scale`, which acts before the product can overflow."""
    gate, up = (g.linear(name, x, channels, bias=False) for name in ("mlp_gate", "mlp_up"))
    return g.gated(gate, "silu", g.scaled(up, scale))
