"""Owns what a pipeline holds on its device: each network's weights, the one arena, and a bounded cache of programs."""

import math
import traceback
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

from cachetools import LRUCache

from impasto.backends.base import Array, Program, Weights
from impasto.errors import OutOfMemoryError
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import Value
from impasto.graph.weight import BlockType, Weight, WeightFormat
from impasto.runtime.planner import Planned, Planner
from impasto.runtime.stage import Slot, Stage
from impasto.runtime.streaming import Residents, Streamer
from impasto.tensors.dither import dithered
from impasto.tensors.quantised import quantised, widened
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

    def write_parts(self, parts: Mapping[Value, Any]) -> None:
        self._first.write_parts(parts)

    def read(self, value: Value) -> Array:
        return self._first.read(value)


class Executor:
    def __init__(
        self,
        planner: Planner,
        tensors: Mapping[str, Tensors] | None,
        block_type: BlockType | None = None,
        *,
        exact: bool = False,
    ) -> None:
        """`tensors` are by network. Without a network's, it can only say how much memory its stages take.

        With `exact`, quantised weights that the back end cannot keep are widened to float32, not to 16 bits.
        """
        self.planner, self.backend, self._block_type, self._exact = planner, planner.backend, block_type, exact
        self.tensors = dict(tensors or {})
        self._formats: dict[Slot, frozenset[tuple[str, WeightFormat]]] = {}
        self._weights_bytes: LRUCache[Hashable, int] = LRUCache(64)
        self._streamed: LRUCache[Stage, Planned] = LRUCache(64)
        self._streamers: LRUCache[Stage, Streamer] = LRUCache(16)
        self._residents: Residents = {}
        self._packing_bytes: dict[Slot, int] = {}
        self._weights: dict[Slot, Weights] = {}
        self._programs: LRUCache[Stage, Bound] = LRUCache(MOST_PROGRAMS)

    def __getitem__(self, stage: Stage) -> Bound:
        return self._programs[stage]

    def plan(self, stage: Stage) -> Planned:
        """The stage's plan for the formats that its weights have here."""
        if (share := stage.slots[0].resident) == 1:
            formats = ((slot, self._formats_in(slot, stage)) for slot in stage.slots)
            return self.planner.plan(stage, frozenset(pair for pair in formats if pair[1]))
        if stage not in self._streamed:
            self._streamed[stage] = self.streamer(stage).planned(share, self._residents)
        return self._streamed[stage]

    def streamer(self, stage: Stage) -> Streamer:
        """The graphs do not depend on the resident share, so trying another plans none again."""
        if (whole := replace(cast(Any, stage), resident=1.0)) not in self._streamers:
            planned = self.plan(whole)
            tensors = {slot: self._stored_or_assumed(slot, _weights_of(planned.ops_in(slot))) for slot in planned.slots}
            self._streamers[whole] = Streamer(planned, self.backend, tensors)
        return self._streamers[whole]

    @property
    def held_bytes(self) -> int:
        return self.backend.arena_bytes + self._packed_bytes(self._weights)

    def arena_bytes(self, stages: Sequence[Stage]) -> int:
        return max(self.plan(stage).plan.arena_bytes for stage in stages)

    def weights_bytes(self, stages: Sequence[Stage], network: str | None = None) -> int:
        """The packed size of the resident weights that the stages read, or of one network's among them."""
        if (key := (tuple(stages), network)) not in self._weights_bytes:
            plans, total = [self.plan(stage) for stage in stages], 0
            for slot in {slot for planned in plans for slot in planned.slots if network in (None, slot.network)}:
                ops = [op for planned in plans for op in planned.resident_ops_in(slot)]
                total += self.backend.weights_bytes(
                    ops, slot.precision, self._stored_or_assumed(slot, _weights_of(ops))
                )
            self._weights_bytes[key] = total
        return self._weights_bytes[key]

    def packing_bytes(self, stages: Sequence[Stage]) -> int:
        """The most that packing one of the stages' weights takes on the device for a moment."""
        most = 0
        for planned in map(self.plan, stages):
            for slot in planned.slots:
                if (whole := slot._replace(resident=1.0)) not in self._packing_bytes:
                    tensors = self._stored_or_assumed(slot, _weights_of(ops := planned.ops_in(slot)))
                    self._packing_bytes[whole] = self.backend.packing_bytes(ops, slot.precision, tensors)
                most = max(most, self._packing_bytes[whole])
        return most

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
            needed = {slot for stage in stages for slot in stage.slots}
            idle = [slot for slot in self._weights if slot not in needed]
            if self.weights_bytes(stages) + self._packed_bytes(idle) + arena > room:
                self._release(idle)
                arena = self.arena_bytes(stages)
        if arena != self.backend.arena_bytes:
            self._programs.clear()  # they hold addresses in the old arena
            self.backend.resize_arena(arena)
        if len(stages) > self._programs.maxsize:
            self._programs = LRUCache(len(stages))

        # Looking a program up marks it as used, so that binding the others does not push it out.
        unbound = [stage for stage in dict.fromkeys(stages) if self._programs.get(stage) is None]
        for stage in unbound:
            on_bind(stage)
            if stage is unbound[0] and unbound[1:] and not self.backend.runs_only_engines:
                self.backend.anticipate([self.plan(each).plan for each in unbound])
            self._programs[stage] = self._bind(self.plan(stage))

    def switch(self, tensors: Mapping[str, Tensors]) -> None:
        """Take other tensors for these networks: another checkpoint's, or the same with other LoRAs.

        Where the shapes and formats are the same, programs stay bound, because the weights stay in place. A slot
        that streams is released, since its plans depend on the tensors.
        """
        changed = {network: new for network, new in tensors.items() if new is not self.tensors.get(network)}
        slots = [slot for slot in self._weights if slot.network in changed]
        try:
            for slot in slots:
                new = self._stored(slot, changed[slot.network])
                fits = slot.resident == 1 and _same_sizes(self.tensors[slot.network], new)
                if not (fits and self._formats[slot] == self._formats_of(new) and self._weights[slot].replace(new)):
                    self._release([slot])
        except BaseException:  # half of each is neither: read the old ones again when they are needed
            self._release(slots)
            raise
        if changed:
            self.tensors = self.tensors | changed
            self._weights_bytes.clear()
            self._streamed.clear()
            self._streamers.clear()
            for by_slot in (self._residents, self._packing_bytes):
                for slot in [slot for slot in by_slot if slot.network in changed]:
                    del by_slot[slot]
            for slot in [slot for slot in self._formats if slot.network in changed and slot not in self._weights]:
                del self._formats[slot]

    def network_bytes(self, network: str) -> int:
        return self._packed_bytes([slot for slot in self._weights if slot.network == network])

    def rename(self, network: str, name: str | None) -> None:
        """Keep a network's packed weights under another name, or with None release them.

        Under a name that no stage uses they are idle, so `prepare` releases them when it needs their room. The
        resident part of a network that streams is not kept, since another part might be chosen next time.
        """
        for slot in [slot for slot in self._weights if slot.network == network]:
            weights = self._weights[slot]
            self._release([slot])
            if name is not None and slot.resident == 1:
                renamed = slot._replace(network=name)
                self._weights[renamed], self._formats[renamed] = weights, self._formats[slot]
            self._formats.pop(slot, None)

    def release_all(self) -> None:
        self._release(list(self._weights))
        self.backend.resize_arena(0)

    def _bind(self, planned: Planned) -> Bound:
        plan, programs = planned.plan, []
        for slot, routines in planned.slots.items():
            if slot not in self._weights:
                self._weights[slot] = self.backend.load(self._stored(slot, self.tensors[slot.network]), slot.precision)
            own = plan if len(planned.slots) == 1 else replace(plan, routines={n: plan.routines[n] for n in routines})
            programs.append(self.backend.bind(own, self._weights[slot]))
        return Bound(planned, programs[0] if len(programs) == 1 else _Ensemble(plan, programs))

    def _stored(self, slot: Slot, tensors: Tensors) -> Tensors:
        tensors = widened(tensors) if self._exact else tensors
        tensors = quantised(tensors, self._block_type) if self._block_type and slot.quantisable else tensors
        return dithered(tensors) if slot.precision == "bf16" else tensors

    def _stored_or_assumed(self, slot: Slot, weights: Iterable[Weight]) -> Tensors:
        return self._stored(slot, self.tensors.get(slot.network) or assumed_tensors(weights))

    def _formats_in(self, slot: Slot, stage: Stage) -> frozenset[tuple[str, WeightFormat]]:
        if slot not in self._formats:
            known = self._block_type or self.tensors.get(slot.network)
            tensors = self._stored_or_assumed(slot, _weights_in(stage, slot)) if known else {}
            self._formats[slot] = self._formats_of(tensors)
        return self._formats[slot]

    def _formats_of(self, tensors: Tensors) -> frozenset[tuple[str, WeightFormat]]:
        return frozenset(formats_of(tensors, self.backend.weight_formats).items())

    def _packed_bytes(self, slots: Collection[Slot]) -> int:
        return sum(self._weights[slot].nbytes for slot in slots)

    def _release(self, slots: Collection[Slot]) -> None:
        for stage in [stage for stage in self._programs if not set(stage.slots).isdisjoint(slots)]:
            del self._programs[stage]
        for slot in slots:
            self._weights.pop(slot, None)


def _weights_of(ops: Iterable[Op]) -> Iterator[Weight]:
    return (weight for op in ops for weight in op.weights.values())


def _weights_in(stage: Stage, slot: Slot) -> Iterator[Weight]:
    """A generator, so that the stage's graphs are built only if the weights are asked for."""
    for part in stage.parts():
        yield from part.graph.weights if part.slot == slot else ()


def _drop_locals(error: BaseException | None) -> None:
    """The frames of a stopped job hold its weights and arena for as long as anyone keeps the exception."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _same_sizes(old: Tensors, new: Tensors) -> bool:
    return all(name in new and math.prod(new[name].shape) == math.prod(tensor.shape) for name, tensor in old.items())
