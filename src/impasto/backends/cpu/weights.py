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
from impasto.graph.ops import Conv, Linear, Op
from impasto.graph.weight import BlockType, Weight
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import Tensors, differs, read_weight, stored_dtype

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
        self.use, self.panel_width = use, panel_width
        self.is_vector, self.taps = len(use.weight.shape) == 1, math.prod(use.weight.shape[2:])
        self.dtype: np.dtype[Any] = np.dtype(np.float32 if self.is_vector else np.float16)
        self.blocks = native.Blocks.none
        if tensors is not None and not self.is_vector:
            self.dtype = stored_dtype(use.weight, tensors)
            self.blocks = native.Blocks[_block_type(use.weight, tensors) or "none"]
        nbytes = 4 * use.weight.size if self.is_vector else native.packed_bytes(self.layout)
        self.nbytes = -(-nbytes // _LINE_BYTES) * _LINE_BYTES

    @property
    def storage(self) -> native.Storage:
        return native.Storage[_STORAGE[self.dtype.name]]

    @property
    def layout(self) -> native.WeightLayout:
        outputs, inputs = self.use.weight.shape[:2]
        return native.WeightLayout(
            outputs, inputs, self.taps, self.panel_width, self.storage, self.use.gated, self.blocks
        )


def _block_type(weight: Weight, tensors: Tensors) -> BlockType | None:
    """A stack whose parts differ in type is widened."""
    parts = [tensors[name] for name in weight.names]
    types = {part.block_type if part.shape[1:2] == weight.shape[1:2] else None for part in parts}
    return types.pop() if len(types) == 1 else None


def uses(ops: Iterable[Op]) -> list[Use]:
    return list(dict.fromkeys(Use.of(op, weight) for op in ops for weight in op.weights.values()))


def _fits(weight: Weight, tensors: Tensors) -> bool:
    """The native code trusts sizes, so they are checked here."""
    return sum(math.prod(tensors[name].shape) for name in weight.names) == weight.size


class CpuWeights(Weights):
    def __init__(self, tensors: Tensors, device: native.Device, panel_width: int) -> None:
        self._tensors, self._device, self._panel_width = tensors, device, panel_width
        self._packed: dict[Use, tuple[Packing, NDArray[np.uint8]]] = {}

    def address(self, op: Op, weight: Weight) -> int:
        return self._packed[Use.of(op, weight)][1].ctypes.data

    def packed(self, op: Conv | Linear) -> native.PackedWeights:
        packing, memory = self._packed[Use.of(op, op.weight)]
        return native.PackedWeights(memory.ctypes.data, packing.storage, packing.blocks)

    def pack(self, ops: Iterable[Op]) -> None:
        """Pack what these ops read and is not packed yet, into one block of pages."""
        new = {use: Packing(use, self._tensors, self._panel_width) for use in uses(ops) if use not in self._packed}
        for use in new:
            if not _fits(use.weight, self._tensors):
                raise ModelError(f"{use.weight.names[0]} is not of the size that the model's configuration calls for.")
        nbytes = sum(packing.nbytes for packing in new.values())
        placed, rest = {}, native.allocate(nbytes)
        for use, packing in new.items():
            placed[use], rest = (packing, rest[: packing.nbytes]), rest[packing.nbytes :]
        self._fill(placed.values())
        self._packed |= placed
        self._packed_bytes += nbytes

    def replace(self, tensors: Tensors) -> bool:
        changed = [place for use, place in self._packed.items() if differs(use.weight, self._tensors, tensors)]
        for old, _ in changed:
            new = Packing(old.use, tensors, self._panel_width)
            if not _fits(old.use.weight, tensors) or (new.dtype, new.blocks) != (old.dtype, old.blocks):
                return False
        self._tensors = tensors
        self._fill(changed)
        return True

    def _fill(self, places: Iterable[tuple[Packing, NDArray[np.uint8]]]) -> None:
        """The largest go first, and the buffers shrink as the packed weights grow, so that loading peaks at about
        their final size."""
        packer = _Packer(self._device)
        for packing, memory in sorted(places, key=lambda place: -place[0].use.weight.size):
            packer.pack(packing, self._tensors, memory)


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

    def pack(self, packing: Packing, tensors: Tensors, memory: NDArray[np.uint8]) -> None:
        weight = packing.use.weight
        bases = {name: part.base for name in weight.names if isinstance(part := tensors[name], QuantisedTensor)}
        if packing.is_vector:
            read_weight(weight, tensors, memory.view(np.float32)[: weight.size])
        elif packing.blocks != native.Blocks.none and len(bases) == len(weight.names):
            self._quantise(packing, bases, memory)
        else:
            self._pack_rows(packing, tensors, memory)

    def _pack_rows(self, packing: Packing, tensors: Tensors, memory: NDArray[np.uint8]) -> None:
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

    def _quantise(self, packing: Packing, bases: Tensors, memory: NDArray[np.uint8]) -> None:
        """Packed first, as that lays a block's outputs along the vector lanes."""
        plain = Packing(packing.use, bases, packing.panel_width)
        plain.blocks = native.Blocks.none  # the bases may have blocks of their own
        packed = self._unquantised.take(native.packed_bytes(plain.layout))
        if packing.use.weight.shape[0] % packing.panel_width:
            packed[:] = 0  # the padding
        self._pack_rows(plain, bases, packed)
        elements, routine = packed.nbytes // plain.dtype.itemsize, native.Routine()
        routine.append(
            native.Quantise(packed.ctypes.data, memory.ctypes.data, elements, plain.taps, plain.storage, packing.blocks)
        )
        self._device.run(routine)
