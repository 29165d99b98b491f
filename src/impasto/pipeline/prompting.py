"""From prompts to what the UNet is conditioned on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Backend
from impasto.graph.tensors import Tensors
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE
from impasto.models.config import ClipConfig, UNetConfig
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.pipeline.denoiser import Conditioning
from impasto.pipeline.executor import Bound
from impasto.text.prompts import Chunk, apply_emphasis
from impasto.text.tokenizer import EOS

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Encoding:
    hidden: Floats  # [77 x chunks, width]
    pooled: Floats  # of the first chunk; empty for an encoder without a projection

    def zeroed(self) -> "Encoding":
        return Encoding(np.zeros_like(self.hidden), np.zeros_like(self.pooled))


def encode(
    backend: Backend, bound: Bound, config: ClipConfig, tensors: Tensors, prompts: Sequence[Sequence[Chunk]]
) -> list[Encoding]:
    """Each prompt through one text encoder."""
    planned, program = bound
    chunks = [chunk for prompt in prompts for chunk in prompt]
    ids = np.array([chunk.ids(config.pad_token) for chunk in chunks])
    distinct, places = np.unique(ids.ravel(), return_inverse=True)
    rows = tensors[TOKEN_TABLE].read_rows(distinct).astype(np.float32)
    embeddings = rows[places.reshape(ids.shape)] + tensors[POSITION_TABLE].read().astype(np.float32)[:CHUNK_LENGTH]

    port, outputs = planned.inputs["main"]["embeddings"], planned.graphs["main"].outputs
    runs = []
    for first in range(0, len(chunks), port.images):
        program.write(port, backend.upload(np.resize(embeddings[first : first + port.images], port.shape)))
        program.run("main")
        runs.append({name: program.read(value) for name, value in outputs.items()})
    results = {name: np.concatenate([backend.download(run[name]) for run in runs]) for name in outputs}

    encodings, first = [], 0
    for prompt in prompts:
        hidden = [apply_emphasis(results["hidden"][first + i], chunk.weights) for i, chunk in enumerate(prompt)]
        pooled = (
            results["projected"][first, list(ids[first]).index(EOS)] if "projected" in results else np.empty(0, "f")
        )
        encodings.append(Encoding(np.concatenate(hidden), pooled))
        first += len(prompt)
    return encodings


def condition(
    config: UNetConfig, encodings: Sequence[Encoding], width: int, height: int, cfg_scale: float
) -> Conditioning:
    """`encodings` are one prompt's, from each text encoder."""
    inputs = {"context": np.concatenate([encoding.hidden for encoding in encodings], axis=1)}
    if config.added_width:
        sizes = timestep_embedding([height, width, 0, 0, height, width], config.size_width)  # original, crop, target
        inputs["added"] = np.concatenate([encodings[-1].pooled, sizes.ravel()])
    if config.guidance_width:
        inputs["guidance"] = guidance_embedding(cfg_scale, config.guidance_width)
    return Conditioning(inputs)
