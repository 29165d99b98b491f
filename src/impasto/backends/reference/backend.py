"""Runs plans one NumPy call at a time. It works in the arena as the others do, so it checks the planner too."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Backend, Program, Weights
from impasto.backends.host_memory import free_host_bytes
from impasto.backends.moves import Mover
from impasto.backends.reference.kernels import COVERAGE, evaluate
from impasto.backends.weight_store import WeightStore, WeightUse, slot_offsets
from impasto.graph.ops import Op
from impasto.graph.plan import AwaitSlot, Call, FillSlot, Plan, RoutineKey, Spill, Streamed
from impasto.graph.values import Precision, Value
from impasto.graph.weight import Weight
from impasto.tensors.stored import Tensors, read_weight


class ReferenceWeights(WeightStore[WeightUse, NDArray[np.float32]]):
    """Weights as float32 arrays in their own shapes."""

    def __getitem__(self, weight: Weight) -> NDArray[np.float32]:
        return self._places[WeightUse(weight, gated=False)]

    def _units(self, ops: Iterable[Op]) -> Iterable[WeightUse]:
        return dict.fromkeys(WeightUse(weight, gated=False) for op in ops for weight in op.weights.values())

    def _allocate(self, units: Sequence[WeightUse]) -> tuple[dict[WeightUse, NDArray[np.float32]], int]:
        arrays = {use: np.empty(use.weight.shape, np.float32) for use in units}
        return arrays, sum(array.nbytes for array in arrays.values())

    def _fill(self, places: Mapping[WeightUse, NDArray[np.float32]], old: Tensors | None) -> None:
        for use, array in places.items():
            read_weight(use.weight, self.tensors, array.reshape(-1))


class ReferenceProgram(Program):
    def __init__(self, plan: Plan, weights: ReferenceWeights, arena: NDArray[np.uint8]) -> None:
        self.plan, self._weights, self._arena = plan, weights, arena
        weights.prepare(plan)

    def port(self, value: Value) -> Any:
        whole = np.ndarray((*value.shape[:-1], value.stride), np.float32, self._arena, self.plan.offset(value.root))
        return whole[..., value.start : value.start + value.channels]

    def run(self, routine: RoutineKey) -> None:
        with Mover(self.plan.routines[routine], self._stream) as mover:
            for step in self.plan.routines[routine].steps():
                if isinstance(step, Call):
                    self._call(step)
                elif isinstance(step, FillSlot | AwaitSlot):
                    (mover.fill if isinstance(step, FillSlot) else mover.wait)(step.segment)
                else:
                    data = self._arena[step.offset : step.offset + step.nbytes].data
                    (mover.spill if isinstance(step, Spill) else mover.restore)(data, step.position)

    def _call(self, call: Call) -> None:
        weights = self._weights if call.weights_offset is None else self._in_slot(call.op, call.weights_offset)
        given = {field: self.port(value) for field, value in call.op.operands.items()}
        given |= {field: weights[weight] for field, weight in call.op.weights.items()}
        self.write(call.op.out, evaluate(call.op, given))

    def _in_slot(self, op: Op, first: int) -> dict[Weight, NDArray[np.float32]]:
        offsets = slot_offsets(op, first, lambda use: 4 * use.weight.size).items()
        return {use.weight: np.ndarray(use.weight.shape, np.float32, self._arena, offset) for use, offset in offsets}

    def _stream(self, segment: Sequence[Streamed]) -> None:
        for op, first, _ in segment:
            for weight, array in self._in_slot(op, first).items():
                read_weight(weight, self._weights.tensors, array.reshape(-1))


class ReferenceBackend(Backend):
    device = "reference"
    description = "NumPy"
    fingerprint = "reference"
    precisions = ("f32",)
    streams = True

    def __init__(self) -> None:
        self._arena = np.empty(0, np.uint8)

    def accepts(self, op: Op, precision: Precision) -> bool:
        return COVERAGE.covers(op) and not op.out.moments

    def kernels(self, op: Op, precision: Precision) -> Sequence[str]:
        return ("numpy",)

    def weights_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors | None) -> int:
        return sum(4 * weight.size for weight in {weight for op in ops for weight in op.weights.values()})

    def free_bytes(self) -> int | None:
        return free_host_bytes()

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes

    def resize_arena(self, nbytes: int) -> None:
        self._arena = np.empty(nbytes, np.uint8)

    def load(self, tensors: Tensors, precision: Precision) -> Weights:
        return ReferenceWeights(tensors)

    def bind(self, plan: Plan, weights: Weights) -> Program:
        assert isinstance(weights, ReferenceWeights)
        return ReferenceProgram(plan, weights, self._arena)

    @contextmanager
    def active(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # NaN is looked for in results, and reported there
            yield

    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        random = np.random.default_rng(0)
        shaped: dict[str, Value | Weight] = {**op.operands, **op.weights}
        given = {field: random.standard_normal(item.shape, np.float32) for field, item in shaped.items()}
        start = time.perf_counter()
        evaluate(op, given)
        return dict.fromkeys(kernels, time.perf_counter() - start)
