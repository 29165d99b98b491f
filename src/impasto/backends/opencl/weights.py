"""One network's weights on the device, each in buffers of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from impasto.backends.opencl.context import Context
from impasto.backends.opencl.packing import Piece, pack, packed_bytes, pieces, stored_as
from impasto.backends.opencl.tiles import padded
from impasto.backends.weight_store import WeightStore, WeightUse, slot_offsets, weight_uses
from impasto.graph.ops import Op
from impasto.graph.plan import Streamed
from impasto.tensors.stored import Tensors

_Buffers = dict[Piece, Any]


class OpenClWeights(WeightStore[WeightUse, _Buffers]):
    def __init__(self, tensors: Tensors, context: Context) -> None:
        super().__init__(tensors)
        self._context = context

    def buffer(self, piece: Piece) -> Any:
        return self._places[piece.use][piece]

    def slot_offsets(self, op: Op, first: int) -> dict[Piece, int]:
        """Where each piece of a streamed op's weights lies in the arena."""
        offsets, largest = {}, self._context.device.largest_allocation
        for use, offset in slot_offsets(op, first, lambda each: packed_bytes(each.weight, self.tensors)).items():
            column_bytes = packed_bytes(use.weight, self.tensors) // padded(use.weight.shape[0])
            for piece in pieces(use, stored_as(use.weight, self.tensors), largest):
                offsets[piece] = offset + piece.first * column_bytes
        return offsets

    def read_segment(self, segment: Sequence[Streamed]) -> list[tuple[int, NDArray[Any]]]:
        """A segment's pieces, packed on the host, each with its offset in the arena. It does not call the driver."""
        offsets = (pair for op, first, _ in segment for pair in self.slot_offsets(op, first).items())
        return [(at, pack(piece, self.tensors, stored_as(piece.use.weight, self.tensors))) for piece, at in offsets]

    def _units(self, ops: Iterable[Op]) -> list[WeightUse]:
        return weight_uses(ops)

    def _layout(self, unit: WeightUse, tensors: Tensors) -> str:
        return stored_as(unit.weight, tensors)

    def _allocate(self, units: Sequence[WeightUse]) -> tuple[dict[WeightUse, _Buffers], int]:
        """The places start empty. A buffer is made at its first write, since some drivers commit memory at once."""
        return {use: {} for use in units}, sum(packed_bytes(use.weight, self.tensors) for use in units)

    def _fill(self, places: Mapping[WeightUse, _Buffers], old: Tensors | None) -> None:
        """Pack the largest first, so that loading peaks at about the packed size where the device shares our memory.

        Other threads pack a few pieces ahead, but only this one calls the driver: not all are safe with several.
        """
        device, tensors = self._context.device, self.tensors
        ahead = 1 if device.shares_host_memory else 6
        packing: deque[tuple[_Buffers, Piece, Future[NDArray[Any]]]] = deque()
        with ThreadPoolExecutor(ahead) as pool:
            for use in sorted(places, key=lambda use: -use.weight.size):
                for piece in pieces(use, stored := stored_as(use.weight, tensors), device.largest_allocation):
                    packing.append((places[use], piece, pool.submit(pack, piece, tensors, stored)))
                    if len(packing) > ahead:
                        self._upload(*packing.popleft())
            while packing:
                self._upload(*packing.popleft())

    def _upload(self, buffers: _Buffers, piece: Piece, packed: Future[NDArray[Any]]) -> None:
        if piece not in buffers:
            buffers[piece] = self._context.allocate(packed.result().nbytes)
        self._context.write(buffers[piece], 0, packed.result())
