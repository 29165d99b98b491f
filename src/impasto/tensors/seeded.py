"""Stand-in weights and activations, for timing without a checkpoint."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from impasto.graph.graph import Graph
from impasto.graph.weight import BLOCK_LAYOUTS, ROTATED, QuantisedFormat, layout_name
from impasto.tensors.files.scaled import rotation
from impasto.tensors.stored import StoredTensor, Tensors

_POOL = 262_139  # a prime, so that no two rows of a matrix are the same


@cache
def _pool(halvings: int, mean: float) -> NDArray[np.float16]:
    return np.random.default_rng(0).normal(mean, 0.5**halvings, 2 * _POOL).astype(np.float16)


def _repeat(period: NDArray[np.float16], out: NDArray[Any]) -> None:
    flat = out.reshape(-1)
    values = period[: flat.size].astype(out.dtype, copy=False)
    for start in range(0, flat.size, _POOL):
        flat[start : start + _POOL] = values[: flat.size - start]


def fill_noise(out: NDArray[Any], seed: int = 0) -> NDArray[Any]:
    """Fill a contiguous array with normal noise that repeats: drawing every element would take longer than an op."""
    _repeat(_pool(0, 0.0)[zlib.crc32(str(seed).encode()) % _POOL :][:_POOL], out)
    return out


class SeededTensor(StoredTensor):
    """A random weight, scaled so that activations stay near 1. Zeros would draw less power and run faster."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float16) -> None:
        self.shape, self.dtype, self._name = shape, np.dtype(dtype), name

    def read_into(self, out: NDArray[Any]) -> None:
        _repeat(self._period(), out)

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        places = (rows[:, None] * self.shape[1] + np.arange(self.shape[1])) % _POOL
        return np.asarray(self._period()[places], self.dtype)

    def _period(self) -> NDArray[np.float16]:
        if len(self.shape) > 1:
            pool = _pool(math.ceil(math.log2(math.prod(self.shape[1:])) / 2), 0.0)
        else:
            pool = _pool(3, float(self._name.endswith("weight")))
        return pool[zlib.crc32(self._name.encode()) % _POOL :][:_POOL]


class SeededBlocks(StoredTensor):
    """Random bytes in a quantised format, with scales that keep the values under 1. It reads as `read_blocks` says."""

    def __init__(self, name: str, shape: tuple[int, ...], block_type: QuantisedFormat) -> None:
        self.shape, self.dtype, self.block_type, self._name = shape, np.dtype(np.float32), block_type, name
        self._layout = layout_name(block_type)

    def read_blocks(self) -> NDArray[np.uint8]:
        layout, random = BLOCK_LAYOUTS[self._layout], np.random.default_rng(zlib.crc32(self._name.encode()))
        rows = math.prod(self.shape) // self.shape[1]
        blocks = random.integers(256, size=(rows, self.shape[1] // layout.inputs, layout.nbytes), dtype=np.uint8)
        halves = blocks[..., layout.halves]
        halves[..., 1::2] = halves[..., 1::2] & 0x83 | 0x08  # a random sign, and a size of 2^-13 to 2^-12
        scales = random.uniform(2**-9, 2**-8, (rows, layout.prefix // 4)).astype(np.float32)
        return np.concatenate([scales.view(np.uint8), blocks.reshape(rows, -1)], axis=1).reshape(-1)

    @property
    def encoded(self) -> Mapping[str, StoredTensor]:
        def reader(columns: slice) -> Callable[[NDArray[Any]], None]:
            rows = self.shape[0]
            return lambda out: np.copyto(out.view(np.uint8), self.read_blocks().reshape(rows, -1)[:, columns].ravel())

        prefix = BLOCK_LAYOUTS[self._layout].prefix
        return self._parts(row_scales=reader(slice(prefix)), codes=reader(slice(prefix, None)))

    def read_into(self, out: NDArray[Any]) -> None:
        import gguf

        rows = self.read_blocks().reshape(math.prod(self.shape) // self.shape[1], -1)
        if self._layout == "int8":
            size = ROTATED.get(str(self.block_type), 1)
            values = (rows[:, 4:].view(np.int8) * rows[:, :4].view(np.float32)).reshape(-1, size) @ rotation(size)
        else:
            values = gguf.dequantize(rows, gguf.GGMLQuantizationType[self._layout.upper()])
        inputs_last = np.moveaxis(out.reshape(self.shape), 1, -1)
        inputs_last[...] = values.reshape(inputs_last.shape)


def seeded_tensors(graphs: Iterable[Graph], dtype: DTypeLike = np.float16) -> Tensors:
    """Random tensors for graphs as the builder made them, before any pass has stacked their weights."""
    return {w.names[0]: SeededTensor(w.names[0], w.shape, dtype) for graph in graphs for w in graph.weights}
