"""The memory planner: from graphs to lists of kernel calls with offsets into one arena."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.values import Precision, Value, aligned

RoutineKey = Hashable  # whoever makes a plan names its routines; back ends only look them up
KeyT = TypeVar("KeyT", bound=RoutineKey)


@dataclass(frozen=True)
class Call:
    op: Op
    kernel: str
    scratch_offset: int
    scratch_bytes: int


@dataclass
class Buffer:
    """A block of the arena that is in use from call `first` to call `last` of its routine, both included."""

    name: str
    nbytes: int
    first: int
    last: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class Routine:
    calls: tuple[Call, ...]
    buffers: tuple[Buffer, ...]

    def live_bytes(self) -> list[int]:
        """The bytes of temporaries that are in use during each call."""
        changes = [0] * (len(self.calls) + 1)
        for buffer in self.buffers:
            changes[buffer.first] += buffer.nbytes
            changes[buffer.last + 1] -= buffer.nbytes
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
        offsets[port] = _off_seams(floor, nbytes, chunk_bytes)
        floor = offsets[port] + nbytes

    routines: dict[RoutineKey, Routine] = {}
    for name, graph in graphs.items():
        homes = _lifetimes(graph, precision, set(ports))
        choices = [choose(op) for op in graph.ops]
        scratch = [Buffer(f"{op.name} scratch", aligned(choices[i][1]), i, i) for i, op in enumerate(graph.ops)]
        buffers = [*{id(home): home for home in homes.values()}.values(), *(s for s in scratch if s.nbytes)]
        _place(buffers, floor, chunk_bytes)
        offsets.update({value: home.offset for value, home in homes.items()})
        calls = (Call(op, choices[i][0], scratch[i].offset, choices[i][1]) for i, op in enumerate(graph.ops))
        routines[name] = Routine(tuple(calls), tuple(buffers))

    end = max((buffer.end for routine in routines.values() for buffer in routine.buffers), default=floor)
    hoisted = sum(aligned(port.nbytes(precision)) for port in ports if port in conditioning)
    return Plan(precision, routines, offsets, ports, hoisted, end, chunk_bytes)


def _lifetimes(graph: Graph, precision: Precision, ports: set[Value]) -> dict[Value, Buffer]:
    """A buffer for each temporary. An op that works in place takes over the buffer of an input that dies there."""
    last_read = {value.root: index for index, op in enumerate(graph.ops) for value in op.operands.values()}
    homes: dict[Value, Buffer] = {}
    for index, op in enumerate(graph.ops):
        if op.out in ports:
            continue
        donor = op.operands.get(op.in_place or "")
        if (
            donor in homes
            and last_read[donor] == index
            and donor.shape == op.out.shape
            and sum(value.root is donor for value in op.operands.values()) == 1
        ):
            home = homes[donor]
            home.nbytes = max(home.nbytes, aligned(op.out.nbytes(precision)))
        else:
            home = Buffer(op.name, aligned(op.out.nbytes(precision)), index, index)
        home.last = last_read.get(op.out, index)
        homes[op.out] = home
    return homes


def _place(buffers: list[Buffer], floor: int, chunk_bytes: int | None) -> None:
    """Give each buffer the lowest offset that is free for its whole life.

    No one order is best on every network, and the sizes are too irregular for an exact search, so try largest first
    and largest area (bytes times calls) first, and keep the smaller result.
    """
    orders = (
        sorted(buffers, key=lambda buffer: -buffer.nbytes),
        sorted(buffers, key=lambda buffer: -buffer.nbytes * (buffer.last - buffer.first + 1)),
    )
    _first_fit(min(orders, key=lambda order: _first_fit(order, floor, chunk_bytes)), floor, chunk_bytes)


def _first_fit(buffers: list[Buffer], floor: int, chunk_bytes: int | None) -> int:
    taken: dict[int, list[tuple[int, int]]] = {}  # call -> the ranges in use during it
    top = floor
    for buffer in buffers:
        life = range(buffer.first, buffer.last + 1)
        buffer.offset = _off_seams(floor, buffer.nbytes, chunk_bytes)
        for start, end in sorted({span for index in life for span in taken.get(index, ())}):
            if buffer.end <= start:
                break
            buffer.offset = _off_seams(max(buffer.offset, end), buffer.nbytes, chunk_bytes)
        for index in life:
            taken.setdefault(index, []).append((buffer.offset, buffer.end))
        top = max(top, buffer.end)
    return top


def _off_seams(offset: int, nbytes: int, chunk_bytes: int | None) -> int:
    """The first offset from this one at which the block lies in one chunk, if any can hold it."""
    if chunk_bytes is None or not chunk_bytes - offset % chunk_bytes < nbytes <= chunk_bytes:
        return offset
    return offset + -offset % chunk_bytes
