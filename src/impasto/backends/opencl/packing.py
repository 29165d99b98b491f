"""The layout in which the kernels read weights, which is the same for all of an op's kernels.

A matrix or a bank of filters is [taps][inputs][outputs, padded with zeros to whole quads], in its stored type. If it is
quantised, the bytes of a row's blocks stand in for the inputs, so it takes just its stored size. Gains and biases
become float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.opencl.tiles import padded
from impasto.backends.weight_store import WeightUse
from impasto.graph.weight import BLOCK_LAYOUTS, Weight, layout_name
from impasto.tensors.stored import Tensors, read_weight, stored_dtype

BITS = {"float32": 32, "float16": 16, "bfloat16": 16}
_PIECE_BYTES = 64 << 20  # a larger weight would be held twice on the host as it is packed
_PIECE_COLUMNS = 128  # whole tiles
_BAND = 64  # rows that are transposed together, so that the cache holds a line of each


class Piece(NamedTuple):
    """A run of a weight's outputs, in a buffer of its own."""

    use: WeightUse
    first: int
    end: int


def stored_as(weight: Weight, tensors: Tensors | None) -> str:
    """The weight's key in BITS or BLOCK_LAYOUTS. Without `tensors`, a float16 file is assumed."""
    if len(weight.shape) == 1:
        return "float32"
    if weight.format != "float":
        return layout_name(weight.format)
    return "float16" if tensors is None else stored_dtype(weight, tensors).name


def packed_bytes(weight: Weight, tensors: Tensors | None) -> int:
    return padded(weight.shape[0]) * _column_bytes(weight, stored_as(weight, tensors))


def pieces(use: WeightUse, stored: str, largest_allocation: int) -> list[Piece]:
    outputs, most = use.weight.shape[0], min(largest_allocation, _PIECE_BYTES) // _column_bytes(use.weight, stored)
    step = most // _PIECE_COLUMNS * _PIECE_COLUMNS or most // 4 * 4 or 4
    step = outputs if len(use.weight.shape) == 1 else step
    return [Piece(use, first, min(first + step, outputs)) for first in range(0, outputs, step)]


def _column_bytes(weight: Weight, stored: str) -> int:
    if stored in BITS:
        return math.prod(weight.shape[1:]) * BITS[stored] // 8
    return math.prod(weight.shape[2:]) * BLOCK_LAYOUTS[stored].row_bytes(weight.shape[1])


def pack(piece: Piece, tensors: Tensors, stored: str) -> NDArray[Any]:
    packed = None
    for first, rows in _runs(piece, tensors, stored):
        if packed is None:
            packed = np.zeros((*rows.shape[1:], padded(piece.end - piece.first)), rows.dtype)
        for start in range(0, len(rows), _BAND):
            band = rows[start : start + _BAND]
            packed[:, :, first + start : first + start + len(band)] = band.transpose(1, 2, 0)
    assert packed is not None
    return packed


def _runs(piece: Piece, tensors: Tensors, stored: str) -> Iterator[tuple[int, NDArray[Any]]]:
    """The piece's outputs in runs, each with its place in the piece. Only the tensors that hold them are read."""
    weight, gated = piece.use
    if gated:
        parts = [_rows(name, weight, tensors, stored) for name in weight.names]
        order = np.arange(weight.shape[0]).reshape(2, -1).T.ravel()[piece.first : piece.end]
        yield 0, (np.concatenate(parts) if len(parts) > 1 else parts[0])[order]
        return
    first = 0
    for name in weight.names:
        count = math.prod(tensors[name].shape) * weight.shape[0] // weight.size
        if count and first < piece.end and piece.first < first + count:
            wanted = slice(max(piece.first - first, 0), piece.end - first)
            yield max(first - piece.first, 0), _rows(name, weight, tensors, stored)[wanted]
        first += count


def _rows(name: str, weight: Weight, tensors: Tensors, stored: str) -> NDArray[Any]:
    """One tensor of a stack, as [outputs, taps, inputs or their bytes]."""
    inputs, taps, size = math.prod(weight.shape[1:2]), math.prod(weight.shape[2:]), math.prod(tensors[name].shape)
    if stored not in BITS:
        return tensors[name].read_blocks().reshape(size // (inputs * taps), taps, -1)
    values = read_weight(Weight((name,), (size // (inputs * taps), inputs, taps)), tensors, np.empty(size, stored))
    return values.view(f"u{values.itemsize}").swapaxes(1, 2)


def constants_for(stored: str) -> dict[str, int]:
    """What tells kernels/weights.cl how the weights lie."""
    if stored in BITS:
        return {"weight_bits": BITS[stored], "bfloat": stored == "bfloat16"}
    inputs, nbytes, halves, prefix = BLOCK_LAYOUTS[stored]
    sizes = {"block_inputs": inputs, "block_bytes": nbytes, "row_prefix": prefix, "halves_at": halves.start}
    return {"weight_bits": 8 if prefix else int(stored[1]), "halves": (halves.stop - halves.start) // 2, **sizes}
