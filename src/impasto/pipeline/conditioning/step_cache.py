"""The step cache: a step whose first block barely changed reuses what the later blocks added in an earlier one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from impasto.backends.base import Array
from impasto.graph.builder import Rewrite
from impasto.graph.values import Value
from impasto.models.step_cache import FIRST_CHANGE, LATER_CHANGE, probing, recording
from impasto.pipeline.checks import real
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.stages import DenoiserStage, Wiring, substituted
from impasto.runtime.stage import Part

_PROBE = "probe"


@dataclass(frozen=True)
class StepCacheWiring(Wiring):
    title, refines = "the step cache", True

    def rewrite(self) -> Rewrite:
        return recording()

    def call_parts(self, stage: DenoiserStage, call: int, ports: Mapping[str, Value]) -> Iterable[Part]:
        """The probe reads the denoiser's own ports, so whatever conditioners write there reaches both."""
        rewrites = [probing() if wiring == self else wiring.rewrite() for wiring in stage.wirings]
        graph = stage.architecture.denoiser(stage.shape(call), rewrites)
        linked = substituted(graph, {value: ports[value.name] for value in graph.inputs})
        return [stage.call_part(stage.network, call, linked, _PROBE)]


class StepCacheSteering(Steering):
    """The prompt's row decides for all sides, so that the picture does not depend on how they are split into calls."""

    def __init__(self, threshold: float, denoiser: Denoiser) -> None:
        self._threshold, self._program = threshold, denoiser.bound.program
        self._probes = [denoiser.runner(denoiser.stage.network, call, _PROBE) for call in range(len(denoiser.calls))]
        self._computed: Array | None = None  # the first block's change in the latest step that ran in full
        self._skips = False
        self._probes[0].write(LATER_CHANGE, denoiser.backend.upload(np.zeros(1, np.float32)))

    def conditioning_changed(self) -> None:
        self._computed = None

    def shortcut(self, call: int, latent: Array, made: int) -> Array | None:
        probe = self._probes[call]
        if call == 0 or self._skips:
            probe.run(latent, made)
        if call == 0:
            change, earlier = self._program.read(probe.outputs[FIRST_CHANGE])[0], self._computed
            self._skips = earlier is not None and bool(
                abs(change - earlier).mean() <= self._threshold * abs(earlier).mean()
            )
            self._computed = earlier if self._skips else change
        return self._program.read(probe.outputs["prediction"]) if self._skips else None


@dataclass(frozen=True)
class StepCache(Conditioner):
    threshold: float

    @property
    def wiring(self) -> Wiring:
        return StepCacheWiring()

    @property
    def is_solitary(self) -> bool:
        return True

    def prepare(self, context: PassContext) -> Steer:
        return partial(StepCacheSteering, self.threshold)

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        return ["The step cache skips most of some steps, which changes the picture."]


def cache_threshold(request: Request) -> float:
    return real("step cache", request.step_cache, 0, 1, default=0)


def open_step_cache(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    return [StepCache(threshold)] if (threshold := cache_threshold(request)) else []
