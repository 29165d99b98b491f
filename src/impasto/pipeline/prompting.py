"""From tokenized prompts to their encodings."""

from collections.abc import Hashable

import numpy as np
from cachetools import LRUCache

from impasto.families.text import Encoding, TokenizedPrompt
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import TextStage
from impasto.tensors.stored import Tensors

_MOST_KEPT_BYTES = 16 << 20
_FEWEST_KEPT = 3  # however large they are: a negative, the prompt, and the prompt before


class Encodings:
    """Keeps the latest pieces' encodings, since a prompt or a negative is usually that of the job before."""

    def __init__(self) -> None:
        self._kept: LRUCache[tuple[TextStage, Hashable], tuple[Tensors, Encoding]] = LRUCache(
            _MOST_KEPT_BYTES, getsizeof=lambda entry: min(entry[1].hidden.nbytes, _MOST_KEPT_BYTES // _FEWEST_KEPT)
        )

    def of(self, runner: StageRunner, stage: TextStage, prompt: TokenizedPrompt) -> Encoding:
        """A prompt's encoding by one text encoder. The pooled output is the first piece's."""
        tensors, encodings = runner.executor.tensors[stage.network], []
        for piece in prompt.pieces[stage.encoder.vocabulary]:
            kept = self._kept.get((stage, piece))
            if kept is None or kept[0] is not tensors:  # other tensors are another checkpoint's, or have other LoRAs
                kept = self._kept[stage, piece] = tensors, _encode(runner, stage, tensors, piece)
            encodings.append(kept[1])
        if len(encodings) == 1:  # a copy of a transformer's takes milliseconds, during which the device is idle
            return encodings[0]
        return Encoding(np.concatenate([each.hidden for each in encodings]), encodings[0].pooled)

    def clear(self) -> None:
        self._kept.clear()


def _encode(runner: StageRunner, stage: TextStage, tensors: Tensors, piece: Hashable) -> Encoding:
    return stage.encoder.encoding(runner.run(stage, stage.encoder.inputs(tensors, piece, stage.length)), piece)
