"""Lays out the ring of slots through which a plan's streamed weights pass.

A routine's calls are cut into segments whose weights fit a slot. While one segment runs, the next ones are filled.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from impasto.graph.ops import Op
from impasto.graph.placement import Buffer, off_seams
from impasto.graph.plan import AwaitSlot, FillSlot, Move, Plan, Reuse, Routine, RoutineKey, Streamed
from impasto.graph.values import aligned

SLOT_NAME = "weights slot"


def weights_key(op: Op) -> Hashable:
    """Ops with equal keys read the same packed weights, as the bands of one layer do."""
    return tuple(op.weights.values())


def with_ring(
    plan: Plan, sizes: Mapping[Op, int], slots: int = 2, reuse: Mapping[RoutineKey, Reuse] | None = None
) -> Plan:
    """The plan with these ops' weights, which take so many bytes, streamed.

    Each routine has its own ring, with slots as large as its largest op needs. The routines that run most often get
    `slots`, above the temporaries of them all, so that one's can be filled while another runs. The others get as many
    as then fit, and one at least.
    """
    floor = max((plan.offset(port) + aligned(port.nbytes(plan.precision)) for port in plan.ports), default=0)
    routines = {name: replace(own, reuse=(reuse or {}).get(name, own.reuse)) for name, own in plan.routines.items()}
    tops = {name: max((buffer.end for buffer in own.buffers), default=floor) for name, own in routines.items()}
    largest = {
        name: nbytes
        for name, own in routines.items()
        if (nbytes := max((aligned(sizes[call.op]) for call in own.calls if call.op in sizes), default=0))
    }
    most = max((routines[name].reuse for name in largest), default=Reuse.ONCE)
    frequent, end = [name for name in largest if routines[name].reuse == most], max(tops.values(), default=floor)
    for name in sorted(largest, key=lambda name: name not in frequent):
        top = max(tops[each] for each in frequent) if name in frequent else tops[name]
        count = slots if name in frequent else max(1, min(slots, (end - top) // largest[name]))
        routines[name] = _ringed(routines[name], sizes, _slots(top, largest[name], count, plan.chunk_bytes))
        end = max(end, routines[name].buffers[-1].end)
    return replace(plan, routines=routines, arena_bytes=end)


def _slots(top: int, nbytes: int, count: int, chunk_bytes: int | None) -> list[Buffer]:
    slots: list[Buffer] = []
    for _ in range(count):
        slots.append(Buffer(SLOT_NAME, nbytes, 0, 0, off_seams(slots[-1].end if slots else top, nbytes, chunk_bytes)))
    return slots


def _ringed(routine: Routine, sizes: Mapping[Op, int], slots: list[Buffer]) -> Routine:
    calls, moves, count = list(routine.calls), dict(routine.moves), len(slots)
    segments: list[dict[Hashable, Streamed]] = []
    releases: list[int] = []
    free = 0  # the next offset in the newest segment's slot

    def add(index: int, move: Move) -> None:
        moves[index] = (*moves.get(index, ()), move)

    for index, call in enumerate(routine.calls):
        if (nbytes := sizes.get(call.op)) is None:
            continue
        key, number = weights_key(call.op), len(segments)
        if not segments or (key not in segments[-1] and free + nbytes > slots[(number - 1) % count].end):
            add(releases[number - count] if number >= count else 0, FillSlot(number))
            add(index, AwaitSlot(number))
            segments.append({})
            releases.append(index)
            free = slots[number % count].offset
        if key not in segments[-1]:
            segments[-1][key] = Streamed(call.op, free, nbytes)
            free += aligned(nbytes)
        calls[index], releases[-1] = replace(call, weights_offset=segments[-1][key].offset), index + 1
    used = [replace(slot, last=len(calls) - 1) for slot in slots[: len(segments)]]
    # Fills go first, so that none waits behind another segment's arrival.
    ordered = {index: tuple(sorted(own, key=lambda move: isinstance(move, AwaitSlot))) for index, own in moves.items()}
    return replace(
        routine,
        calls=tuple(calls),
        buffers=(*routine.buffers, *used),
        moves=ordered,
        segments=tuple(tuple(segment.values()) for segment in segments),
        releases=tuple(releases),
    )
