"""Times an op's kernels on random data."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.cpu.extension import native
from impasto.backends.cpu.program import CpuProgram, scratch_bytes
from impasto.backends.cpu.weights import CpuWeights
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, make_plan
from impasto.graph.tensors import StoredTensor

_MAX_CALLS, _ENOUGH_SECONDS = 5, 0.1  # per kernel, whichever comes first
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


def _plan(op: Op, kernel: str) -> Plan:
    return make_plan({"op": Graph((op,), {"out": op.out})}, "f32", lambda _: (kernel, scratch_bytes(op)))


def measure(op: Op, kernels: Sequence[str], device: native.Device, panel_width: int) -> dict[str, float]:
    """The shortest of a few calls each. The kernels take turns, so that a slow spell hits them alike."""
    tensors = {  # a stack's first part stands for all of it
        name: _Noise(weight.shape if name == weight.names[0] else (0,))
        for weight in op.weights.values()
        for name in weight.names
    }
    weights = CpuWeights(tensors, device, panel_width)
    plans = {kernel: _plan(op, kernel) for kernel in kernels}
    arena = native.allocate(max((plan.arena_bytes for plan in plans.values()), default=0))
    _fill(arena.view(np.float32), 1)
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
    return {kernel: min(seconds) for kernel, seconds in times.items()}
