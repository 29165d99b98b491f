"""A plan bound to addresses: each routine is one CUDA graph, or one between each two moves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch

from impasto.backends.base import Array, Program
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.feeding import Feeder, Load, Segment
from impasto.backends.cuda.kernel import Site, tensors_at
from impasto.backends.cuda.packing import Packing, Placed
from impasto.backends.cuda.weights import CudaWeights
from impasto.backends.moves import Mover
from impasto.graph.ops import Op
from impasto.graph.plan import AwaitSlot, FillSlot, Plan, Routine, RoutineKey, Spill, Streamed, Transfer
from impasto.graph.ring import SLOT_NAME
from impasto.graph.values import Value


class CudaProgram(Program):
    def __init__(
        self,
        plan: Plan,
        weights: CudaWeights,
        arena: torch.Tensor,
        card: Card,
        feeder: Feeder,
        pinned: Mapping[Op, torch.Tensor],
    ) -> None:
        """`pinned` has the host's copies of streamed weights. The others are packed from their tensors in each run."""
        self.plan, self._weights, self._arena, self._card, self._feeder = plan, weights, arena, card, feeder
        self._tensors: dict[Value, dict[str, torch.Tensor]] = {}
        self.replays: dict[RoutineKey, dict[int, Callable[[], None]]] = {}  # by the call that each starts at
        self.held: list[object] = []  # what the graphs point into, other than the arena and the weights
        self._floor = max((plan.offset(port) + port.nbytes(plan.precision) for port in plan.ports), default=0)
        self._tops = {
            name: max((buffer.end for buffer in own.buffers if buffer.name != SLOT_NAME), default=self._floor)
            for name, own in plan.routines.items()
        }
        self._segments = {
            name: [self._segment(segment, pinned) for segment in own.segments] for name, own in plan.routines.items()
        }
        self._unpinned = {
            name: [(Packing.of(op), self._in_slot(op, at)) for op, at, _ in chain(*own.segments) if op not in pinned]
            for name, own in plan.routines.items()
        }

    def sites(self, routine: RoutineKey) -> Iterator[Site[Op]]:
        for call in self.plan.routines[routine].calls:
            op, offset = call.op, call.weights_offset
            tensors = dict(self._weights[op] if offset is None else self._in_slot(op, offset))
            for field, value in {"out": op.out, **op.operands}.items():
                tensors |= {field + suffix: tensor for suffix, tensor in self._placed(value).items()}
            scratch = self._arena[call.scratch_offset : call.scratch_offset + call.scratch_bytes]
            yield Site(op, self._card, tensors, scratch)

    def port(self, value: Value) -> torch.Tensor:
        self._feeder.touch(self._floor)
        return self._placed(value)[""]

    def run(self, routine: RoutineKey) -> None:
        own = self.plan.routines[routine]
        if own.moves:
            self._run_with_moves(routine, own)
        else:
            self._feeder.touch(self._tops[routine])
            self.replays[routine][0]()

    def write_parts(self, parts: Mapping[Value, torch.Tensor]) -> None:
        torch._foreach_copy_(list(map(self.port, parts)), list(parts.values()))  # in one launch

    def read(self, value: Value) -> Array:
        return self.port(value).to(torch.float32, copy=True)

    def _run_with_moves(self, name: RoutineKey, routine: Routine) -> None:
        released = {index: segment for segment, index in enumerate(routine.releases)}
        with ExitStack() as stack:
            mover = stack.enter_context(Mover(routine, lambda segment: None))
            if routine.segments:
                packer = partial(self._weights.filling, self._unpinned[name], keep=False)
                feed = stack.enter_context(self._feeder.feeding(self._segments[name], packer))
            self._feeder.touch(self._tops[name])
            for first, replay in self.replays[name].items():
                if first in released:
                    feed.release(released[first])
                for move in routine.moves.get(first, ()):
                    if isinstance(move, FillSlot):
                        feed.fill(move.segment)
                    elif isinstance(move, AwaitSlot):
                        feed.wait(move.segment)
                    else:
                        self._transfer(move, mover)
                replay()

    def _transfer(self, move: Transfer, mover: Mover[None]) -> None:
        band = self._arena[move.offset : move.offset + move.nbytes]
        if isinstance(move, Spill):
            mover.spill(band.cpu().numpy().data, move.position)
        else:
            mover.restore((staged := torch.empty(move.nbytes, dtype=torch.uint8)).numpy().data, move.position)
            band.copy_(staged)

    def _segment(self, segment: tuple[Streamed, ...], pinned: Mapping[Op, torch.Tensor]) -> Segment:
        loads = [Load(self._arena[offset : offset + nbytes], pinned.get(op)) for op, offset, nbytes in segment]
        return Segment(segment[0].offset, segment[-1].offset + segment[-1].nbytes, loads)

    def _in_slot(self, op: Op, offset: int) -> Placed:
        return Packing.of(op).place(self._arena, offset, self.plan.precision)

    def _placed(self, value: Value) -> dict[str, torch.Tensor]:
        if value not in self._tensors:
            self._tensors[value] = tensors_at(self._arena, self.plan.offset(value.root), value, self.plan.precision)
        return self._tensors[value]
