"""Lays out the ring of slots through which a plan's streamed weights pass.

A routine's calls are cut into segments whose weights fit a slot. While one segment runs, the next is filled.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from impasto.graph.ops import Op
from impasto.graph.placement import Buffer, off_seams
from impasto.graph.plan import AwaitSlot, FillSlot, Move, Plan, Routine, Streamed
from impasto.graph.values import aligned

SLOTS = 2
SLOT_NAME = "weights slot"


def weights_key(op: Op) -> Hashable:
    """Ops with equal keys read the same packed weights, as the bands of one layer do."""
    return tuple(op.weights.values())


def with_ring(plan: Plan, sizes: Mapping[Op, int]) -> Plan:
    """The plan with these ops' weights, which take so many bytes, streamed.

    Each routine has its own ring, above its temporaries, with slots as large as its largest op needs.
    """
    floor = max((plan.offset(port) + aligned(port.nbytes(plan.precision)) for port in plan.ports), default=0)
    routines = {name: _ringed(routine, sizes, floor, plan.chunk_bytes) for name, routine in plan.routines.items()}
    end = max((buffer.end for routine in routines.values() for buffer in routine.buffers), default=floor)
    return replace(plan, routines=routines, arena_bytes=end)


def _ringed(routine: Routine, sizes: Mapping[Op, int], floor: int, chunk_bytes: int | None) -> Routine:
    slot_bytes = max((aligned(sizes[call.op]) for call in routine.calls if call.op in sizes), default=0)
    top, slots = max((buffer.end for buffer in routine.buffers), default=floor), list[Buffer]()
    calls, moves = list(routine.calls), dict(routine.moves)
    segments: list[dict[Hashable, Streamed]] = []
    free = last_call = 0  # the next offset in the newest segment's slot, and the last call that reads that segment

    def add(index: int, move: Move) -> None:
        moves[index] = (*moves.get(index, ()), move)

    released: list[int] = []  # for each segment but the newest, the call before which its slot is free again
    for index, call in enumerate(routine.calls):
        if (nbytes := sizes.get(call.op)) is None:
            continue
        key, number = weights_key(call.op), len(segments)
        if not segments or (key not in segments[-1] and free + nbytes > slots[(number - 1) % SLOTS].end):
            if number < SLOTS:
                offset = off_seams(slots[-1].end if slots else top, slot_bytes, chunk_bytes)
                slots.append(Buffer(SLOT_NAME, slot_bytes, 0, len(calls) - 1, offset))
            released += [last_call + 1] if segments else []
            add(released[number - SLOTS] if number >= SLOTS else 0, FillSlot(number))
            add(index, AwaitSlot(number))
            segments.append({})
            free = slots[number % SLOTS].offset
        if key not in segments[-1]:
            segments[-1][key] = Streamed(call.op, free, nbytes)
            free += aligned(nbytes)
        calls[index], last_call = replace(call, weights_offset=segments[-1][key].offset), index
    filled = tuple(tuple(segment.values()) for segment in segments)
    # Fills go first, so that none waits behind another segment's arrival.
    ordered = {index: tuple(sorted(own, key=lambda move: isinstance(move, AwaitSlot))) for index, own in moves.items()}
    return replace(routine, calls=tuple(calls), buffers=(*routine.buffers, *slots), moves=ordered, segments=filled)
