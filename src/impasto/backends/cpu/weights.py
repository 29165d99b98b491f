"""Weights in the kernels' layout. Matrices and filters keep their format and type; gains and biases become float32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.cpu.commands import Operand, QuantiseCommand, encode
from impasto.backends.cpu.extension import native
from impasto.backends.weight_store import WeightStore, WeightUse, slot_offsets, weight_uses
from impasto.graph.ops import Op
from impasto.graph.plan import Streamed
from impasto.graph.values import ceil_div
from impasto.graph.weight import Weight, layout_name
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import Tensors, read_weight, stored_dtype

_STORAGE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_LINE_BYTES = 64
_UNPADDED = 64  # a multiple of every panel and chunk


class CpuPacking(NamedTuple):
    """How one weight is stored: in the blocks of its format, or else as floats of `dtype`."""

    use: WeightUse
    dtype: np.dtype[Any]
    panel_width: int

    @staticmethod
    def of(use: WeightUse, tensors: Tensors | None, panel_width: int) -> CpuPacking:
        """The packing of these tensors. Without `tensors`, a float16 file is assumed."""
        if len(use.weight.shape) == 1:
            return CpuPacking(use, np.dtype(np.float32), panel_width)
        dtype = np.dtype(np.float16) if tensors is None else stored_dtype(use.weight, tensors)
        return CpuPacking(use, dtype, panel_width)

    @property
    def is_vector(self) -> bool:
        return len(self.use.weight.shape) == 1

    @property
    def taps(self) -> int:
        return math.prod(self.use.weight.shape[2:])

    @property
    def blocks(self) -> native.Blocks:
        return native.Blocks["none" if self.use.weight.format == "float" else layout_name(self.use.weight.format)]

    @property
    def storage(self) -> native.Storage:
        return native.Storage[_STORAGE[self.dtype.name]]

    @property
    def layout(self) -> native.WeightLayout:
        outputs, inputs = self.use.weight.shape[:2]
        return native.WeightLayout(
            outputs, inputs, self.taps, self.panel_width, self.storage, self.use.gated, self.blocks
        )

    @property
    def nbytes(self) -> int:
        nbytes = 4 * self.use.weight.size if self.is_vector else native.packed_bytes(self.layout)
        return ceil_div(nbytes, _LINE_BYTES) * _LINE_BYTES


class _Packed(NamedTuple):
    packing: CpuPacking
    memory: NDArray[np.uint8]


class CpuWeights(WeightStore[WeightUse, _Packed]):
    def __init__(self, tensors: Tensors, device: native.Device, panel_width: int) -> None:
        super().__init__(tensors)
        self._device, self._panel_width = device, panel_width

    def packing(self, use: WeightUse) -> CpuPacking:
        return self._layout(use, self.tensors)

    def memory(self, use: WeightUse) -> NDArray[np.uint8]:
        return self._places[use].memory

    def stream(self, arena: NDArray[np.uint8], segment: Sequence[Streamed]) -> None:
        """Pack a segment's weights into their slot."""
        places = {}
        for op, first, _ in segment:
            for use, offset in slot_offsets(op, first, lambda each: self.packing(each).nbytes).items():
                places[use] = _Packed(packing := self.packing(use), arena[offset : offset + packing.nbytes])
                if packing.is_vector or any(side % _UNPADDED for side in use.weight.shape[:2]):
                    places[use].memory[:] = 0  # packing leaves the padding as it finds it
        self._fill(places, None)

    def _units(self, ops: Iterable[Op]) -> list[WeightUse]:
        return weight_uses(ops)

    def _layout(self, unit: WeightUse, tensors: Tensors) -> CpuPacking:
        return CpuPacking.of(unit, tensors, self._panel_width)

    def _allocate(self, units: Sequence[WeightUse]) -> tuple[dict[WeightUse, _Packed], int]:
        """Cut the places from one block of pages."""
        packings = [self._layout(use, self.tensors) for use in units]
        sizes = [packing.nbytes for packing in packings]
        places, rest = {}, native.allocate(sum(sizes))
        for packing, size in zip(packings, sizes, strict=True):
            places[packing.use], rest = _Packed(packing, rest[:size]), rest[size:]
        return places, sum(sizes)

    def _fill(self, places: Mapping[WeightUse, _Packed], old: Tensors | None) -> None:
        """Pack the largest first. The buffers then shrink as the weights grow, so loading peaks at about their size."""
        packer = _Packer(self._device)
        for use in sorted(places, key=lambda use: -use.weight.size):
            packer.pack(places[use].packing, self.tensors, places[use].memory)


class _Buffer:
    """Memory that is reused while it is about the size wanted."""

    def __init__(self) -> None:
        self._pages = native.allocate(0)

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if not nbytes <= self._pages.nbytes <= max(2 * nbytes, 1 << 20):
            self._pages = native.allocate(nbytes)
        return self._pages[:nbytes]


class _Packer:
    """Brings tensors into the kernels' layout, one at a time."""

    def __init__(self, device: native.Device) -> None:
        self._device, self._rows, self._unquantised = device, _Buffer(), _Buffer()

    def pack(self, packing: CpuPacking, tensors: Tensors, memory: NDArray[np.uint8]) -> None:
        weight = packing.use.weight
        bases = {name: part.base for name in weight.names if isinstance(part := tensors[name], QuantisedTensor)}
        if packing.is_vector:
            read_weight(weight, tensors, memory.view(np.float32)[: weight.size])
        elif packing.blocks != native.Blocks.none and len(bases) == len(weight.names):
            self._quantise(packing, bases, memory)
        else:
            self._pack_rows(packing, tensors, memory)

    def _pack_rows(self, packing: CpuPacking, tensors: Tensors, memory: NDArray[np.uint8]) -> None:
        weight, first = packing.use.weight, 0
        for name in weight.names:
            part = Weight((name,), tensors[name].shape)
            if packing.blocks == native.Blocks.none:
                rows = self._rows.take(part.size * packing.dtype.itemsize)
                read_weight(part, tensors, rows.view(packing.dtype))
            else:
                rows = tensors[name].read_blocks()
            count = part.size * weight.shape[0] // weight.size
            self._device.pack_rows(packing.layout, rows.ctypes.data, first, count, memory.ctypes.data)
            first += count

    def _quantise(self, packing: CpuPacking, bases: Tensors, memory: NDArray[np.uint8]) -> None:
        """Pack the bases as floats, which lays a block's outputs along the vector lanes, and quantise those."""
        as_floats = packing.use._replace(weight=replace(packing.use.weight, format="float"))
        plain = CpuPacking.of(as_floats, bases, packing.panel_width)
        packed = self._unquantised.take(native.packed_bytes(plain.layout))
        if packing.use.weight.shape[0] % packing.panel_width:
            packed[:] = 0  # the padding
        self._pack_rows(plain, bases, packed)
        elements = packed.nbytes // plain.dtype.itemsize
        command = QuantiseCommand(Operand(0), Operand(1), elements, plain.taps, plain.storage, packing.blocks)
        self._device.run(self._device.load(encode([command]), [packed, memory]))
