"""FLUX 3's transformer: text, picture and references each pass blocks of their own, and then one stack together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.flux import F16_STREAM_SCALE, Blocks, FluxConfig, Modulation
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import (
    REFERENCE_ROTATIONS,
    REFERENCE_TOKENS,
    ROTATIONS,
    Rotary,
    after_block,
    embedder,
    only,
    rotary_attention,
    swiglu,
)

TEXT, PICTURE, REFERENCES = STREAMS = "txt", "image", "image_cond"


@dataclass(frozen=True)
class Flux3Config(FluxConfig):
    """The defaults are those of the distilled klein."""

    hidden_width: int = 9216
    double_blocks: int = 0
    single_blocks: int = 28
    in_channels: int = 128
    out_channels: int = 128
    context_width: int = 20480
    pooled_width: int = 0
    embeds_guidance: bool = False
    second_design: bool = True
    rotary: Rotary = Rotary((32, 32, 32, 32), 10000.0)  # noqa: RUF009 (it is frozen)
    early_blocks: int = 5  # of each stream
    embeds_target: bool = True  # whether it is told the timestep at which the step ends


def flux3(
    config: Flux3Config,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    references: int = 0,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """As `flux`, with so many tokens of reference pictures.

    Text and references are modulated at time 0, so their own blocks run once unless the model `embeds_target`.
    """
    g, rows, scale = Builder(rewrites=rewrites), images * (1 + paired), F16_STREAM_SCALE if f16 else 1.0

    def embedded(layers: str, name: str, count: int, rate: Rate) -> Value:
        given = g.input(name, count, config.time_width, rate=rate)
        return embedder(g / layers, given, config.width, config.width, bias=False)

    time, still = embedded("time_in", "time", images, Rate.TIMESTEP), embedded("time_in", "no_time", images, Rate.JOB)
    if config.embeds_target:
        target = embedded("target_in", "target", images, Rate.TIMESTEP)
        time, still = g.add(time, target), g.add(still, target)
    time, still = g.silu(time), g.silu(still)
    by_row = {TEXT: still, PICTURE: time, REFERENCES: still}
    blocks = {name: Blocks(config, g.repeat(vector) if paired else vector, scale) for name, vector in by_row.items()}

    def early(name: str, own: Blocks, layer: str, given: Value) -> Value:
        x, mods = own.embedded(g, layer, given), own.modulations(g / f"early.{name}", 1)
        rotations = g.table(f"{name}_rotations", 1, x.tokens, config.head_size, rate=Rate.JOB)
        for index in range(config.early_blocks):
            (x,) = _block(g / f"early.{name}.{index}", own, [x], mods, rotations)
        return g.repeat(x) if x.images < rows else x  # pictures have not seen the prompt so far

    context = g.input("context", rows, text_tokens, config.context_width, rate=Rate.PROMPT)
    latent = g.input("latent", images, tokens, config.in_channels)
    xs = [early(TEXT, blocks[TEXT], "txt_in", context), early(PICTURE, Blocks(config, time, scale), "img_in", latent)]
    if references:
        given = g.input(REFERENCE_TOKENS, images, references, config.in_channels, rate=Rate.JOB)
        xs.append(early(REFERENCES, Blocks(config, still, scale), "cond_in", given))

    mods = [blocks[name].modulations(g / f"single.{name}", 1)[0] for name in STREAMS[: len(xs)]]
    table = REFERENCE_ROTATIONS if references else ROTATIONS
    rotations = g.table(table, 1, text_tokens + tokens + references, config.head_size, rate=Rate.JOB)
    for index in range(config.single_blocks):
        kept = STREAMS.index(PICTURE) if index == config.single_blocks - 1 else None
        before, xs = xs[1], _block(g / f"single_blocks.{index}", blocks[PICTURE], xs, mods, rotations, kept)
        after_block(g, index, before, xs[kept is None], range(tokens))
    return g.graph(prediction=blocks[PICTURE].final(g / "final_layer", g.tap(LAST_BLOCK, xs[0])))


def _block(
    g: Builder,
    blocks: Blocks,
    xs: Sequence[Value],
    mods: Sequence[Modulation],
    rotations: Value,
    kept: int | None = None,
) -> list[Value]:
    """The streams share the weights, and each has its modulation. With `kept`, the others are only keys and values."""
    h = reduce(g.join_tokens, (blocks.modulated(g, x, mod) for x, mod in zip(xs, mods, strict=True)))
    spans = [range(end - x.tokens, end) for x, end in zip(xs, accumulate(x.tokens for x in xs), strict=True)]
    asking = None if kept is None else spans[kept]
    attended = rotary_attention(g, *blocks.heads(g, h), rotations, asking)
    hidden = swiglu(g, only(g, h, asking), blocks.config.hidden_width)
    branches = [g.linear(name, y, h.channels, bias=False) for name, y in (("proj", attended), ("mlp_down", hidden))]
    if kept is not None or not xs[1:]:  # with one gate, each product can add its own branch
        return [reduce(lambda x, y: g.add_gated(x, y, mods[kept or 0].gate), branches, xs[kept or 0])]
    out = g.add(*branches)
    return [g.add_gated(x, only(g, out, span), mod.gate) for x, span, mod in zip(xs, spans, mods, strict=True)]
