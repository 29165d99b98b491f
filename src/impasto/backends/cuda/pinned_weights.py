"""The host's copies of streamed weights: packed, merged with their LoRAs, and pinned.

They outlast their network's release, since a small card releases the denoiser for every decode.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from weakref import WeakKeyDictionary

import torch

from impasto.backends.cuda.packing import Packing
from impasto.backends.cuda.pinning import pinned_blocks
from impasto.backends.cuda.weights import CudaWeights
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, Reuse, Streamed
from impasto.graph.values import Precision
from impasto.tensors.stored import Tensors


class PinnedWeights:
    def __init__(self, device: torch.device) -> None:
        self._device, self._most_bytes = device, 0
        self._blocks: dict[Hashable, torch.Tensor] = {}  # the least recently bound first
        self._users: WeakKeyDictionary[CudaWeights, set[Hashable]] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.values())

    def limit(self, nbytes: int) -> None:
        """Hold no more than this from now on, but for what loaded networks use already."""
        self._most_bytes = nbytes
        self._evicted(nbytes, ())

    def clear(self) -> None:
        self._blocks.clear()
        self._users.clear()

    def of(self, plan: Plan, weights: CudaWeights, arena: torch.Tensor) -> dict[Op, torch.Tensor]:
        """Copies of as many of the plan's streamed weights as the limit allows. New ones are packed in their slots."""
        keys, used, chosen = dict[Op, Hashable](), self._used(), dict[Hashable, Streamed]()
        room = self._most_bytes - sum(self._blocks[key].nbytes for key in used)
        for reuse in (Reuse.EVERY_STEP, Reuse.SOMETIMES):
            streamed = [each for own in plan.routines.values() if own.reuse == reuse for each in chain(*own.segments)]
            keys |= {each.op: _key(each.op, plan.precision, weights.tensors) for each in streamed}
            wanted = {key: each for each in streamed if (key := keys[each.op]) not in used and key not in chosen}
            chosen |= (more := _evenly(wanted, room))
            room -= sum(each.nbytes for each in more.values())
        if new := {key: each for key, each in chosen.items() if key not in self._blocks}:
            packings = [(Packing.of(each.op), each.offset) for each in new.values()]
            places = [(packing, packing.place(arena, offset, plan.precision)) for packing, offset in packings]
            with closing(weights.filling(places, keep=False)) as packing:
                self._add(
                    new, chosen, (arena[at : at + n] for (_, at, n), _ in zip(new.values(), packing, strict=True))
                )
        found = {op: key for op, key in keys.items() if key in self._blocks}
        self._users.setdefault(weights, set()).update(found.values())
        for key in found.values():
            self._blocks[key] = self._blocks.pop(key)
        return {op: self._blocks[key] for op, key in found.items()}

    def _add(
        self, new: Mapping[Hashable, Streamed], wanted: Collection[Hashable], packed: Iterator[torch.Tensor]
    ) -> None:
        """Pinning is slow, so after a change of LoRAs or checkpoints the old copies' memory is used again."""
        sizes = [each.nbytes for each in new.values()]
        reused = _matched(sizes, self._evicted(self._most_bytes - sum(sizes), wanted))
        missing = [nbytes for nbytes, block in zip(sizes, reused, strict=True) if block is None]
        with closing(pinned_blocks(missing, self._device)) as fresh:
            for key, block, slot in zip(new, reused, packed, strict=True):
                self._blocks[key] = (next(fresh) if block is None else block).copy_(slot, non_blocking=True)

    def _used(self) -> set[Hashable]:
        return set().union(*self._users.values())

    def _evicted(self, most_bytes: int, wanted: Collection[Hashable]) -> list[torch.Tensor]:
        """Take out copies that nothing uses until no more than `most_bytes` are left."""
        excess, used, evicted = self.nbytes - most_bytes, self._used(), []
        for key in [key for key in self._blocks if key not in used and key not in wanted]:
            if excess > 0:
                evicted.append(self._blocks.pop(key))
                excess -= evicted[-1].nbytes
        return evicted


def _key(op: Op, precision: Precision, tensors: Tensors) -> Hashable:
    packing = Packing.of(op)
    return packing, precision, *(tensors[name] for each in packing.weights for name in each.names)


def _evenly(wanted: Mapping[Hashable, Streamed], room: int) -> dict[Hashable, Streamed]:
    """Those that fit in `room`, spread so that the threads can read the others from the file in between."""
    total, earned, chosen = sum(each.nbytes for each in wanted.values()), 0, {}
    for key, each in wanted.items():
        earned += room * each.nbytes
        if earned >= total * each.nbytes:
            earned -= total * each.nbytes
            chosen[key] = each
    return chosen


def _matched(sizes: Sequence[int], blocks: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """For each size a block that has it, while there are such."""
    by_size = defaultdict(list)
    for block in blocks:
        by_size[block.nbytes].append(block)
    return [by_size[nbytes].pop() if by_size[nbytes] else None for nbytes in sizes]
