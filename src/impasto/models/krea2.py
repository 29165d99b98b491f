"""Krea 2's transformer: one stream with gated attention, after blocks that fuse many of the text encoder's states."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import (
    ROTATIONS,
    TIME_WIDTH,
    Rotary,
    TransformerConfig,
    after_block,
    offset_norm,
    only,
    swiglu,
)

_F16_STREAM_SCALE = 1 / 16  # only RMS norms read the stream, so it can be kept well within float16's range


@dataclass(frozen=True)
class BlockSizes:
    width: int
    key_width: int
    hidden_width: int
    head_size: int


@dataclass(frozen=True)
class Krea2Config(TransformerConfig):
    main: BlockSizes = BlockSizes(6144, 1536, 16384, 128)
    text: BlockSizes = BlockSizes(2560, 2560, 6912, 128)
    blocks: int = 28
    state_blocks: int = 2  # which attend across the states of one token
    refiner_blocks: int = 2
    states: int = 12
    channels: int = 64  # of a token
    rotary: Rotary = Rotary((32, 48, 48), 1000.0)  # noqa: RUF009
    eps: float = 1e-5

    @property
    def head_size(self) -> int:
        return self.main.head_size

    @property
    def context_width(self) -> int:  # type: ignore[override]
        return self.states * self.text.width


def krea2(
    config: Krea2Config,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, channels] -> prediction [rows, tokens, channels].

    The inputs "one" and "minus_half" hold those numbers. Row n of "state_picks" is 1 at the state that channel n of the
    context comes from.
    """
    g, rows, width = Builder(rewrites=rewrites), images * (1 + paired), config.main.width
    one, stream_scale = g.input("one", rows, 1, rate=Rate.JOB), _F16_STREAM_SCALE if f16 else 1.0
    time = _mlp(g, "tmlp.0", "tmlp.2", g.input("time", rows, TIME_WIDTH, rate=Rate.TIMESTEP), width)
    shared = g.linear("tproj.1", g.activate(time, "gelu_tanh"), 6 * width)
    minus_half = g.input("minus_half", rows, width, rate=Rate.JOB)

    def modulated(norm: Builder, name: str, x: Value, scale: Value, shift: Value, *, halved: bool = False) -> Value:
        """The norm's gain and the halving go into the scale and the shift, which are far smaller than x."""
        scale = g.modulate(norm.learned_token(f"{name}.weight", one, width), scale, scale)
        if halved:
            scale, shift = g.add_scaled(minus_half, scale, 1 / 2), g.scaled(shift, 1 / 2)
        return g.modulate(g.normalise(x, config.eps * stream_scale**2, rms=True), scale, shift)

    image = g.scaled(g.linear("first", g.input("latent", images, tokens, config.channels), width), stream_scale)
    text = g.scaled(_text(g, config, rows, text_tokens), stream_scale)
    x = g.join_tokens(text, g.repeat(image) if paired else image)
    rotations = g.table(ROTATIONS, 1, x.tokens, config.head_size, rate=Rate.JOB)
    for index in range(config.blocks):
        block, before, picture = g / f"blocks.{index}", x, range(text_tokens, text_tokens + tokens)
        kept = picture if index == config.blocks - 1 else None
        mods = g.split(g.add(shared, block.learned_token("mod.lin.weight", one, 6 * width)), *[width] * 6)
        h = modulated(block, "prenorm", x, mods[0], mods[1], halved=True)
        h = _attention(block / "attn", h, config.main, config.eps, rotations, kept)
        x = g.add_gated(only(g, x, kept), h, g.scaled(mods[2], stream_scale))
        h = _feed_forward(block, modulated(block, "postnorm", x, *mods[3:5]), config.main)
        x = g.add_gated(x, h, g.scaled(mods[5], stream_scale))
        after_block(g, index, before, x, picture)
    x, last = g.tap(LAST_BLOCK, x), g / "last"
    mods = g.split(
        g.add(g.concat(time, time), last.learned_token("modulation.lin.weight", one, 2 * width)), width, width
    )
    return g.graph(prediction=last.linear("linear", modulated(last, "norm", x, *mods), config.channels))


def _text(root: Builder, config: Krea2Config, rows: int, tokens: int) -> Value:
    g, width = root / "txtfusion", config.text.width
    context = g.input("context", rows, tokens, config.context_width, rate=Rate.PROMPT)
    x = g.reshape(context, rows * tokens, config.states, width)
    for index in range(config.state_blocks):
        x = _text_block(g / f"layerwise_blocks.{index}", x, config)

    picks = g.input("state_picks", rows, config.context_width, config.states, rate=Rate.JOB)
    shares = g.reshape(g.linear("projector", picks, 1, bias=False), rows, config.context_width)
    states = g.split(g.reshape(x, *context.shape), *[width] * config.states)
    x = g.scaled(states[0], 0)
    for state, share in zip(states, g.split(shares, *[width] * config.states), strict=True):
        x = g.add_gated(x, state, share)

    for index in range(config.refiner_blocks):
        x = _text_block(g / f"refiner_blocks.{index}", x, config)
    return _mlp(root, "txtmlp.1", "txtmlp.3", offset_norm(root, "txtmlp.0", x, config.eps), config.main.width)


def _text_block(g: Builder, x: Value, config: Krea2Config) -> Value:
    half = g.scaled(offset_norm(g, "prenorm", x, config.eps), 1 / 2)
    x = g.add(x, _attention(g / "attn", half, config.text, config.eps))
    return g.add(x, _feed_forward(g, offset_norm(g, "postnorm", x, config.eps), config.text))


def _attention(
    g: Builder, x: Value, sizes: BlockSizes, eps: float, rotations: Value | None = None, asking: range | None = None
) -> Value:
    """x is half of the layer's input. The norms undo that in q and k, and the gating needs the rest halved."""

    def heads(name: str, width: int) -> Value:
        h = g.linear(f"w{name}", x, width, bias=False)
        h = offset_norm(g, f"qknorm.{name}norm", h, eps / 4, width // sizes.head_size)
        return g.rope(h, rotations) if rotations else h

    q, k, v = heads("q", sizes.width), heads("k", sizes.key_width), g.linear("wv", x, sizes.key_width, bias=False)
    attended = g.attention(only(g, q, asking), k, v, sizes.width // sizes.head_size)
    gate = g.linear("gate", only(g, x, asking), sizes.width, bias=False)
    return g.linear("wo", g.sigmoid_gated(gate, attended), sizes.width, bias=False)


def _feed_forward(g: Builder, x: Value, sizes: BlockSizes) -> Value:
    return g.linear("mlp_down", swiglu(g, x, sizes.hidden_width), sizes.width, bias=False)


def _mlp(g: Builder, first: str, second: str, x: Value, width: int) -> Value:
    return g.linear(second, g.activate(g.linear(first, x, width), "gelu_tanh"), width)
