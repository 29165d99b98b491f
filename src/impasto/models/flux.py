"""The transformer of FLUX.1 and FLUX.2: blocks with two streams, for text and picture, then blocks with one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.transformer import (
    EMBEDDED,
    ROTATIONS,
    TIME_WIDTH,
    TOKENS,
    Rotary,
    embedder,
    normed_heads,
    only,
    rotary_attention,
    swiglu,
)

# The streams of trained models pass float16's range. Only layer norms read them, so they can be kept smaller.
_F16_STREAM_SCALE = 1 / 16


@dataclass(frozen=True)
class FluxConfig:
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

    @property
    def head_size(self) -> int:
        return sum(self.rotary.axes)


class _Modulation(NamedTuple):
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
    blocks = _Blocks(config, g.silu(_vector(g, config, rows)), _F16_STREAM_SCALE if f16 else 1.0)
    context = g.input("context", rows, text_tokens, config.context_width, rate=Rate.PROMPT)
    text = blocks.embedded(g, "txt_in", context)
    image = blocks.embedded(g, "img_in", g.tap(TOKENS, g.input("latent", images, tokens, config.in_channels)), EMBEDDED)
    image = g.repeat(image) if paired else image
    rotations = g.tap(ROTATIONS, g.table(ROTATIONS, 1, text_tokens + image.tokens, config.head_size, rate=Rate.JOB))

    shared = {name: blocks.modulations(g / name, count) for name, count in (("txt", 2), ("img", 2), ("single", 1))}

    def modulations(block: Builder, kind: str) -> list[_Modulation]:
        return shared[kind] if config.second_design else blocks.modulations(block, len(shared[kind]))

    for index in range(config.double_blocks):
        streams = {name: g / f"double_blocks.{index}.{name}" for name in ("txt", "img")}
        own = [modulations(block, name) for name, block in streams.items()]
        text, image = blocks.double(list(streams.values()), (text, image), own, rotations)
    x, picture = g.join_tokens(text, image), range(text_tokens, text_tokens + tokens)
    for index in range(config.single_blocks):
        block = g / f"single_blocks.{index}"
        kept = picture if index == config.single_blocks - 1 else None
        x = blocks.single(block, x, modulations(block, "single")[0], rotations, kept)
    return g.graph(prediction=blocks.final(g / "final_layer", x if config.single_blocks else only(g, x, picture)))


def _vector(g: Builder, config: FluxConfig, rows: int) -> Value:
    """What every modulation is made from."""

    def embedded(name: str, width: int, rate: Rate) -> Value:
        given = g.input(name, rows, width, rate=rate)
        return embedder(g / f"{name}_in", given, config.width, config.width, bias=not config.second_design)

    vector = embedded("time", config.time_width, Rate.TIMESTEP)
    if config.embeds_guidance:
        vector = g.add(vector, embedded("guidance", config.time_width, Rate.JOB))
    return g.add(vector, embedded("vector", config.pooled_width, Rate.PROMPT)) if config.pooled_width else vector


@dataclass(frozen=True)
class _Blocks:
    config: FluxConfig
    vector: Value  # activated already
    stream_scale: float

    def embedded(self, g: Builder, name: str, x: Value, tap: str | None = None) -> Value:
        x = self._linear(g, name, x, self.config.width)
        return g.scaled(g.tap(tap, x) if tap else x, self.stream_scale)

    def modulations(self, g: Builder, count: int) -> list[_Modulation]:
        width = self.config.width
        parts = g.split(self._linear(g, "mod", self.vector, 3 * count * width), *[width] * (3 * count))
        triples = zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
        return [_Modulation(shift, scale, g.scaled(gate, self.stream_scale)) for shift, scale, gate in triples]

    def double(
        self, gs: Sequence[Builder], xs: Sequence[Value], mods: Sequence[Sequence[_Modulation]], rotations: Value
    ) -> list[Value]:
        """Each sequence holds the text's entry and then the picture's."""
        heads = [self._heads(g, self._modulated(g, x, mod[0])) for g, x, mod in zip(gs, xs, mods, strict=True)]
        q, k, v = (gs[1].join_tokens(*both) for both in zip(*heads, strict=True))
        attended, results = rotary_attention(gs[1], q, k, v, rotations), []
        for g, x, (first, second), start in zip(gs, xs, mods, (0, xs[0].tokens), strict=True):
            own = g.slice_tokens(attended, start, x.tokens)
            x = g.add_gated(x, self._linear(g, "proj", own, x.channels), first.gate)
            hidden = self._hidden(g, self._modulated(g, x, second))
            results.append(g.add_gated(x, self._linear(g, "mlp_down", hidden, x.channels), second.gate))
        return results

    def single(self, g: Builder, x: Value, mod: _Modulation, rotations: Value, kept: range | None) -> Value:
        """With `kept`, the other tokens only serve as keys and values, and the result leaves them out."""
        h = self._modulated(g, x, mod)
        both = g.concat(rotary_attention(g, *self._heads(g, h), rotations, kept), self._hidden(g, only(g, h, kept)))
        return g.add_gated(only(g, x, kept), self._linear(g, "proj", both, x.channels), mod.gate)

    def final(self, g: Builder, x: Value) -> Value:
        shift, scale = (self._linear(g, name, self.vector, x.channels) for name in ("shift", "scale"))
        return self._linear(g, "linear", g.modulate(self._normalised(g, x), scale, shift), self.config.out_channels)

    def _modulated(self, g: Builder, x: Value, mod: _Modulation) -> Value:
        return g.modulate(self._normalised(g, x), mod.scale, mod.shift)

    def _normalised(self, g: Builder, x: Value) -> Value:
        return g.normalise(x, self.config.eps * self.stream_scale**2)

    def _heads(self, g: Builder, x: Value) -> tuple[Value, Value, Value]:
        heads = x.channels // self.config.head_size
        return normed_heads(g, x, heads, self.config.eps, bias=not self.config.second_design)

    def _hidden(self, g: Builder, x: Value) -> Value:
        if self.config.second_design:
            return swiglu(g, x, self.config.hidden_width)
        return g.activate(g.linear("mlp_up", x, self.config.hidden_width), "gelu_tanh")

    def _linear(self, g: Builder, name: str, x: Value, channels: int) -> Value:
        return g.linear(name, x, channels, bias=not self.config.second_design)
