"""Deals the tiles of a persistent attention kernel out to pairs of the card's processors; see schedule.cuh."""

import ctypes
from dataclasses import dataclass

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper.sources import Divisor, divisor
from impasto.graph.ops import Attention
from impasto.graph.values import ceil_div

TILE, PAIR = 128, 2  # the queries of a block, and the blocks of a cluster
_HANDOVER_BYTES = 8 * (17 * 32 * 16 + 128)  # of one block
_HANDOVER_KEYS = 512  # a handover takes about as long as so many keys


class ScheduleParams(ctypes.Structure):
    _fields_ = (
        ("handovers", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("tiles", "pairs", "rounds", "share", "longer")),
        *((name, Divisor) for name in ("blocks", "across", "heads", "group")),
    )


@dataclass(frozen=True)
class Schedule:
    op: Attention
    tiles: int
    blocks: int  # of a head's keys
    pairs: int
    rounds: int  # in which each pair takes a whole unit
    shared_out: int = 0  # the blocks of the units after those

    @staticmethod
    def of(op: Attention, card: Card, block: int) -> "Schedule":
        """Where the last round would leave pairs idle, it and the one before are shared out evenly, by keys."""
        tiles, blocks = op.q.images * op.heads * ceil_div(op.queries, TILE), ceil_div(op.keys, block)
        units = ceil_div(tiles, PAIR)
        pairs = min(units, card.clusters[PAIR - 1])
        if -units % pairs * blocks // pairs * block <= _HANDOVER_KEYS:
            return Schedule(op, tiles, blocks, pairs, ceil_div(units, pairs))
        rounds = units // pairs - 1
        return Schedule(op, tiles, blocks, pairs, rounds, (units - rounds * pairs) * blocks)

    @property
    def grid(self) -> tuple[int]:
        return (PAIR * self.pairs,)

    @property
    def scratch_bytes(self) -> int:
        return PAIR * (self.pairs - 1) * _HANDOVER_BYTES if self.shared_out else 0

    def params(self, scratch_address: int) -> ScheduleParams:
        counts = (self.tiles, self.pairs, self.rounds, *divmod(self.shared_out, self.pairs))
        divisors = (self.blocks, ceil_div(self.op.queries, TILE), self.op.heads, self.op.group)
        return ScheduleParams(scratch_address, *counts, *map(divisor, divisors))
