"""A plan as lists of launches whose arguments are already set."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Program
from impasto.backends.moves import Mover
from impasto.backends.opencl.context import Context, Place
from impasto.backends.opencl.launching import Ready, prepare, start
from impasto.backends.opencl.lowering import Form, Scratch, lower
from impasto.backends.opencl.packing import Piece
from impasto.backends.opencl.port import Port
from impasto.backends.opencl.weights import OpenClWeights
from impasto.backends.reference.kernels import evaluate
from impasto.graph.ops import Op
from impasto.graph.plan import AwaitSlot, Call, FillSlot, Move, Plan, RoutineKey, Spill
from impasto.graph.values import Value
from impasto.tensors.stored import read_weight


class Arena:
    """Several buffers that are addressed as one. `sizes` has each one's bytes, by the offset at which it starts."""

    def __init__(self, context: Context, sizes: Mapping[int, int]) -> None:
        self.nbytes, self._starts = sum(sizes.values()), sorted(sizes)
        self._buffers = [context.allocate(sizes[first]) for first in self._starts]

    @staticmethod
    def in_chunks(context: Context, nbytes: int, chunk_bytes: int) -> Arena:
        """An arena of equal buffers, but for the last. Plans keep values off the seams."""
        return Arena(context, {first: min(chunk_bytes, nbytes - first) for first in range(0, nbytes, chunk_bytes)})

    def place(self, offset: int) -> Place:
        index = bisect_right(self._starts, offset) - 1
        return Place(self._buffers[index], offset - self._starts[index])


class OpenClProgram(Program):
    def __init__(
        self, plan: Plan, kernels: Mapping[Op, str | None], weights: OpenClWeights, arena: Arena, context: Context
    ) -> None:
        """An op whose kernel is None runs on the host."""
        # Kernels do not keep their arguments alive, so the weights and the arena are kept here.
        self.plan, self._weights, self._arena, self._context = plan, weights, arena, context
        weights.prepare(plan, without={op for op, kernel in kernels.items() if not kernel})
        self.routines: dict[RoutineKey, list[Any]] = {
            name: [
                each
                for step in routine.steps()
                for each in (self._steps(step, kernels[step.op]) if isinstance(step, Call) else [step])
            ]
            for name, routine in plan.routines.items()
        }

    def port(self, value: Value) -> Any:
        return Port.of(value, self.plan.precision, self._context, self._arena.place(self.plan.offset(value.root)))

    def run(self, routine: RoutineKey) -> None:
        with Mover(self.plan.routines[routine], self._weights.read_segment) as mover:
            for launches, steps in groupby(self.routines[routine], lambda step: isinstance(step, Ready)):
                if launches:
                    start(steps, self._context.queue, self._context.device)
                    continue
                for step in steps:
                    self._run_on_host(step) if isinstance(step, Op) else self._move(step, mover)

    def _move(self, move: Move, mover: Mover[list[tuple[int, NDArray[Any]]]]) -> None:
        """The queue runs in order, so each copy waits for the launches before it. Meanwhile the thread packs ahead."""
        if isinstance(move, FillSlot):
            mover.fill(move.segment)
        elif isinstance(move, AwaitSlot):
            for offset, packed in mover.wait(move.segment):
                self._context.write(*self._arena.place(offset), packed)
        elif isinstance(move, Spill):
            mover.spill(
                self._context.read(*self._arena.place(move.offset), (move.nbytes,), np.uint8).data, move.position
            )
        else:
            mover.restore((staged := np.empty(move.nbytes, np.uint8)).data, move.position)
            self._context.write(*self._arena.place(move.offset), staged)

    def _steps(self, call: Call, kernel: str | None) -> Iterable[Ready | Op]:
        if kernel is None:
            return [call.op]
        form = Form.of(call.op, kernel, self.plan.precision, self._weights.tensors)
        return prepare(lower(call.op, kernel, form, self._context.device), self._context, partial(self._locate, call))

    def _locate(self, call: Call, address: Value | Piece | Scratch) -> Place:
        if isinstance(address, Piece) and call.weights_offset is not None:
            return self._arena.place(self._weights.slot_offsets(call.op, call.weights_offset)[address])
        if isinstance(address, Piece):
            return Place(self._weights.buffer(address))
        if isinstance(address, Scratch):
            return self._arena.place(call.scratch_offset + address.offset)
        return self._arena.place(self.plan.offset(address))

    def _run_on_host(self, op: Op) -> None:
        given = {field: self.read(value) for field, value in op.operands.items()}
        for field, weight in op.weights.items():  # from the file each time: a phone has no room for a second copy
            given[field] = read_weight(weight, self._weights.tensors, np.empty(weight.size, np.float32))
        with np.errstate(all="ignore"):
            self.write(op.out, evaluate(op, given))
