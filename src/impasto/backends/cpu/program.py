"""A plan's command lists, loaded against the arena and the packed weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, Program
from impasto.backends.cpu.extension import native
from impasto.backends.cpu.lowering import CpuLowering
from impasto.backends.cpu.weights import CpuWeights
from impasto.backends.moves import Mover
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import Precision, Value


def dtype_of(precision: Precision) -> Any:
    if precision != "bf16":
        return {"f32": np.float32, "f16": np.float16}[precision]
    import ml_dtypes  # it takes about a second

    return ml_dtypes.bfloat16


class CpuProgram(Program):
    def __init__(self, plan: Plan, weights: CpuWeights, arena: NDArray[np.uint8], device: native.Device) -> None:
        if plan.arena_bytes > arena.nbytes:
            raise ValueError(f"A plan of {plan.arena_bytes} bytes in an arena of {arena.nbytes}")
        self.plan, self._weights, self._arena, self._device = plan, weights, arena, device
        weights.prepare(plan)
        lowering = CpuLowering(plan, weights.packing)
        lists = {name: lowering.command_list(routine) for name, routine in plan.routines.items()}
        buffers = [arena, *map(weights.memory, lowering.buffers)]
        self._lists = {name: device.load(data, buffers) for name, data in lists.items()}

    def port(self, value: Value) -> Any:
        dtype = dtype_of(value.dtype or self.plan.precision)
        whole = np.ndarray(value.root.shape, dtype, self._arena, self.plan.offset(value.root))
        return whole[..., value.start : value.start + value.channels]

    def write(self, value: Value, array: Array) -> None:
        with np.errstate(over="ignore"):  # what float16 cannot hold is reported where results are checked
            super().write(value, array)

    def run(self, routine: RoutineKey) -> None:
        with Mover(self.plan.routines[routine], partial(self._weights.stream, self._arena)) as mover:
            self._device.run(self._lists[routine], mover)
