"""Answers on engines and memory. It has a back end of its own with no weights, so it never waits for a job."""

from functools import cached_property, lru_cache
from typing import Any

from impasto.backends.base import Backend
from impasto.checkpoints.loading import open_checkpoint
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.reports.dry_run import dry_run
from impasto.reports.json import explanation_json, memory_json
from impasto.reports.memory import report_memory
from impasto.server.config import WorkOptions
from impasto.server.tasks import Question, Weights
from impasto.text.prompts import CHUNK_TOKENS


class Advisor:
    def __init__(self, options: WorkOptions) -> None:
        self._options = options
        self._setup = lru_cache(2)(self._open)

    def answer(self, question: Question) -> dict[str, Any]:
        """With the fields of `impasto explain --json` or `impasto memory --json`."""
        drawing = question.drawing
        setup, (tokens, negative, *_) = self._setup(drawing.weights), [n * CHUNK_TOKENS for n in (*drawing.chunks, 0)]
        job = dry_run(
            setup, drawing.request, tokens=tokens, negative_tokens=negative, max_memory=self._options.max_memory
        )
        return memory_json(job, report_memory(job)) if question.topic == "memory" else explanation_json(job)

    @cached_property
    def _backend(self) -> Backend:
        return self._options.devices[0].open()

    def _open(self, weights: Weights) -> ModelOnDevice:
        model = Model.of(open_checkpoint(weights.model, vae=weights.vae))
        return ModelOnDevice.open(model, self._options.devices[0], self._backend)
