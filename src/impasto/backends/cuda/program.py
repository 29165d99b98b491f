"""A plan bound to addresses: each routine is one CUDA graph."""

from collections.abc import Callable, Iterator

import torch

from impasto.backends.base import Array, Program
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Site, tensors_at
from impasto.backends.cuda.weights import CudaWeights
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import Value


class CudaProgram(Program):
    def __init__(self, plan: Plan, weights: CudaWeights, arena: torch.Tensor, card: Card) -> None:
        self.plan, self._weights, self._arena, self._card = plan, weights, arena, card
        self._tensors: dict[Value, dict[str, torch.Tensor]] = {}
        self.replays: dict[RoutineKey, Callable[[], None]] = {}
        self.held: list[object] = []  # what the graphs point into, other than the arena and the weights

    def sites(self, routine: RoutineKey) -> Iterator[Site[Op]]:
        for call in self.plan.routines[routine].calls:
            tensors = dict(self._weights[call.op])
            for field, value in {"out": call.op.out, **call.op.operands}.items():
                tensors |= {field + suffix: tensor for suffix, tensor in self._placed(value).items()}
            scratch = self._arena[call.scratch_offset : call.scratch_offset + call.scratch_bytes]
            yield Site(call.op, self._card, tensors, scratch)

    def port(self, value: Value) -> torch.Tensor:
        return self._placed(value)[""]

    def run(self, routine: RoutineKey) -> None:
        self.replays[routine]()

    def read(self, value: Value) -> Array:
        return self.port(value).to(torch.float32, copy=True)

    def _placed(self, value: Value) -> dict[str, torch.Tensor]:
        if value not in self._tensors:
            self._tensors[value] = tensors_at(self._arena, self.plan.offset(value.root), value, self.plan.precision)
        return self._tensors[value]
