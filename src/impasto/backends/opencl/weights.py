"""Weights in the kernels' layout. Matrices and filters keep their stored type; gains and biases become float32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Weights
from impasto.backends.opencl.context import Context
from impasto.backends.opencl.tiles import padded
from impasto.errors import ModelError
from impasto.graph.ops import Linear, Op
from impasto.graph.tensors import Tensors, differs, read_weight, stored_dtype
from impasto.graph.values import Weight

_PIECE_BYTES = 64 << 20  # a larger weight would be held twice on the host as it is packed
_PIECE_COLUMNS = 128  # whole tiles
_BAND = 64  # rows that are transposed together, so that the cache holds a line of each


class Use(NamedTuple):
    """A weight as an op reads it. GEGLU wants each value's column beside its gate's."""

    weight: Weight
    gated: bool

    @staticmethod
    def of(op: Op, weight: Weight) -> Use:
        return Use(weight, isinstance(op, Linear) and op.activation == "geglu")

    def dtype(self, tensors: Tensors | None) -> np.dtype[Any]:
        """Without `tensors`, a float16 file is assumed."""
        if len(self.weight.shape) == 1:
            return np.dtype(np.float32)
        return np.dtype(np.float16) if tensors is None else stored_dtype(self.weight, tensors)

    def nbytes(self, tensors: Tensors | None) -> int:
        return padded(self.weight.shape[0]) * math.prod(self.weight.shape[1:]) * self.dtype(tensors).itemsize

    def pieces(self, dtype: np.dtype[Any], largest_allocation: int) -> list[Piece]:
        outputs, column_bytes = self.weight.shape[0], math.prod(self.weight.shape[1:]) * dtype.itemsize
        most = min(largest_allocation, _PIECE_BYTES) // column_bytes
        step = outputs if len(self.weight.shape) == 1 else most // _PIECE_COLUMNS * _PIECE_COLUMNS or most // 4 * 4 or 4
        return [Piece(self, first, min(first + step, outputs)) for first in range(0, outputs, step)]


class Piece(NamedTuple):
    """A run of a weight's outputs in a buffer of its own: [taps][inputs][outputs, padded with zeros to whole quads]."""

    use: Use
    first: int
    end: int


def uses(ops: Iterable[Op]) -> list[Use]:
    return list(dict.fromkeys(Use.of(op, weight) for op in ops for weight in op.weights.values()))


class OpenClWeights(Weights):
    def __init__(self, tensors: Tensors, context: Context) -> None:
        self.tensors, self._context = tensors, context
        self.buffers: dict[Piece, Any] = {}
        self._packed: set[Use] = set()

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers.values())

    def pack(self, ops: Iterable[Op]) -> None:
        new = [use for use in uses(ops) if use not in self._packed]
        for use in new:
            if not _fits(use.weight, self.tensors):
                raise ModelError(f"{use.weight.names[0]} is not of the size that the model's configuration calls for.")
        self._fill(new)
        self._packed.update(new)

    def replace(self, tensors: Tensors) -> bool:
        if not all(
            _fits(use.weight, tensors) and use.dtype(tensors) == use.dtype(self.tensors) for use in self._packed
        ):
            return False
        changed = [use for use in self._packed if differs(use.weight, self.tensors, tensors)]
        self.tensors = tensors
        self._fill(changed)
        return True

    def _fill(self, wanted: list[Use]) -> None:
        """The largest go first, so that loading peaks at about the packed size where the device shares our memory."""
        device = self._context.device

        def fill(use: Use) -> None:
            dtype = use.dtype(self.tensors)
            for piece in use.pieces(dtype, device.largest_allocation):
                packed = _pack(piece, self.tensors, dtype)
                if piece not in self.buffers:
                    self.buffers[piece] = self._context.allocate(packed.nbytes)
                self._context.write(self.buffers[piece], 0, packed)

        pool = ThreadPoolExecutor(2 if device.shares_host_memory else 6)
        try:
            list(pool.map(fill, sorted(wanted, key=lambda use: -use.weight.size)))
        finally:
            pool.shutdown(cancel_futures=True)


def _fits(weight: Weight, tensors: Tensors) -> bool:
    """The kernels trust sizes, so they are checked here."""
    return sum(math.prod(tensors[name].shape) for name in weight.names) == weight.size


def _pack(piece: Piece, tensors: Tensors, dtype: np.dtype[Any]) -> NDArray[Any]:
    shape = piece.use.weight.shape
    inputs, taps = math.prod(shape[1:2]), math.prod(shape[2:])
    packed = np.zeros((taps, inputs, padded(piece.end - piece.first)), f"u{dtype.itemsize}")
    for first, rows in _rows(piece, tensors, dtype):
        bits = rows.view(packed.dtype).reshape(len(rows), inputs, taps)
        for start in range(0, len(bits), _BAND):
            band = bits[start : start + _BAND]
            packed[:, :, first + start : first + start + len(band)] = band.T
    return packed


def _rows(piece: Piece, tensors: Tensors, dtype: np.dtype[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Runs of the piece's outputs, each with its place in the piece. Only the tensors that hold them are read."""
    weight, gated = piece.use
    width, first = weight.size // weight.shape[0], 0
    if gated:
        halves = read_weight(weight, tensors, np.empty(weight.size, dtype)).reshape(2, -1, width)
        yield 0, halves[:, piece.first // 2 : piece.end // 2].swapaxes(0, 1).reshape(-1, width)
        return
    for name in weight.names:
        count = math.prod(tensors[name].shape) // width
        if first < piece.end and piece.first < first + count:
            rows = read_weight(Weight((name,), (count, width)), tensors, np.empty(count * width, dtype))
            yield max(first - piece.first, 0), rows[max(piece.first - first, 0) : piece.end - first]
        first += count
