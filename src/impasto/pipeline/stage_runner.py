"""Making stages ready for a job, and running those that turn one picture into another."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from numpy.typing import NDArray

from impasto.backends.base import Array, Backend
from impasto.errors import NumericError
from impasto.families.text import Inputs, Lookup
from impasto.models.qwen_vae import ODD_ROWS, odd_rows
from impasto.pipeline.devices import wide_range
from impasto.pipeline.events import Note, OnEvent, Progress
from impasto.pipeline.stages import UpscalerStage, VaeStage
from impasto.runtime.executor import Bound, Executor
from impasto.runtime.stage import PartId, RoutineId, Stage
from impasto.tensors.stored import Floats

DeferredT = TypeVar("DeferredT")
ResultT = TypeVar("ResultT", bound=NDArray[Any])


@dataclass
class StageRunner:
    """One job's use of an executor: stages are made ready within its room, and the waits are reported."""

    executor: Executor
    room: int | None
    on_event: OnEvent
    _overflowing: set[str] = field(default_factory=set)
    _deferred: list[Callable[[], object]] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        return self.executor.backend

    def prepare(self, *stages: Stage) -> None:
        loaded = []

        def on_bind(stage: Stage) -> None:
            loaded.append(stage)
            self.on_event(Progress("Preparing", stages.index(stage), len(stages)))

        self.executor.prepare(stages, self.room, on_bind)
        if loaded:
            self.on_event(Progress("Preparing", len(stages), len(stages)))
        for text in self.backend.take_notes():
            self.on_event(Note(text))

    def ready(self, stage: Stage) -> Bound:
        self.prepare(stage)
        return self.executor[stage]

    def defer(self, work: Callable[[], DeferredT]) -> Callable[[], DeferredT]:
        """Put off the host's work until the device is busy, or until the returned function is asked for its result."""
        self._deferred.append(once := cache(work))
        return once

    def run_deferred(self) -> None:
        """Called when the device has been given something to do."""
        while self._deferred:
            self._deferred.pop(0)()

    def close(self) -> None:
        """Drop what a stopped job has put off. It refers to the job, and that cycle would hold the weights."""
        self._deferred.clear()

    def call(self, bound: Bound, image: Array, part: PartId | None = None) -> Array:
        """Run a part that turns one picture into another, by default the stage's main one, on one image."""
        routine = RoutineId(part) if part else bound.planned.main
        inputs = dict(bound.planned.inputs[routine])
        if rows := inputs.pop(ODD_ROWS, None):
            bound.program.write(rows, self.backend.upload(odd_rows(rows)))
        (source,), (result,) = inputs.values(), bound.planned.graphs[routine].outputs.values()
        bound.program.write(source, image[None])
        bound.program.run(routine)
        self.run_deferred()
        return bound.program.read(result)[0]

    def run(self, stage: Stage, inputs: Inputs) -> dict[str, Floats]:
        """Run a stage of one graph on the host's arrays."""
        planned, program = self.ready(stage)
        for name, given in inputs.items():
            array = given.spread(self.backend.upload) if isinstance(given, Lookup) else self.backend.upload(given)
            program.write(planned.inputs[planned.main][name], array)
        program.run(planned.main)
        self.run_deferred()
        outputs = planned.graphs[planned.main].outputs
        return {name: self.backend.download(program.read(value)) for name, value in outputs.items()}

    def finite(
        self, stage: VaeStage | UpscalerStage, attempt: Callable[[Bound], ResultT | None], name: str, cure: str
    ) -> ResultT:
        """`attempt` gives None for a result that is not finite. It is then made again with a wider range."""
        network = stage.slots[0].network
        wide = replace(stage, precision=wide_range(self.backend, stage.precision))
        if network not in self._overflowing and wide != stage:
            if (result := attempt(self.ready(stage))) is not None:
                return result
            self._overflowing.add(network)
            self.on_event(Note(f"This {name} overflows float16, so it runs in {wide.precision}."))
        if (result := attempt(self.ready(wide))) is None:
            raise NumericError(
                f"The {name} produced NaN or infinity in {wide.precision}, so there is no picture. "
                f"Its weights are probably damaged: {cure}."
            )
        return result
