"""From prompts to what the UNet is conditioned on."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE
from impasto.models.config import ClipConfig, UNetConfig
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.pipeline.denoiser import Conditioning
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import TextStage
from impasto.tensors.stored import Tensors
from impasto.text.prompts import Chunk, apply_emphasis
from impasto.text.tokenizer import EOS

Floats = NDArray[np.float32]

_MOST_KEPT = 32  # chunks' encodings, of at most 400 KB each
_SCORES = (6.0, 2.5)  # how good a picture the refiner is told to make, and to steer away from


@dataclass(frozen=True)
class Encoding:
    hidden: Floats  # [77 x chunks, width]
    pooled: Floats  # of the first chunk; empty for an encoder without a projection

    @staticmethod
    def zeros(config: ClipConfig, chunks: int) -> "Encoding":
        hidden = np.zeros((CHUNK_LENGTH * chunks, config.width), np.float32)
        return Encoding(hidden, np.zeros(config.projection_width, np.float32))


class Encodings:
    """Keeps the latest chunks' encodings, since a prompt or a negative is usually that of the job before."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[TextStage, Chunk], tuple[Tensors, Encoding]] = OrderedDict()

    def of(self, runner: StageRunner, stage: TextStage, prompt: Sequence[Chunk]) -> Encoding:
        """One prompt through one text encoder."""
        tensors, encodings = runner.executor.tensors[stage.network], []
        for chunk in prompt:
            key = (stage, chunk)
            if key not in self._kept or self._kept[key][0] is not tensors:  # another checkpoint's, or other LoRAs'
                self._kept[key] = tensors, _encode(runner, stage, tensors, chunk)
            self._kept.move_to_end(key)
            encodings.append(self._kept[key][1])
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        return Encoding(np.concatenate([each.hidden for each in encodings]), encodings[0].pooled)

    def clear(self) -> None:
        self._kept.clear()


def _encode(runner: StageRunner, stage: TextStage, tensors: Tensors, chunk: Chunk) -> Encoding:
    backend, (planned, program) = runner.backend, runner.ready(stage)
    ids = chunk.ids(stage.config(runner.executor.planner.architecture).pad_token)
    distinct, places = np.unique(ids, return_inverse=True)
    rows = tensors[TOKEN_TABLE].read_rows(distinct).astype(np.float32)[places]
    chunk.insert_embeddings(rows, stage.encoder)
    rows += tensors[POSITION_TABLE].read().astype(np.float32)[:CHUNK_LENGTH]
    program.write(planned.inputs["main"]["embeddings"], backend.upload(rows[None]))
    program.run("main")
    results = {name: backend.download(program.read(value))[0] for name, value in planned.graphs["main"].outputs.items()}
    pooled = results["projected"][ids.index(EOS)].copy() if "projected" in results else np.empty(0, np.float32)
    return Encoding(apply_emphasis(results["hidden"], chunk.weights), pooled)


def condition(
    config: UNetConfig, sides: Sequence[Sequence[Encoding]], width: int, height: int, cfg_scale: float
) -> list[Conditioning]:
    """`sides` are the prompt's encodings from each text encoder and, if guided, the negative's."""
    conditionings = []
    for encodings, score in zip(sides, _SCORES, strict=False):
        inputs = {"context": np.concatenate([encoding.hidden for encoding in encodings], axis=1)}
        if config.added_width:
            pooled = encodings[-1].pooled
            scored = config.added_width - len(pooled) == 5 * config.size_width
            sizes = [height, width, 0, 0, *([score] if scored else [height, width])]  # original, crop, target
            inputs["added"] = np.concatenate([pooled, timestep_embedding(sizes, config.size_width).ravel()])
        if config.guidance_width:
            inputs["guidance"] = guidance_embedding(cfg_scale, config.guidance_width)
        conditionings.append(Conditioning(inputs))
    return conditionings
