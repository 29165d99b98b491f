"""Weights in the kernels' layout. Matrices and filters keep their stored type; gains and biases become float32."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Weights
from impasto.backends.cpu.extension import native
from impasto.errors import ModelError
from impasto.graph.ops import Linear, Op
from impasto.graph.tensors import Tensors, read_weight, stored_dtype
from impasto.graph.values import Weight

_STORAGE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_LINE_BYTES = 64


class Use(NamedTuple):
    """A weight as an op reads it. GEGLU wants each value's row beside its gate's."""

    weight: Weight
    gated: bool

    @staticmethod
    def of(op: Op, weight: Weight) -> Use:
        return Use(weight, isinstance(op, Linear) and op.activation == "geglu" and weight is op.weight)


class Packing:
    """How one weight is stored. Without `tensors`, a float16 file is assumed."""

    def __init__(self, use: Use, tensors: Tensors | None, panel_width: int) -> None:
        self.weight = weight = use.weight
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.layout: native.WeightLayout | None = None
        if len(weight.shape) == 1:
            self.nbytes = -(-4 * weight.size // _LINE_BYTES) * _LINE_BYTES
            return
        self.dtype = np.dtype(np.float16) if tensors is None else stored_dtype(weight, tensors)
        outputs, inputs, *window = weight.shape
        self.layout = native.WeightLayout(outputs, inputs, math.prod(window), panel_width, self.storage, use.gated)
        self.nbytes = native.packed_bytes(self.layout)

    @property
    def storage(self) -> native.Storage:
        return native.Storage[_STORAGE[self.dtype.name]]


def uses(ops: Iterable[Op]) -> list[Use]:
    return list(dict.fromkeys(Use.of(op, weight) for op in ops for weight in op.weights.values()))


def _fits(weight: Weight, tensors: Tensors) -> bool:
    """The native code trusts sizes, so they are checked here."""
    return sum(math.prod(tensors[name].shape) for name in weight.names) == weight.size


class CpuWeights(Weights):
    def __init__(self, tensors: Tensors, device: native.Device, panel_width: int) -> None:
        self._tensors, self._device, self._panel_width = tensors, device, panel_width
        self._packed: dict[Use, tuple[Packing, NDArray[np.uint8]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(packing.nbytes for packing, _ in self._packed.values())

    def address(self, op: Op, weight: Weight) -> int:
        return self._packed[Use.of(op, weight)][1].ctypes.data

    def storage(self, op: Op, weight: Weight) -> native.Storage:
        return self._packed[Use.of(op, weight)][0].storage

    def pack(self, ops: Iterable[Op]) -> None:
        """Pack what these ops read and is not packed yet, into one block of pages."""
        new = {use: Packing(use, self._tensors, self._panel_width) for use in uses(ops) if use not in self._packed}
        for use in new:
            if not _fits(use.weight, self._tensors):
                raise ModelError(f"{use.weight.names[0]} is not of the size that the model's configuration calls for.")
        rest = native.allocate(sum(packing.nbytes for packing in new.values()))
        placed = {}
        for use, packing in new.items():
            placed[use], rest = (packing, rest[: packing.nbytes]), rest[packing.nbytes :]
        self._fill(placed.values())
        self._packed |= placed

    def replace(self, tensors: Tensors) -> bool:
        for use, (packing, _) in self._packed.items():
            if not _fits(use.weight, tensors) or Packing(use, tensors, self._panel_width).dtype != packing.dtype:
                return False
        self._tensors = tensors
        self._fill(self._packed.values())
        return True

    def _fill(self, places: Iterable[tuple[Packing, NDArray[np.uint8]]]) -> None:
        """Tensors pass one at a time through a buffer. The largest go first, and the buffer shrinks as the packed
        weights grow, so that loading peaks at about their final size."""
        buffer = native.allocate(0)
        for packing, memory in sorted(places, key=lambda place: -place[0].nbytes):
            weight, first = packing.weight, 0
            parts = [Weight((name,), self._tensors[name].shape) for name in weight.names]
            if packing.layout is None:
                read_weight(weight, self._tensors, memory.view(np.float32)[: weight.size])
                continue
            for part in parts:
                nbytes = part.size * packing.dtype.itemsize
                if not nbytes <= buffer.nbytes <= max(2 * nbytes, 1 << 20):
                    buffer = native.allocate(nbytes)
                read_weight(part, self._tensors, buffer[:nbytes].view(packing.dtype))
                rows = part.size * weight.shape[0] // weight.size
                self._device.pack_rows(packing.layout, buffer.ctypes.data, first, rows, memory.ctypes.data)
                first += rows
