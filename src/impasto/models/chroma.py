"""Chroma's transformer: FLUX.1's blocks, with one small network that makes every modulation from the timestep."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.embeddings import timestep_embedding
from impasto.models.flux import F16_STREAM_SCALE, Blocks, FluxConfig, Modulation, both_stacks
from impasto.models.transformer import embedder
from impasto.tensors.stored import Floats

APPROXIMATOR = "distilled_guidance_layer"


@dataclass(frozen=True)
class ChromaConfig(FluxConfig):
    pooled_width: int = 0
    time_width: int = 64  # of the approximator's input
    embeds_guidance: bool = False
    approximator_width: int = 5120
    approximator_layers: int = 5

    @property
    def vectors(self) -> int:
        """Three for each single block, six for each double block's picture and then its text, and the last two."""
        return 3 * self.single_blocks + 12 * self.double_blocks + 2


def chroma(
    config: ChromaConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """As `flux`, but "time" comes from `approximator_input`. The context leaves out the padding that Chroma masks."""
    g = Builder(rewrites=rewrites)
    time = g.input("time", images, config.vectors, config.time_width, rate=Rate.TIMESTEP)
    table = g.reshape(_approximator(g / APPROXIMATOR, time, config), images, config.vectors * config.width)
    table = g.repeat(table) if paired else table
    vectors = g.split(table, *[config.width] * config.vectors)
    blocks = Blocks(config, table, F16_STREAM_SCALE if f16 else 1.0)

    def modulations(block: Builder, kind: str, index: int) -> list[Modulation]:
        images_start = 3 * config.single_blocks
        start = {"single": 0, "img": images_start, "txt": images_start + 6 * config.double_blocks}[kind]
        count = 3 if kind == "single" else 6
        return blocks.grouped(block, vectors[start + count * index :][:count])

    x = both_stacks(g, blocks, modulations, images, tokens, text_tokens, paired=paired)
    shift, scale = vectors[-2:]
    x = g.modulate(blocks.normalised(g, x), scale, shift)
    return g.graph(prediction=g.linear("final_layer.linear", x, config.out_channels))


def approximator_input(config: ChromaConfig, timesteps: Sequence[float]) -> Floats:
    """[timesteps, vectors, time_width]: the timestep, a guidance of 0, and which vector is asked for."""
    parts = (
        timestep_embedding(timesteps, config.time_width // 4)[:, None],
        timestep_embedding([0], config.time_width // 4),
        timestep_embedding(range(0, 1000 * config.vectors, 1000), config.time_width // 2),
    )
    lead = len(timesteps), config.vectors
    return np.concatenate([np.broadcast_to(part, (*lead, part.shape[-1])) for part in parts], axis=-1)


def _approximator(g: Builder, x: Value, config: ChromaConfig) -> Value:
    x = g.linear("in_proj", x, width := config.approximator_width)
    for index in range(config.approximator_layers):
        x = g.add(x, embedder(g / f"layers.{index}", g.rms_norm(f"norms.{index}", x), width, width))
    return g.linear("out_proj", x, config.width)
