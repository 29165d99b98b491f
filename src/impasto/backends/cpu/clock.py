"""Times an op's kernels by the wall clock."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from impasto.backends.cpu.extension import native
from impasto.backends.cpu.lowering import scratch_bytes
from impasto.backends.cpu.program import CpuProgram, dtype_of
from impasto.backends.cpu.weights import CpuWeights
from impasto.backends.timing import ROUTINE, Clock, Repetition, one_op_plan, sample_tensors, time_kernels
from impasto.graph.ops import Conv, Op
from impasto.graph.values import Precision, Value, ceil_div
from impasto.tensors.seeded import fill_noise

_REPETITION = Repetition(rounds=3, enough_seconds=0.05)
_ENOUGH_PIXELS = 4096  # per thread: a hundred of the largest squares
_SQUARE_LINES = 12  # whole squares of every side
_LARGE_WEIGHTS_BYTES, _CACHE_BYTES = 1 << 20, 64 << 20


def _top_of(op: Conv, threads: int) -> Conv:
    """The convolution of a band of the picture that is large enough to run at the whole one's rate."""
    images, height, width, _ = op.out.shape
    lines = _SQUARE_LINES * ceil_div(threads * _ENOUGH_PIXELS, _SQUARE_LINES * images * width)
    if 2 * lines > height:
        return op

    def cut(value: Value) -> Value:
        if len(value.shape) < 4:
            return value
        return replace(value, shape=(images, ceil_div(lines * value.shape[1], height), *value.shape[2:]))

    return op.mapped(cache(cut))


def measure(
    whole: Op, kernels: Sequence[str], precision: Precision, device: native.Device, threads: int, panel_width: int
) -> dict[str, float]:
    """Each kernel's shortest call. A large convolution is timed on a band of its picture."""
    op = _top_of(whole, threads) if isinstance(whole, Conv) else whole
    weights = CpuWeights(sample_tensors(op), device, panel_width)
    plans = {kernel: one_op_plan(op, kernel, scratch_bytes(op), precision) for kernel in kernels}
    arena = native.allocate(max((plan.arena_bytes for plan in plans.values()), default=0))
    fill_noise(arena.view(dtype_of(precision)))
    programs = {kernel: CpuProgram(plan, weights, arena, device) for kernel, plan in plans.items()}

    evictor = native.allocate(_CACHE_BYTES if weights.nbytes > _LARGE_WEIGHTS_BYTES else 0)
    clocks: dict[str, Clock] = {kernel: partial(_time_call, program, evictor) for kernel, program in programs.items()}
    times = time_kernels(clocks, _REPETITION)
    return {kernel: seconds * whole.out.rows / op.out.rows for kernel, seconds in times.items()}


def _time_call(program: CpuProgram, evictor: NDArray[np.uint8]) -> float:
    # In a step, weights come from memory. Writing through a larger block pushes them out of the caches.
    evictor[::64] += 1
    start = time.perf_counter()
    program.run(ROUTINE)
    return time.perf_counter() - start
