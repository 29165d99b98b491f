"""A value on the device, as the little of an array that the pipeline needs. Samplers work in NumPy on the host."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.opencl.context import Context, Place
from impasto.graph.values import Precision, Value


def dtype_of(value: Value, precision: Precision) -> np.dtype[Any]:
    return np.dtype(f"f{value.item_bytes(precision)}")


@dataclass(frozen=True)
class Port:
    context: Context
    place: Place
    whole: tuple[int, ...]  # the shape in memory
    dtype: np.dtype[Any]
    channels: slice | None = None  # of a view

    @staticmethod
    def of(value: Value, precision: Precision, context: Context, root: Place) -> Port:
        channels = slice(value.start, value.start + value.channels) if value.base else None
        return Port(context, root, value.root.shape, dtype_of(value, precision), channels)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.whole[:-1], self.channels.stop - self.channels.start) if self.channels else self.whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._read()[..., self.channels or slice(None)], dtype)

    def astype(self, dtype: Any) -> NDArray[Any]:
        return np.asarray(self, dtype)

    def reshape(self, *shape: int) -> Port:
        assert not self.channels
        return replace(self, whole=np.broadcast_to(0, math.prod(self.whole)).reshape(*shape).shape)

    def __getitem__(self, key: Any) -> Any:
        """A run of images stays on the device. Anything else is read."""
        if not isinstance(key, slice) or key.step is not None:
            return np.asarray(self)[key]
        images, image_bytes = range(self.whole[0])[key], math.prod(self.whole[1:]) * self.dtype.itemsize
        place = Place(self.place.buffer, self.place.offset + images.start * image_bytes)
        return replace(self, place=place, whole=(len(images), *self.whole[1:]))

    def __setitem__(self, key: Any, array: Any) -> None:
        everything = key is Ellipsis and not self.channels
        if (
            everything
            and isinstance(array, Port)
            and (array.whole, array.dtype, array.channels) == (self.whole, self.dtype, None)
        ):
            nbytes = math.prod(self.whole) * self.dtype.itemsize
            self.context.copy(self.place, array.place, nbytes)
            return
        staged = np.empty(self.whole, self.dtype) if everything else self._read()
        with np.errstate(over="ignore"):  # what float16 cannot hold is reported where results are checked
            staged[..., self.channels or slice(None)][key] = np.asarray(array)
        self.context.write(*self.place, staged)

    def _read(self) -> NDArray[Any]:
        return self.context.read(*self.place, self.whole, self.dtype)
