"""One network's weights on the device, each in buffers of its own."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from impasto.backends.base import Weights
from impasto.backends.opencl.context import Context
from impasto.backends.opencl.packing import Piece, Use, pack, uses
from impasto.errors import ModelError
from impasto.graph.ops import Op
from impasto.graph.weight import Weight
from impasto.tensors.stored import Tensors, differs


class OpenClWeights(Weights):
    def __init__(self, tensors: Tensors, context: Context) -> None:
        self.tensors, self._context = tensors, context
        self.buffers: dict[Piece, Any] = {}
        self._packed: set[Use] = set()

    def pack(self, ops: Iterable[Op]) -> None:
        new = [use for use in uses(ops) if use not in self._packed]
        for use in new:
            if not _fits(use.weight, self.tensors):
                raise ModelError(f"{use.weight.names[0]} is not of the size that the model's configuration calls for.")
        self._fill(new)
        self._packed.update(new)

    def replace(self, tensors: Tensors) -> bool:
        if not all(
            _fits(use.weight, tensors) and use.stored(tensors) == use.stored(self.tensors) for use in self._packed
        ):
            return False
        changed = [use for use in self._packed if differs(use.weight, self.tensors, tensors)]
        self.tensors = tensors
        self._fill(changed)
        return True

    def _fill(self, wanted: list[Use]) -> None:
        """The largest go first, so that loading peaks at about the packed size where the device shares our memory.

        Other threads pack a few pieces ahead, but only this one calls the driver: not all are safe with several.
        """
        device, tensors = self._context.device, self.tensors
        ahead = 1 if device.shares_host_memory else 6
        packing: deque[tuple[Piece, Future[NDArray[Any]]]] = deque()
        with ThreadPoolExecutor(ahead) as pool:
            for use in sorted(wanted, key=lambda use: -use.weight.size):
                for piece in use.pieces(stored := use.stored(tensors), device.largest_allocation):
                    packing.append((piece, pool.submit(pack, piece, tensors, stored)))
                    if len(packing) > ahead:
                        self._upload(*packing.popleft())
            while packing:
                self._upload(*packing.popleft())

    def _upload(self, piece: Piece, packed: Future[NDArray[Any]]) -> None:
        if piece not in self.buffers:
            self.buffers[piece] = self._context.allocate(packed.result().nbytes)
            self._packed_bytes += self.buffers[piece].size
        self._context.write(self.buffers[piece], 0, packed.result())


def _fits(weight: Weight, tensors: Tensors) -> bool:
    """The kernels trust sizes, so they are checked here."""
    return sum(math.prod(tensors[name].shape) for name in weight.names) == weight.size
