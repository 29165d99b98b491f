"""Works out which engines a request would use, and how much memory."""

from functools import cached_property, lru_cache
from typing import Any

from impasto.backends.base import Backend
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.reports.dry_run import dry_run
from impasto.reports.json import explanation_json, memory_json
from impasto.reports.memory import report_memory
from impasto.server.config import WorkerOptions
from impasto.server.tasks import EstimateRequest, ModelRef


class Estimator:
    """Plans requests on a back end of its own, which holds no weights, so an estimate never waits for a job."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._setup = lru_cache(2)(self._open)

    def estimate(self, request: EstimateRequest) -> dict[str, Any]:
        """The answer, with the fields of `impasto explain --json` or `impasto memory --json`."""
        task = request.task
        setup, cap = self._setup(task.model_ref), self._options.max_memory
        job = dry_run(setup, task.request, rows=task.rows, max_memory=cap, models=task.model_ref.models)
        return memory_json(job, report_memory(job)) if request.topic == "memory" else explanation_json(job)

    @cached_property
    def _backend(self) -> Backend:
        return self._options.devices[0].open()

    def _open(self, model_ref: ModelRef) -> ModelOnDevice:
        model = Model.of(model_ref.open())
        return ModelOnDevice.open(model, self._options.devices[0], self._backend)
