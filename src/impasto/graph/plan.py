"""The memory planner: from graphs to lists of kernel calls with offsets into one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeVar

from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.placement import Buffer, off_seams, place
from impasto.graph.runs import runs_in_place
from impasto.graph.values import Precision, Value, aligned

RoutineKey = Hashable  # whoever makes a plan names its routines; back ends only look them up
KeyT = TypeVar("KeyT", bound=RoutineKey)


@dataclass(frozen=True)
class Call:
    op: Op
    kernel: str
    scratch_offset: int
    scratch_bytes: int
    weights_offset: int | None = None  # where in the arena the op's weights lie, if they are streamed


@dataclass(frozen=True)
class Transfer:
    """A copy between the arena and a position in the spill file."""

    offset: int
    nbytes: int
    position: int


class Spill(Transfer):
    """A copy to the file."""


class Restore(Transfer):
    """A copy from the file."""


@dataclass(frozen=True)
class FillSlot:
    """The filling of a slot with this segment's weights may start, since no earlier call has need of the slot."""

    segment: int


@dataclass(frozen=True)
class AwaitSlot:
    """The next call needs this segment's weights."""

    segment: int


Move = Spill | Restore | FillSlot | AwaitSlot


class Streamed(NamedTuple):
    """The place of one op's weights in a slot."""

    op: Op
    offset: int
    nbytes: int


class Reuse(IntEnum):
    """How often a job runs a routine, and so how much it gains by having the routine's streamed weights at hand."""

    ONCE = 0
    SOMETIMES = 1
    EVERY_STEP = 2


@dataclass(frozen=True)
class Routine:
    calls: tuple[Call, ...]
    buffers: tuple[Buffer, ...]
    moves: Mapping[int, tuple[Move, ...]] = field(default_factory=dict)  # by the call that they come before
    segments: tuple[tuple[Streamed, ...], ...] = ()  # the weights that are in a slot together
    spill_bytes: int = 0
    releases: tuple[int, ...] = ()  # for each segment, the call after the last that reads it
    reuse: Reuse = Reuse.ONCE

    def steps(self) -> Iterator[Call | Move]:
        """All that running the routine takes, in order."""
        for index, call in enumerate(self.calls):
            yield from self.moves.get(index, ())
            yield call
        yield from self.moves.get(len(self.calls), ())

    def live_bytes(self) -> list[int]:
        """The bytes of temporaries that are in use during each call."""
        changes = [0] * (len(self.calls) + 1)
        for buffer in self.buffers:
            changes[buffer.first] += buffer.nbytes
            changes[buffer.last + 1] -= buffer.nbytes
            if donor := buffer.donor:
                shared = min(buffer.end, donor.end) - donor.offset
                changes[buffer.first] -= shared
                changes[donor.last + 1] += shared
        return list(accumulate(changes[:-1]))


@dataclass(frozen=True, eq=False)
class Plan:
    """Routines that run in any order and hand values to each other.

    The routines' inputs and outputs, the ports, come first in the arena, and no routine overwrites its inputs. All
    that follows is temporary, and each routine has the whole of it.
    """

    precision: Precision
    routines: Mapping[RoutineKey, Routine]
    offsets: Mapping[Value, int]
    ports: tuple[Value, ...]
    conditioning_bytes: int  # the part of the arena that holds hoisted results
    arena_bytes: int
    chunk_bytes: int | None = None  # nothing of this size or less lies across a multiple of it

    def offset(self, value: Value) -> int:
        """Bytes from the start of the arena to the first element of a value or view."""
        return self.offsets[value.root] + value.start * value.item_bytes(self.precision)

    @cached_property
    def peak(self) -> Call:
        """The call during which most is in use."""
        live = (
            pair for routine in self.routines.values() for pair in zip(routine.live_bytes(), routine.calls, strict=True)
        )
        return max(live, key=lambda pair: pair[0])[1]

    @cached_property
    def largest_bytes(self) -> int:
        """The size of the largest port, temporary or scratch. A device has to allocate as much at once."""
        temporaries = (buffer.nbytes for routine in self.routines.values() for buffer in routine.buffers)
        return max((*temporaries, *(aligned(port.nbytes(self.precision)) for port in self.ports)), default=0)

    def calls(self) -> Iterator[Call]:
        for routine in self.routines.values():
            yield from routine.calls

    def resident_ops(self) -> list[Op]:
        """The ops whose weights are not streamed."""
        return [call.op for call in self.calls() if call.weights_offset is None]


def make_plan(
    graphs: Mapping[KeyT, Graph],
    precision: Precision,
    choose: Callable[[Op], tuple[str, int]],
    conditioning: Collection[Value] = (),
    chunk_bytes: int | None = None,
) -> Plan:
    """`choose` gives an op's kernel and the bytes of scratch that it needs. `chunk_bytes`, a multiple of the alignment,
    is for a device whose arena has to be several allocations."""
    ports = tuple(dict.fromkeys(v for graph in graphs.values() for v in (*graph.inputs, *graph.outputs.values())))
    offsets, floor = {}, 0
    for port in ports:
        nbytes = aligned(port.nbytes(precision))
        offsets[port] = off_seams(floor, nbytes, chunk_bytes)
        floor = offsets[port] + nbytes

    routines: dict[RoutineKey, Routine] = {}
    for name, given in graphs.items():
        graph = given if given.bands else replace(given, bands=runs_in_place(given, precision, set(ports)))
        homes = _lifetimes(graph, precision, set(ports), chunk_bytes)
        choices = [choose(op) for op in graph.ops]
        scratch = [Buffer(f"{op.name} scratch", aligned(choices[i][1]), i, i) for i, op in enumerate(graph.ops)]
        buffers = [*dict.fromkeys(homes.values()), *(s for s in scratch if s.nbytes)]
        place(buffers, floor, chunk_bytes)
        offsets.update({value: home.offset for value, home in homes.items()})
        for value, band in graph.bands.items():
            if band.whole not in graph.spilled:
                offsets[value] = offsets[band.whole] + band.start * value.item_bytes(precision)
        calls = (Call(op, choices[i][0], scratch[i].offset, choices[i][1]) for i, op in enumerate(graph.ops))
        moves, spill_bytes = _transfers(graph, precision, offsets)
        routines[name] = Routine(tuple(calls), tuple(buffers), moves, spill_bytes=spill_bytes)

    end = max((buffer.end for routine in routines.values() for buffer in routine.buffers), default=floor)
    hoisted = sum(aligned(port.nbytes(precision)) for port in ports if port in conditioning)
    return Plan(precision, routines, offsets, ports, hoisted, end, chunk_bytes)


def _lifetimes(graph: Graph, precision: Precision, ports: set[Value], chunk_bytes: int | None) -> dict[Value, Buffer]:
    """A buffer for each temporary. An op that works in place takes over the buffer of an input that dies there.

    A band lies in its whole's buffer, unless that is spilled. It then has its own, from the call that first touches it.
    """

    def owner(value: Value) -> Value:
        return value.root if (whole := graph.whole(value)) in graph.spilled else whole

    last_use = {owner(value): index for index, op in enumerate(graph.ops) for value in (op.out, *op.operands.values())}
    homes: dict[Value, Buffer] = {}
    for index, op in enumerate(graph.ops):
        read, out = [owner(value) for value in op.operands.values()], owner(op.out)
        for new in read:  # a band that is restored, or a second result
            if new not in homes and new not in ports:
                homes[new] = Buffer(new.name, aligned(new.nbytes(precision)), index, last_use[new])
        if out in ports or out in homes:
            continue
        donor = op.operands.get(op.in_place or "")
        if (
            donor in homes
            and out is op.out
            and last_use[donor] == index
            and donor.shape == out.shape
            and read.count(donor) == 1
        ):
            home = homes[donor]
            home.nbytes = max(home.nbytes, aligned(out.nbytes(precision)))
        else:
            home = Buffer(op.name, aligned(out.nbytes(precision)), index, index)
            if overlay := graph.overlays.get(out):
                home.lay_over(homes[overlay.donor], aligned(overlay.lead * out.item_bytes(precision)), chunk_bytes)
        home.last = last_use[out]
        homes[out] = home
    return homes


def _transfers(
    graph: Graph, precision: Precision, offsets: Mapping[Value, int]
) -> tuple[dict[int, tuple[Move, ...]], int]:
    """The moves of the spilled values' bands, and the size of the file, in which values that never meet share bytes."""
    places: dict[Value, Buffer] = {}
    touched: dict[Value, tuple[int, bool]] = {}  # each band's first call, and whether that writes it
    for index, op in enumerate(graph.ops if graph.spilled else ()):
        for value in (op.out, *op.operands.values()):
            if (whole := graph.whole(value)) in graph.spilled and value.root in graph.bands:
                places.setdefault(
                    whole, Buffer(whole.name, aligned(whole.nbytes(precision)), index, index)
                ).last = index
                touched.setdefault(value.root, (index, value is op.out))
    place(list(places.values()), 0, None)

    moves: dict[int, tuple[Move, ...]] = defaultdict(tuple)
    for value, (
        index,
        written,
    ) in touched.items():  # in order of calls, so a call's spill comes before the next's restores
        band = graph.bands[value]
        copy = (
            offsets[value],
            value.nbytes(precision),
            places[band.whole].offset + band.start * value.item_bytes(precision),
        )
        moves[index + written] += (Spill(*copy) if written else Restore(*copy),)
    return dict(moves), max((each.end for each in places.values()), default=0)
