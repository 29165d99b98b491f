"""The transformer of FLUX.1 and FLUX.2: blocks with two streams, for text and picture, then blocks with one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import (
    EMBEDDED,
    ROTATIONS,
    TIME_WIDTH,
    TOKENS,
    Rotary,
    TransformerConfig,
    after_block,
    embedder,
    normed_heads,
    only,
    rotary_attention,
    swiglu,
)

# The streams of trained models pass float16's range. Only layer norms read them, so they can be kept smaller.
F16_STREAM_SCALE = 1 / 16
# The taps at the picture after each double block, and at all tokens after each single one; of the last, the picture's.
# Near are the latent and, if the text's tokens lead, the context.
DOUBLE_BLOCK, SINGLE_BLOCK = "double block", "single block"


@dataclass(frozen=True)
class FluxConfig(TransformerConfig):
    """The defaults are FLUX.1 dev's."""

    width: int = 3072
    hidden_width: int = 12288
    double_blocks: int = 19
    single_blocks: int = 38
    in_channels: int = 64  # of a token
    out_channels: int = 64
    context_width: int = 4096
    pooled_width: int = 768  # 0 for a model that takes no pooled prompt
    time_width: int = TIME_WIDTH
    embeds_guidance: bool = True
    second_design: bool = False  # FLUX.2's: SwiGLU, no biases, and modulations that all blocks of a kind share
    rotary: Rotary = Rotary((16, 56, 56), 10000.0)  # noqa: RUF009 (it is frozen)
    eps: float = 1e-6


class Modulation(NamedTuple):
    shift: Value
    scale: Value
    gate: Value


def flux(
    config: FluxConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, in] -> prediction [rows, tokens, out]. With `paired`, each image has two rows."""
    g, rows = Builder(rewrites=rewrites), images * (1 + paired)
    blocks = Blocks(config, g.silu(modulating_vector(g, config, rows)), F16_STREAM_SCALE if f16 else 1.0)
    shared = {name: blocks.modulations(g / name, count) for name, count in (("txt", 2), ("img", 2), ("single", 1))}

    def modulations(block: Builder, kind: str, index: int) -> list[Modulation]:
        return shared[kind] if config.second_design else blocks.modulations(block, len(shared[kind]))

    x = both_stacks(g, blocks, modulations, images, tokens, text_tokens, paired=paired)
    return g.graph(prediction=blocks.final(g / "final_layer", x))


def both_stacks(
    g: Builder,
    blocks: "Blocks",
    modulations: Callable[[Builder, str, int], Sequence[Modulation]],
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool,
) -> Value:
    """The picture's tokens after the last block. `modulations` gets a block, "txt", "img" or "single", and an index."""
    config, rows = blocks.config, images * (1 + paired)
    context = g.input("context", rows, text_tokens, config.context_width, rate=Rate.PROMPT)
    text = blocks.embedded(g, "txt_in", context)
    latent = g.input("latent", images, tokens, config.in_channels)
    image = blocks.embedded(g, "img_in", g.tap(TOKENS, latent), EMBEDDED)
    image = g.repeat(image) if paired else image
    rotations = g.tap(ROTATIONS, g.table(ROTATIONS, 1, text_tokens + image.tokens, config.head_size, rate=Rate.JOB))
    for index in range(config.double_blocks):
        streams = {name: g / f"double_blocks.{index}.{name}" for name in ("txt", "img")}
        own = [modulations(block, name, index) for name, block in streams.items()]
        text, after = blocks.double(list(streams.values()), (text, image), own, rotations)
        after_block(g, index, image, after, range(tokens))
        image = g.tap(DOUBLE_BLOCK, after, index, near=(latent,))
    x, picture = g.join_tokens(text, image), range(text_tokens, text_tokens + tokens)
    for index in range(config.single_blocks):
        block = g / f"single_blocks.{index}"
        kept = picture if index == config.single_blocks - 1 else None
        x = blocks.single(block, x, modulations(block, "single", index)[0], rotations, kept)
        x = g.tap(SINGLE_BLOCK, x, index, near=(latent, context))
    return g.tap(LAST_BLOCK, x if config.single_blocks else only(g, x, picture))


def modulating_vector(g: Builder, config: FluxConfig, rows: int) -> Value:
    """What every modulation is made from."""

    def embedded(name: str, width: int, rate: Rate) -> Value:
        given = g.input(name, rows, width, rate=rate)
        return embedder(g / f"{name}_in", given, config.width, config.width, bias=not config.second_design)

    vector = embedded("time", config.time_width, Rate.TIMESTEP)
    if config.embeds_guidance:
        vector = g.add(vector, embedded("guidance", config.time_width, Rate.JOB))
    return g.add(vector, embedded("vector", config.pooled_width, Rate.PROMPT)) if config.pooled_width else vector


@dataclass(frozen=True)
class Blocks:
    """FLUX's blocks and their parts, which its relatives share."""

    config: FluxConfig
    vector: Value  # activated already
    stream_scale: float

    def embedded(self, g: Builder, name: str, x: Value, tap: str | None = None) -> Value:
        x = self._linear(g, name, x, self.config.width)
        return g.scaled(g.tap(tap, x) if tap else x, self.stream_scale)

    def modulations(self, g: Builder, count: int) -> list[Modulation]:
        width = self.config.width
        return self.grouped(g, g.split(self._linear(g, "mod", self.vector, 3 * count * width), *[width] * (3 * count)))

    def grouped(self, g: Builder, parts: Sequence[Value]) -> list[Modulation]:
        """Each three vectors are a shift, a scale and a gate."""
        triples = zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
        return [Modulation(shift, scale, g.scaled(gate, self.stream_scale)) for shift, scale, gate in triples]

    def double(
        self, gs: Sequence[Builder], xs: Sequence[Value], mods: Sequence[Sequence[Modulation]], rotations: Value
    ) -> list[Value]:
        """Each sequence holds the text's entry and then those of the pictures."""
        heads = [self.heads(g, self.modulated(g, x, mod[0])) for g, x, mod in zip(gs, xs, mods, strict=True)]
        q, k, v = (reduce(gs[1].join_tokens, parts) for parts in zip(*heads, strict=True))
        attended, results = rotary_attention(gs[1], q, k, v, rotations), []
        starts = accumulate((x.tokens for x in xs[:-1]), initial=0)
        for g, x, (first, second), start in zip(gs, xs, mods, starts, strict=True):
            x = self.add_attended(g, x, g.slice_tokens(attended, start, x.tokens), first)
            results.append(self.feed_forward(g, x, second))
        return results

    def add_attended(self, g: Builder, x: Value, attended: Value, mod: Modulation) -> Value:
        return g.add_gated(x, self._linear(g, "proj", attended, x.channels), mod.gate)

    def feed_forward(self, g: Builder, x: Value, mod: Modulation) -> Value:
        hidden = self._hidden(g, self.modulated(g, x, mod))
        return g.add_gated(x, self._linear(g, "mlp_down", hidden, x.channels), mod.gate)

    def single(self, g: Builder, x: Value, mod: Modulation, rotations: Value, kept: range | None) -> Value:
        """With `kept`, the other tokens only serve as keys and values, and the result leaves them out."""
        h = self.modulated(g, x, mod)
        both = g.concat(rotary_attention(g, *self.heads(g, h), rotations, kept), self._hidden(g, only(g, h, kept)))
        return g.add_gated(only(g, x, kept), self._linear(g, "proj", both, x.channels), mod.gate)

    def final(self, g: Builder, x: Value) -> Value:
        return self._linear(g, "linear", self.shifted(g, x), self.config.out_channels)

    def shifted(self, g: Builder, x: Value) -> Value:
        """x normalised and modulated with no gate, as before the last layer."""
        shift, scale = (self._linear(g, name, self.vector, x.channels) for name in ("shift", "scale"))
        return g.modulate(self.normalised(g, x), scale, shift)

    def modulated(self, g: Builder, x: Value, mod: Modulation) -> Value:
        return g.modulate(self.normalised(g, x), mod.scale, mod.shift)

    def normalised(self, g: Builder, x: Value) -> Value:
        return g.normalise(x, self.config.eps * self.stream_scale**2)

    def heads(self, g: Builder, x: Value) -> tuple[Value, Value, Value]:
        heads = x.channels // self.config.head_size
        return normed_heads(g, x, heads, self.config.eps, bias=not self.config.second_design)

    def _hidden(self, g: Builder, x: Value) -> Value:
        if self.config.second_design:
            return swiglu(g, x, self.config.hidden_width)
        return g.activate(g.linear("mlp_up", x, self.config.hidden_width), "gelu_tanh")

    def _linear(self, g: Builder, name: str, x: Value, channels: int) -> Value:
        return g.linear(name, x, channels, bias=not self.config.second_design)
