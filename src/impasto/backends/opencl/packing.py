"""The layout in which the kernels read weights, which is the same for all of an op's kernels.

A matrix or a bank of filters is [taps][inputs][outputs, padded with zeros to whole quads], in its stored type. If it is
quantised, that holds codes of 8 or 4 bits, and behind them each run of 32 inputs has, for each quad of outputs, four
float16 scales and four float16 offsets. Gains and biases become float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.opencl.tiles import padded
from impasto.backends.weight_store import WeightUse
from impasto.graph.weight import BLOCK_ELEMENTS, Weight, WeightFormat
from impasto.tensors.stored import StoredTensor, Tensors, read_weight, stored_dtype

BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "q8": 8, "q4": 4}
QUANTISED = ("q8", "q4")
_CODES: dict[WeightFormat, str] = {"q8_0": "q8", "q5_0": "q8", "q5_1": "q8", "q4_0": "q4", "q4_1": "q4"}
KEPT_FORMATS = tuple(_CODES)
_PIECE_BYTES = 64 << 20  # a larger weight would be held twice on the host as it is packed
_PIECE_COLUMNS = 128  # whole tiles
_BAND = 64  # rows that are transposed together, so that the cache holds a line of each

Planes = list[NDArray[Any]]  # each [outputs, taps, some count]: the values, or the codes, scales and offsets


class Piece(NamedTuple):
    """A run of a weight's outputs, in a buffer of its own."""

    use: WeightUse
    first: int
    end: int


def stored_as(weight: Weight, tensors: Tensors | None) -> str:
    """The key of BITS for how a weight lies on the device. Without `tensors`, a float16 file is assumed."""
    if len(weight.shape) == 1:
        return "float32"
    if weight.format != "float":
        return _CODES[weight.format]
    return "float16" if tensors is None else stored_dtype(weight, tensors).name


def packed_bytes(weight: Weight, tensors: Tensors | None) -> int:
    return padded(weight.shape[0]) * _column_bytes(weight, stored_as(weight, tensors))


def pieces(use: WeightUse, stored: str, largest_allocation: int) -> list[Piece]:
    outputs, most = use.weight.shape[0], min(largest_allocation, _PIECE_BYTES) // _column_bytes(use.weight, stored)
    step = most // _PIECE_COLUMNS * _PIECE_COLUMNS or most // 4 * 4 or 4
    step = outputs if len(use.weight.shape) == 1 else step
    return [Piece(use, first, min(first + step, outputs)) for first in range(0, outputs, step)]


def _column_bytes(weight: Weight, stored: str) -> int:
    return math.prod(weight.shape[1:]) * (BITS[stored] + (stored in QUANTISED)) // 8


def pack(piece: Piece, tensors: Tensors, stored: str) -> NDArray[Any]:
    packed: Planes = []
    for first, planes in _runs(piece, tensors, stored):
        packed = packed or [np.zeros((*each.shape[1:], padded(piece.end - piece.first)), each.dtype) for each in planes]
        for plane, to in zip(planes, packed, strict=True):
            for start in range(0, len(plane), _BAND):
                band = plane[start : start + _BAND]
                to[:, :, first + start : first + start + len(band)] = band.transpose(1, 2, 0)
    if stored not in QUANTISED:
        return packed[0]
    codes, scales, offsets = packed
    codes = codes[..., 0::2] | codes[..., 1::2] << 4 if stored == "q4" else codes
    maps = np.stack([scales.reshape(-1, 4), offsets.reshape(-1, 4)], axis=1)
    return np.concatenate([codes.ravel(), maps.ravel().view(np.uint8)])


def _runs(piece: Piece, tensors: Tensors, stored: str) -> Iterator[tuple[int, Planes]]:
    """The piece's outputs in runs, each with its place in the piece. Only the tensors that hold them are read."""
    weight, gated = piece.use
    if gated:
        parts = zip(*(_planes(name, weight, tensors, stored) for name in weight.names), strict=True)
        order = np.arange(weight.shape[0]).reshape(2, -1).T.ravel()[piece.first : piece.end]
        yield 0, [(np.concatenate(planes) if len(planes) > 1 else planes[0])[order] for planes in parts]
        return
    first = 0
    for name in weight.names:
        count = math.prod(tensors[name].shape) * weight.shape[0] // weight.size
        if count and first < piece.end and piece.first < first + count:
            wanted = slice(max(piece.first - first, 0), piece.end - first)
            yield max(first - piece.first, 0), [plane[wanted] for plane in _planes(name, weight, tensors, stored)]
        first += count


def _planes(name: str, weight: Weight, tensors: Tensors, stored: str) -> Planes:
    inputs, taps, size = math.prod(weight.shape[1:2]), math.prod(weight.shape[2:]), math.prod(tensors[name].shape)
    if stored in QUANTISED:
        return [plane.reshape(size // (inputs * taps), taps, -1) for plane in _unpack_blocks(tensors[name])]
    values = read_weight(Weight((name,), (size // (inputs * taps), inputs, taps)), tensors, np.empty(size, stored))
    return [values.view(f"u{values.itemsize}").swapaxes(1, 2)]


def _unpack_blocks(tensor: StoredTensor) -> Planes:
    """GGUF's blocks as code * scale + offset, exactly. Five-bit codes take a byte each."""
    assert tensor.block_type
    bits, has_offset = int(tensor.block_type[1]), tensor.block_type.endswith("_1")
    blocks = tensor.read_blocks().reshape(math.prod(tensor.shape) // BLOCK_ELEMENTS, -1)
    numbers = blocks[:, : 2 + 2 * has_offset].copy().view("<f2")
    with np.errstate(over="ignore"):  # infinity is looked for in results
        offsets = numbers[:, 1] if has_offset else numbers[:, 0] * np.float16(-(1 << bits - 1))
    if bits == 8:
        return [blocks[:, 2:] ^ np.uint8(128), numbers[:, 0], offsets]
    codes = np.concatenate([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], axis=1)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return [codes, numbers[:, 0], offsets]
