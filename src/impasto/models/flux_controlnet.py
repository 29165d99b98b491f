"""FLUX.1's ControlNet, as InstantX and Shakker Labs make it: a few blocks that also read a picture's latent."""

from dataclasses import dataclass
from functools import cache

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value, ceil_div
from impasto.models.controlnet import gain_name, residual_name
from impasto.models.flux import DOUBLE_BLOCK, F16_STREAM_SCALE, SINGLE_BLOCK, Blocks, FluxConfig, modulating_vector
from impasto.models.transformer import only

MODE_TABLE = "controlnet_mode_embedder.weight"  # of a union ControlNet; the host reads one row
CONTROL_ROTATIONS = "control_rotations"


@dataclass(frozen=True)
class FluxControlConfig:
    blocks: FluxConfig
    tasks: int = 0  # of a union ControlNet: the kinds of hint that it can be told of


def flux_controlnet(
    config: FluxControlConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    control: int = 0,
) -> Graph:
    """Takes `flux`'s inputs and hint, which is like the latent, and gives a residual for each block.

    A union one also takes task, a row of MODE_TABLE, which goes before the text. With `f16`, the input "one" is 1.
    """
    g, own, rows = Builder(), config.blocks, images * (1 + paired)
    blocks = Blocks(own, g.silu(modulating_vector(g, own, rows)), F16_STREAM_SCALE if f16 else 1.0)
    text = blocks.embedded(g, "txt_in", g.input("context", rows, text_tokens, own.context_width, rate=Rate.PROMPT))
    if config.tasks:
        text = g.join_tokens(g.scaled(g.input("task", rows, 1, own.width, rate=Rate.JOB), blocks.stream_scale), text)
    hint = g.linear("controlnet_x_embedder", g.input("hint", images, tokens, own.in_channels, rate=Rate.JOB), own.width)
    image = g.add(hint, g.linear("img_in", g.input("latent", images, tokens, own.in_channels), own.width))
    image = g.scaled(image, blocks.stream_scale)
    image, results = g.repeat(image) if paired else image, {}
    rotations = g.table(CONTROL_ROTATIONS, 1, text.tokens + tokens, own.head_size, rate=Rate.JOB)
    for index in range(own.double_blocks):
        streams = [g / f"double_blocks.{index}.{name}" for name in ("txt", "img")]
        text, image = blocks.double(
            streams, (text, image), [blocks.modulations(each, 2) for each in streams], rotations
        )
        results[f"controlnet_blocks.{index}"] = image
    x, picture = g.join_tokens(text, image), range(text.tokens, text.tokens + tokens)
    for index in range(own.single_blocks):
        block, is_last = g / f"single_blocks.{index}", index == own.single_blocks - 1
        x = blocks.single(block, x, blocks.modulations(block, 1)[0], rotations, picture if is_last else None)
        results[f"controlnet_single_blocks.{index}"] = only(g, x, None if is_last else picture)
    one = g.input("one", rows, 1, rate=Rate.JOB)

    def residual(layer: str, x: Value) -> Value:
        """The bias has to shrink with the stream."""
        if not f16:
            return g.linear(layer, x, x.channels)
        bias = g.scaled(g.learned_token(f"{layer}.bias", one, x.channels), blocks.stream_scale)
        return g.add_image_bias(g.linear(layer, x, x.channels, bias=False), bias)

    return g.graph(**{residual_name(control, index): residual(*each) for index, each in enumerate(results.items())})


def adding_block_residuals(control: int, own: FluxConfig, model: FluxConfig) -> Rewrite:
    """A rewrite of FLUX.1 that adds each residual, times `gain_name(control)`, after an equal run of its blocks."""
    gain = Builder().gain(gain_name(control))
    given = cache(lambda index, *shape: Builder().input(residual_name(control, index), *shape))
    widened: dict[tuple[int, int], Value] = {}

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name == DOUBLE_BLOCK:
            index = tap.number // ceil_div(model.double_blocks, own.double_blocks)
        elif tap.name == SINGLE_BLOCK and own.single_blocks:
            index = own.double_blocks + tap.number // ceil_div(model.single_blocks, own.single_blocks)
        else:
            return x
        latent, *text = tap.near
        if (index, x.tokens) not in widened:  # the text's and the reference pictures' tokens get zeros
            y = given(index, x.images, latent.tokens, x.channels)
            if text and x.tokens > y.tokens:
                y = g.join_tokens(g.scaled(g.slice_tokens(x, 0, text[0].tokens), 0), y)
            if x.tokens > y.tokens:
                y = g.join_tokens(y, g.scaled(g.slice_tokens(x, 0, x.tokens - y.tokens), 0))
            widened[index, x.tokens] = y
        return g.add_scaled(x, widened[index, x.tokens], gain=gain)

    return rewrite
