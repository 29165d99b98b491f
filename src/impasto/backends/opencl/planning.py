"""The part of the back end that plans. It needs no driver, so a bundle can be planned for a device that is not here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachetools import LRUCache

from impasto.backends.base import Backend
from impasto.backends.opencl import choices
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.lowering import COVERAGE
from impasto.backends.opencl.scratch import scratch_bytes
from impasto.graph.ops import Linear, Op
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Precision

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode

_MOST_OFFERS = 4096  # that are remembered; a server sees sizes without end


class OpenClPlanning(Backend):
    band_pixels = 12 << 10  # a hundred tiles of rows; not timed on a GPU

    def __init__(self, device: OpenClDevice, conv: ConvMode = "auto") -> None:
        self.chip, self._conv = device, conv
        self._offered: LRUCache[Signature, Sequence[str]] = LRUCache(_MOST_OFFERS)

    def accepts(self, op: Op, precision: Precision) -> bool:
        """All that the kernels cover, but nothing after GEGLU, which no network has."""
        after_geglu = isinstance(op, Linear) and op.activation == "geglu" and (op.gate or op.residual)
        return COVERAGE.covers(op) and not after_geglu

    def kernels(self, op: Op, precision: Precision) -> Sequence[str]:
        if (key := signature(op)) not in self._offered:  # the cost model would be half of a plan's time
            self._offered[key] = tuple(choices.kernels(op, self.chip, self._conv))
        return self._offered[key]

    def scratch_bytes(self, op: Op, kernel: str, precision: Precision) -> int:
        return scratch_bytes(op, kernel, self.chip.largest_allocation)
