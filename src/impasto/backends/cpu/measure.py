"""Times an op's kernels on random data."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.cpu.extension import native
from impasto.backends.cpu.program import CpuProgram, dtype_of, scratch_bytes
from impasto.backends.cpu.weights import CpuWeights
from impasto.graph.graph import Graph
from impasto.graph.ops import Conv, Op
from impasto.graph.plan import Plan, make_plan
from impasto.graph.values import Precision, Value
from impasto.tensors.stored import StoredTensor

_MAX_CALLS, _ENOUGH_SECONDS = 3, 0.05  # per kernel, whichever comes first
_ENOUGH_PIXELS = 4096  # per thread: a hundred of the largest squares
_SQUARE_LINES = 12  # whole squares of every side
_LARGE_WEIGHTS_BYTES, _CACHE_BYTES = 1 << 20, 64 << 20


class _Noise(StoredTensor):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype = shape, np.dtype(np.float16)

    def read_into(self, out: NDArray[Any]) -> None:
        _fill(out, 0.05)


def _fill(array: NDArray[Any], scale: float) -> None:
    """A short random run, repeated: drawing every element would take longer than the op."""
    run = (scale * np.random.default_rng(0).standard_normal(8191)).astype(array.dtype)
    flat = array.reshape(-1)
    whole = flat.size - flat.size % run.size
    flat[:whole].reshape(-1, run.size)[...] = run
    flat[whole:] = run[: flat.size - whole]


def _plan(op: Op, kernel: str, precision: Precision) -> Plan:
    return make_plan({"op": Graph((op,), {"out": op.out})}, precision, lambda _: (kernel, scratch_bytes(op)))


def _top_of(op: Conv, threads: int) -> Conv:
    """The convolution of a band of the picture that is large enough to run at the whole one's rate."""
    images, height, width, _ = op.out.shape
    lines = _SQUARE_LINES * -(-threads * _ENOUGH_PIXELS // (_SQUARE_LINES * images * width))
    if 2 * lines > height:
        return op

    def cut(value: Value) -> Value:
        if len(value.shape) < 4:
            return value
        return replace(value, shape=(images, -(-lines * value.shape[1] // height), *value.shape[2:]))

    return op.mapped(cache(cut))


def measure(
    whole: Op, kernels: Sequence[str], precision: Precision, device: native.Device, threads: int, panel_width: int
) -> dict[str, float]:
    """The shortest of a few calls each. The kernels take turns, so that a slow spell hits them alike."""
    op = _top_of(whole, threads) if isinstance(whole, Conv) else whole
    tensors = {  # a stack's first part stands for all of it
        name: _Noise(weight.shape if name == weight.names[0] else (0,))
        for weight in op.weights.values()
        for name in weight.names
    }
    weights = CpuWeights(tensors, device, panel_width)
    plans = {kernel: _plan(op, kernel, precision) for kernel in kernels}
    arena = native.allocate(max((plan.arena_bytes for plan in plans.values()), default=0))
    _fill(arena.view(dtype_of(precision)), 1)
    programs = {kernel: CpuProgram(plan, weights, arena, device) for kernel, plan in plans.items()}

    # In a step, weights come from memory. Writing through a larger block pushes them out of the caches.
    evictor = native.allocate(_CACHE_BYTES if weights.nbytes > _LARGE_WEIGHTS_BYTES else 0)
    times: dict[str, list[float]] = {kernel: [] for kernel in kernels}
    for _ in range(_MAX_CALLS):
        for kernel, program in programs.items():
            if sum(times[kernel]) < _ENOUGH_SECONDS:
                evictor[::64] += 1
                start = time.perf_counter()
                program.run("op")
                times[kernel].append(time.perf_counter() - start)
    return {kernel: min(seconds) * whole.out.rows / op.out.rows for kernel, seconds in times.items()}
