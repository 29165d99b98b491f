"""Stand-in weights, for timing an architecture without a checkpoint."""

import math
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.graph import Graph
from impasto.tensors.stored import StoredTensor, Tensors

_POOL = 262_139  # a prime, so that no two rows of a matrix are the same


@cache
def _pool(halvings: int, mean: float) -> NDArray[np.float16]:
    return np.random.default_rng(0).normal(mean, 0.5**halvings, 2 * _POOL).astype(np.float16)


class SeededTensor(StoredTensor):
    """A random weight, scaled so that activations stay near 1. Zeros would draw less power and run faster."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype, self._name = shape, np.dtype(np.float16), name

    def read_into(self, out: NDArray[Any]) -> None:
        values, flat = self._period(), out.reshape(-1)
        for start in range(0, flat.size, _POOL):
            flat[start : start + _POOL] = values[: flat.size - start]

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        return np.asarray(self._period()[(rows[:, None] * self.shape[1] + np.arange(self.shape[1])) % _POOL])

    def _period(self) -> NDArray[np.float16]:
        if len(self.shape) > 1:
            pool = _pool(math.ceil(math.log2(math.prod(self.shape[1:])) / 2), 0.0)
        else:
            pool = _pool(3, float(self._name.endswith("weight")))
        return pool[zlib.crc32(self._name.encode()) % _POOL :][:_POOL]


def seeded_tensors(graphs: Iterable[Graph]) -> Tensors:
    """Random tensors for graphs as the builder made them, before any pass has stacked their weights."""
    return {w.names[0]: SeededTensor(w.names[0], w.shape) for graph in graphs for w in graph.weights}
