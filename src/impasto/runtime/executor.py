"""Owns what a pipeline holds on its device: each network's weights, the one arena, and a bounded cache of programs."""

import math
import traceback
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from impasto.backends.base import Array, Program, Weights
from impasto.errors import OutOfMemoryError
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes.formats import assign_formats
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import Value
from impasto.graph.weight import BlockType, WeightFormat
from impasto.pipeline.stages import Planned, Planner, Slot, Stage
from impasto.tensors.quantised import quantised
from impasto.tensors.stored import Tensors, assumed_tensors, formats_of

MOST_PROGRAMS = 24


class Bound(NamedTuple):
    planned: Planned
    program: Program


class _Ensemble(Program):
    """Several networks in one plan. Each one's routines are bound to its own weights; the ports are common."""

    def __init__(self, plan: Plan, programs: Sequence[Program]) -> None:
        self.plan, self._first = plan, programs[0]
        self._owners = {routine: program for program in programs for routine in program.plan.routines}

    def port(self, value: Value) -> Any:
        return self._first.port(value)

    def run(self, routine: RoutineKey) -> None:
        self._owners[routine].run(routine)

    def write(self, value: Value, array: Array) -> None:
        self._first.write(value, array)

    def read(self, value: Value) -> Array:
        return self._first.read(value)


class Executor:
    def __init__(
        self, planner: Planner, tensors: Mapping[str, Tensors] | None, block_type: BlockType | None = None
    ) -> None:
        """`tensors` are by network. Without a network's, it can only say how much memory its stages take."""
        self.planner, self.backend, self._block_type = planner, planner.backend, block_type
        self._take(tensors or {})
        self._weights: dict[Slot, Weights] = {}
        self._programs: OrderedDict[Stage, Bound] = OrderedDict()

    def __getitem__(self, stage: Stage) -> Bound:
        return self._programs[stage]

    @property
    def held_bytes(self) -> int:
        return self.backend.arena_bytes + self._packed_bytes(self._weights)

    def arena_bytes(self, stages: Sequence[Stage]) -> int:
        return max(self.planner.plan(stage).plan.arena_bytes for stage in stages)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds all use of the device. If it runs out of memory, all is released, so that less can be tried."""
        try:
            with self.backend.active():
                yield
        except MemoryError as error:
            _drop_locals(error)
            self.release_all()
            raise OutOfMemoryError(
                f"{self.backend.device} ran out of memory. Pass --max-memory with what is really free, "
                "and Impasto will fit the job into that, or ask for a smaller size."
            ) from error

    def prepare(
        self, stages: Sequence[Stage], room: int | None = None, on_bind: Callable[[Stage], None] = lambda stage: None
    ) -> None:
        """Make these stages ready to run in any order. What they do not need is kept while all fits in `room` bytes."""
        arena = max(self.arena_bytes(stages), self.backend.arena_bytes)
        if room is not None and (self.held_bytes > room or not all(stage in self._programs for stage in stages)):
            needed = {slot for stage in stages for slot in self.planner.plan(stage).slots}
            idle = [slot for slot in self._weights if slot not in needed]
            if self.weights_bytes(tuple(stages), None) + self._packed_bytes(idle) + arena > room:
                self._release(idle)
                arena = self.arena_bytes(stages)
        if arena != self.backend.arena_bytes:
            self._programs.clear()  # they hold addresses in the old arena
            self.backend.resize_arena(arena)

        for stage in stages:
            if stage not in self._programs:
                on_bind(stage)
                self._programs[stage] = self._bind(self.planner.plan(stage))
            self._programs.move_to_end(stage)
        while len(self._programs) > max(MOST_PROGRAMS, len(stages)):
            self._programs.popitem(last=False)

    def switch(self, tensors: Mapping[str, Tensors]) -> None:
        """Take other tensors for these networks: another checkpoint's, or the same with other LoRAs.

        Where the shapes are the same, programs stay bound, because the weights stay in place.
        """
        changed = {network: new for network, new in tensors.items() if new is not self.tensors.get(network)}
        slots = [slot for slot in self._weights if slot.network in changed]
        try:
            for slot in slots:
                old, new = self.tensors[slot.network], changed[slot.network]
                fits = _same_sizes(old, new) and self._formats(slot, old) == self._formats(slot, new)
                if not (fits and self._weights[slot].replace(self._stored(slot, new))):
                    self._release([slot])
        except BaseException:  # half of each is neither: read the old ones again when they are needed
            self._release(slots)
            raise
        if changed:
            self._take(self.tensors | changed)

    def release_all(self) -> None:
        self._release(list(self._weights))
        self.backend.resize_arena(0)

    def _bind(self, planned: Planned) -> Bound:
        plan, programs = planned.plan, []
        for slot, routines in planned.slots.items():
            if slot not in self._weights:
                self._weights[slot] = self.backend.load(self._stored(slot, self.tensors[slot.network]), slot.precision)
            own = plan if len(planned.slots) == 1 else replace(plan, routines={n: plan.routines[n] for n in routines})
            own = _plan_in_formats(own, self._formats(slot, self.tensors[slot.network]))
            programs.append(self.backend.bind(own, self._weights[slot]))
        return Bound(planned, programs[0] if len(programs) == 1 else _Ensemble(plan, programs))

    def _stored(self, slot: Slot, tensors: Tensors) -> Tensors:
        return quantised(tensors, self._block_type) if self._block_type and _takes_blocks(slot) else tensors

    def _formats(self, slot: Slot, tensors: Tensors) -> Mapping[str, WeightFormat]:
        return formats_of(self._stored(slot, tensors), self.backend.weight_formats)

    def _packed_bytes(self, slots: Collection[Slot]) -> int:
        return sum(self._weights[slot].nbytes for slot in slots)

    def _take(self, tensors: Mapping[str, Tensors]) -> None:
        self.tensors = dict(tensors)
        self.weights_bytes = lru_cache(64)(partial(_weights_bytes, self.planner, self.tensors, self._block_type))

    def _release(self, slots: Collection[Slot]) -> None:
        for stage in [s for s, bound in self._programs.items() if not bound.planned.slots.keys().isdisjoint(slots)]:
            del self._programs[stage]
        for slot in slots:
            self._weights.pop(slot, None)


def _drop_locals(error: BaseException | None) -> None:
    """The frames of a stopped job hold its weights and arena for as long as anyone keeps the exception."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _takes_blocks(slot: Slot) -> bool:
    """The networks that make pixels are small, and their errors would show."""
    return slot.network not in ("vae", "taesd", "previewer", "upscaler")


def _in_formats(ops: Sequence[Op], formats: Mapping[str, WeightFormat]) -> Sequence[Op]:
    """Planned ops with their weights' formats. A stack whose parts differ in format is widened."""
    graph = Graph(tuple(ops), {})
    mixed = {w.names[0] for w in graph.weights if len(set(map(formats.get, w.names))) > 1} if formats else set()
    return assign_formats(graph, {name: format for name, format in formats.items() if name not in mixed}).ops


def _plan_in_formats(plan: Plan, formats: Mapping[str, WeightFormat]) -> Plan:
    if not formats:
        return plan
    ops = iter(_in_formats([call.op for call in plan.calls()], formats))
    calls = {key: tuple(replace(call, op=next(ops)) for call in each.calls) for key, each in plan.routines.items()}
    return replace(plan, routines={key: replace(each, calls=calls[key]) for key, each in plan.routines.items()})


def _same_sizes(old: Tensors, new: Tensors) -> bool:
    return all(name in new and math.prod(new[name].shape) == math.prod(tensor.shape) for name, tensor in old.items())


def _weights_bytes(
    planner: Planner,
    tensors: Mapping[str, Tensors],
    block_type: BlockType | None,
    stages: tuple[Stage, ...],
    network: str | None,
) -> int:
    """Of all that the stages read, or of one network among them."""
    plans, total = [planner.plan(stage) for stage in stages], 0
    for slot in {slot for planned in plans for slot in planned.slots if network in (None, slot.network)}:
        ops = [op for planned in plans for op in planned.ops_in(slot)]
        own = tensors.get(slot.network) or None
        if block_type and _takes_blocks(slot):
            own = quantised(own or assumed_tensors(weight for op in ops for weight in op.weights.values()), block_type)
        formats = formats_of(own or {}, planner.backend.weight_formats)
        total += planner.backend.weights_bytes(_in_formats(ops, formats), slot.precision, own)
    return total
