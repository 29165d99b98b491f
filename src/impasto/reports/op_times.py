"""Timing one network by itself, for `impasto bench`."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from impasto.graph.signature import signature
from impasto.pipeline.denoiser import Denoiser, Evaluation, Prompts, Schedule
from impasto.pipeline.stages import DenoiserStage, VaeStage
from impasto.runtime.executor import Executor

_MOST_CALLS = 10_000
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


def repeatable_call(executor: Executor, stage: DenoiserStage | VaeStage) -> Callable[[], object]:
    """One guided step as a sampler takes it, or one decode, on random inputs."""
    backend, random = executor.backend, np.random.default_rng(0)
    executor.prepare([stage])
    planned, program = bound = executor[stage]
    for value in planned.plan.ports:
        program.write(value, backend.upload(random.standard_normal(value.shape, np.float32)))
    if isinstance(stage, VaeStage):
        return lambda: program.run(planned.main)

    sides: list[Schedule] = [[{}]] * sum(1 + call.paired for call in stage.calls)
    prompts = Prompts((7.0, -6.0) if len(sides) == 2 else (1.0,) * len(sides), [sides])
    shape = (stage.images, stage.height, stage.width, stage.architecture.vae.latent_channels)
    latent = backend.upload(random.standard_normal(shape, np.float32))
    denoise = Denoiser(backend, stage, bound, prompts, [Evaluation(0, 500.0)] * _MOST_CALLS, "eps")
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
    calls = min(max(1, round(_BATCH_SECONDS / first)), _MOST_CALLS // (2 * _MOST_RUNS))
    runs = min(_MOST_RUNS, max(_LEAST_RUNS, round(_SECONDS / (calls * first))))
    return statistics.median(timed(calls) for _ in range(runs))


def time_ops(executor: Executor, stage: DenoiserStage | VaeStage) -> list[OpTime]:
    """Each distinct op that runs every time, timed by itself, the dearest first."""
    planned, backend = executor.plan(stage), executor.backend
    calls = planned.step_calls
    counts = Counter((signature(call.op), call.kernel) for call in calls)
    distinct = {(signature(call.op), call.kernel): call.op for call in calls}
    backend.compile([(op, kernel) for (_, kernel), op in distinct.items()], stage.precision)
    found = []
    for (key, kernel), op in distinct.items():
        count, seconds = counts[key, kernel], backend.measure(op, [kernel], stage.precision).get(kernel, 0.0)
        moved = sum(value.data_bytes(planned.plan.precision) for value in (op.out, *op.operands.values()))
        found.append(OpTime(key.family, key.size, kernel, count, count * seconds, count * op.flops, count * moved))
    return sorted(found, key=lambda item: -item.seconds)
