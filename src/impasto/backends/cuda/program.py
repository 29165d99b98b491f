"""A plan bound to addresses: each routine is one CUDA graph, or one between each two spills."""

from collections.abc import Callable, Iterator

import torch

from impasto.backends.base import Array, Program
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Site, tensors_at
from impasto.backends.cuda.weights import CudaWeights
from impasto.backends.moves import Mover
from impasto.graph.ops import Op
from impasto.graph.plan import Move, Plan, RoutineKey, Spill, Transfer
from impasto.graph.values import Value


class CudaProgram(Program):
    def __init__(self, plan: Plan, weights: CudaWeights, arena: torch.Tensor, card: Card) -> None:
        self.plan, self._weights, self._arena, self._card = plan, weights, arena, card
        self._tensors: dict[Value, dict[str, torch.Tensor]] = {}
        self.replays: dict[RoutineKey, dict[int, Callable[[], None]]] = {}  # by the call that each starts at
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
        own = self.plan.routines[routine]
        with Mover(own, lambda segment: None) as mover:
            for first, replay in self.replays[routine].items():
                for move in own.moves.get(first, ()):
                    self._move(move, mover)
                replay()

    def read(self, value: Value) -> Array:
        return self.port(value).to(torch.float32, copy=True)

    def _move(self, move: Move, mover: Mover[None]) -> None:
        assert isinstance(move, Transfer)  # this back end streams no weights
        band = self._arena[move.offset : move.offset + move.nbytes]
        if isinstance(move, Spill):
            mover.spill(band.cpu().numpy().data, move.position)
        else:
            mover.restore((staged := torch.empty(move.nbytes, dtype=torch.uint8)).numpy().data, move.position)
            band.copy_(staged)

    def _placed(self, value: Value) -> dict[str, torch.Tensor]:
        if value not in self._tensors:
            self._tensors[value] = tensors_at(self._arena, self.plan.offset(value.root), value, self.plan.precision)
        return self._tensors[value]
