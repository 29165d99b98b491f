"""Qwen-Image 2.1's transformer. Text and references come first and never see the picture, so no step repeats them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import (
    REFERENCE_ROTATIONS,
    REFERENCE_TOKENS,
    ROTATIONS,
    TIME_WIDTH,
    Rotary,
    TransformerConfig,
    after_block,
    embedder,
    normed_heads,
    offset_norm,
    swiglu,
)

_F16_STREAM_SCALE = 1 / 16  # only layer norms read the streams, so they can be kept well within float16's range


@dataclass(frozen=True)
class QwenImage21Config(TransformerConfig):
    width: int = 4096
    hidden_width: int = 12288
    blocks: int = 32
    channels: int = 64
    context_width: int = 4096
    rotary: Rotary = Rotary((16, 56, 56), 10000.0)  # noqa: RUF009 (it is frozen)
    eps: float = 1e-6


def table_names(*, references: bool) -> tuple[str, str]:
    """The inputs that hold the rotations of the prefix, and those of the picture."""
    name = REFERENCE_ROTATIONS if references else ROTATIONS
    return f"prefix_{name}", name


def qwen_image21(
    config: QwenImage21Config,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    references: Sequence[range] = (),
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, channels] -> prediction [rows, tokens, channels].

    `references` are where those pictures' tokens lie in the prefix, whose other tokens are the text's.
    """
    g, rows, width = Builder(rewrites=rewrites), images * (1 + paired), config.width
    stream_scale, heads = _F16_STREAM_SCALE if f16 else 1.0, width // config.head_size

    def embedded(name: str, count: int, rate: Rate) -> Value:
        x = g.scaled(
            g.linear("img_in", g.input(name, images, count, config.channels, rate=rate), width, bias=False),
            stream_scale,
        )
        return g.repeat(x) if paired else x

    def vector(name: str, rate: Rate) -> Value:
        return g.silu(embedder(g / "time_in", g.input(name, rows, TIME_WIDTH, rate=rate), width, width, bias=False))

    def modulations(of: Value) -> list[Value]:
        """A scale and a gate for attention, and then for the feed-forward."""
        parts = g.split(g.linear("modulation.1", of, 4 * width, bias=False), *[width] * 4)
        return [g.scaled(g.activate(part, "tanh"), stream_scale) if n % 2 else part for n, part in enumerate(parts)]

    def modulated(x: Value, scale: Value) -> Value:
        return g.modulate(g.normalise(x, config.eps * stream_scale**2), scale)

    def rotated(block: Builder, x: Value, mods: Sequence[Value], rotations: Value) -> tuple[Value, Value, Value]:
        q, k, v = normed_heads(block, modulated(x, mods[0]), heads, config.eps, bias=False)
        return g.rope(q, rotations), g.rope(k, rotations), v

    def finished(block: Builder, x: Value, attended: Value, mods: Sequence[Value]) -> Value:
        x = g.add_gated(x, block.linear("proj", attended, width, bias=False), mods[1])
        hidden = swiglu(block, modulated(x, mods[2]), config.hidden_width)
        return g.add_gated(x, block.linear("mlp_down", hidden, width, bias=False), mods[3])

    prefix = g.scaled(_text(g / "txt_in", config, rows, text_tokens), stream_scale)
    if references:
        prefix = _spliced(g, prefix, embedded(REFERENCE_TOKENS, sum(map(len, references)), Rate.JOB), references)
    x, time = embedded("latent", tokens, Rate.STEP), vector("time", Rate.TIMESTEP)
    at_zero, now = modulations(vector("time_zero", Rate.JOB)), modulations(time)
    prefix_table, table = (
        g.table(name, 1, each.tokens, config.head_size, rate=Rate.JOB)
        for name, each in zip(table_names(references=bool(references)), (prefix, x), strict=True)
    )
    for index in range(config.blocks):
        block = g / f"blocks.{index}"
        asking, keys, values = rotated(block, prefix, at_zero, prefix_table)
        prefix = finished(block, prefix, _prefix_attention(block, asking, keys, values, heads, references), at_zero)
        if references:  # views would keep so many tokens' queries through all steps too
            keys, values = g.copy(keys), g.copy(values)
        q, k, v = rotated(block, x, now, table)
        after = finished(block, x, block.attention(q, g.join_tokens(keys, k), g.join_tokens(values, v), heads), now)
        after_block(g, index, x, after, range(tokens))
        x = after
    x = modulated(g.tap(LAST_BLOCK, x), g.linear("norm_out.linear", g.copy(time), width, bias=False))
    return g.graph(prediction=g.linear("proj_out", x, config.channels, bias=False))


def _text(g: Builder, config: QwenImage21Config, rows: int, tokens: int) -> Value:
    x = offset_norm(
        g, "text_norm", g.input("context", rows, tokens, config.context_width, rate=Rate.PROMPT), config.eps
    )
    x = g.activate(g.linear("in_layer", x, config.width, bias=False), "gelu_tanh")
    return g.linear("out_layer", x, config.width, bias=False)


def _spliced(g: Builder, text: Value, pictures: Value, spans: Sequence[range]) -> Value:
    runs, used, done = [], 0, 0  # the pictures' tokens so far, and all tokens so far
    for span in spans:
        runs += [g.slice_tokens(text, done - used, span.start - done), g.slice_tokens(pictures, used, len(span))]
        used, done = used + len(span), span.stop
    return reduce(g.join_tokens, [*runs, g.slice_tokens(text, done - used, text.tokens - (done - used))])


def _prefix_attention(g: Builder, q: Value, k: Value, v: Value, heads: int, spans: Sequence[range]) -> Value:
    """Attention is causal, except that a picture's tokens see all of their picture."""
    causal, runs, done = g.attention(q, k, v, heads, causal=True), list[Value](), 0
    for span in spans:
        keys, values = (g.slice_tokens(each, 0, span.stop) for each in (k, v))
        own = g.attention(g.slice_tokens(q, span.start, len(span)), keys, values, heads)
        runs, done = [*runs, g.slice_tokens(causal, done, span.start - done), own], span.stop
    return reduce(g.join_tokens, [*runs, g.slice_tokens(causal, done, q.tokens - done)]) if spans else causal
