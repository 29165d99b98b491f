"""Qwen-Image's transformer: FLUX's blocks with two streams, and none with one."""

from collections.abc import Sequence
from dataclasses import replace

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.flux import Blocks, FluxConfig
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import ROTATIONS, TOKENS, after_block, embedder, only


def qwen_image(
    config: FluxConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    still_references: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, in] -> prediction [rows, tokens, out].

    With `still_references`, the tokens that join at the tap are modulated at time 0, as a stream of their own.
    """
    g, rows = Builder(rewrites=rewrites), images * (1 + paired)

    def at_time(name: str, rate: Rate) -> Blocks:
        time = g.input(name, rows, config.time_width, rate=rate)
        return Blocks(config, g.silu(embedder(g / "time_in", time, config.width, config.width)), 1.0)

    def embedded(x: Value) -> Value:
        x = blocks.embedded(g, "img_in", x)
        return g.repeat(x) if paired else x

    # The picture's modulations are stacked by themselves, so that those at time 0 read the same packed weights.
    blocks = at_time("time", Rate.TIMESTEP)
    of_text = replace(blocks, vector=g.copy(blocks.vector))
    context = g.input("context", rows, text_tokens, config.context_width, rate=Rate.PROMPT)
    joined = g.tap(TOKENS, g.input("latent", images, tokens, config.in_channels))
    streams, xs = [("txt", of_text), ("img", blocks)], [blocks.embedded(g, "txt_in", g.rms_norm("txt_norm", context))]
    if still_references and joined.tokens > tokens:
        streams.append(("img", at_time("time_zero", Rate.JOB)))
        xs += [embedded(only(g, joined, run)) for run in (range(tokens), range(tokens, joined.tokens))]
    else:
        xs.append(embedded(joined))
    rotations = g.tap(ROTATIONS, g.table(ROTATIONS, 1, text_tokens + joined.tokens, config.head_size, rate=Rate.JOB))
    for index in range(config.double_blocks):
        gs = [g / f"double_blocks.{index}.{name}" for name, _ in streams]
        mods = [own.modulations(block, 2) for block, (_, own) in zip(gs, streams, strict=True)]
        before, xs = xs[1], blocks.double(gs, xs, mods, rotations)
        after_block(g, index, before, xs[1], range(tokens))
    picture = only(g, xs[1], range(tokens) if xs[1].tokens > tokens else None)
    return g.graph(prediction=of_text.final(g / "final_layer", g.tap(LAST_BLOCK, picture)))
