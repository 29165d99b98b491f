"""Timing one network by itself, for `impasto bench`."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from impasto.graph.signature import signature
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.embeddings import timestep_embedding
from impasto.pipeline.denoiser import Conditioning, Denoiser, Steering
from impasto.pipeline.stages import DenoiserStage, VaeStage
from impasto.runtime.executor import Executor

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 50, 1.0
_BATCH_SECONDS = 0.05  # calls are queued for about this long between waits, as a sampler queues them


@dataclass(frozen=True)
class OpTime:
    op: str
    size: tuple[int, ...]
    kernel: str
    count: int
    seconds: float  # of all `count` calls
    flops: int  # of all of them, by the textbook method
    nbytes: int  # the least that they must read and write


def repeatable_call(executor: Executor, stage: DenoiserStage | VaeStage, calls: int = 100_000) -> Callable[[], object]:
    """One guided step as a sampler takes it, or one decode, on random inputs."""
    backend, random = executor.backend, np.random.default_rng(0)
    executor.prepare([stage])
    planned, program = bound = executor[stage]
    if isinstance(stage, VaeStage):
        value = planned.inputs["main"]["latent"]
        program.write(value, backend.upload(random.standard_normal(value.shape, np.float32)))
        return lambda: program.run("main")

    config = stage.config(executor.planner.architecture)
    sides = []
    for call in stage.calls:
        context = (CHUNK_LENGTH * call.chunks, config.context_width)
        shapes = {"context": context, "added": (config.added_width,), "guidance": (config.guidance_width,)}
        sides += [Conditioning({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()})] * (
            1 + call.paired
        )
    times = np.broadcast_to(timestep_embedding([500.0], config.levels[0].channels), (calls, config.levels[0].channels))
    hints = (planned.inputs[f"hint {number}"]["pixels"].shape for number in range(len(stage.controls)))
    steering = [Steering(backend.upload(random.random(shape, np.float32)), [1.0] * calls) for shape in hints]
    shape = (stage.images, stage.height, stage.width, config.in_channels)
    x, canvas = np.split(random.standard_normal(shape, np.float32), [config.out_channels], axis=-1)
    painted = backend.upload(canvas) if canvas.size else None
    denoise, latent = Denoiser(backend, bound, [sides], times, "eps", 7.0, steering, painted), backend.upload(x)
    return lambda: denoise(latent, 1.0)


def median_seconds(executor: Executor, call: Callable[[], object]) -> float:
    def timed(calls: int) -> float:
        executor.backend.fence()()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        executor.backend.fence()()
        return (time.perf_counter() - start) / calls

    first = timed(1)  # it also warms caches and clocks
    calls = max(1, round(_BATCH_SECONDS / first))
    runs = min(_MOST_RUNS, max(_LEAST_RUNS, round(_SECONDS / (calls * first))))
    return statistics.median(timed(calls) for _ in range(runs))


def time_ops(executor: Executor, stage: DenoiserStage | VaeStage) -> list[OpTime]:
    """Each distinct op that runs every time, timed by itself, the dearest first."""
    planned, backend = executor.planner.plan(stage), executor.backend
    routines = (r for name, r in planned.plan.routines.items() if not str(name).startswith(("prompt", "time", "hint")))
    calls = [call for routine in routines for call in routine.calls]
    counts = Counter((signature(call.op), call.kernel) for call in calls)
    distinct = {(signature(call.op), call.kernel): call.op for call in calls}
    backend.compile([(op, kernel) for (_, kernel), op in distinct.items()], stage.precision)
    found = []
    for (key, kernel), op in distinct.items():
        count, seconds = counts[key, kernel], backend.measure(op, [kernel], stage.precision).get(kernel, 0.0)
        moved = sum(value.data_bytes(planned.plan.precision) for value in (op.out, *op.operands.values()))
        found.append(OpTime(key.family, key.size, kernel, count, count * seconds, count * op.flops, count * moved))
    return sorted(found, key=lambda item: -item.seconds)
