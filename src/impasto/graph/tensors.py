"""How a back end sees a checkpoint: named tensors that it reads when it packs them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.values import Weight


class StoredTensor(ABC):
    """A tensor that stays in its file until it is read. Reads may come from several threads at once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # float32, float16 or ml_dtypes.bfloat16; other stored types are converted as they are read

    @abstractmethod
    def read_into(self, out: NDArray[Any]) -> None:
        """Fill `out`, which is contiguous and has this tensor's dtype and count of elements."""

    def read(self) -> NDArray[Any]:
        out = np.empty(self.shape, self.dtype)
        self.read_into(out)
        return out

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        """tensor[rows], for a matrix."""
        return np.asarray(self.read()[rows])


class ArrayTensor(StoredTensor):
    """A tensor that is already in memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def read_into(self, out: NDArray[Any]) -> None:
        out.reshape(self.shape)[...] = self._array


Tensors = Mapping[str, StoredTensor]  # one network's, under the names that its graph uses


def stored_dtype(weight: Weight, tensors: Tensors) -> np.dtype[Any]:
    """The narrowest type that holds every part of a stack exactly."""
    dtypes = {tensors[name].dtype for name in weight.names}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def read_weight(weight: Weight, tensors: Tensors, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """The stack as one array of `weight.shape`, in `out` (flat and contiguous) if given, else in its stored type."""
    if out is None:
        out = np.empty(weight.size, stored_dtype(weight, tensors))
    start = 0
    for name in weight.names:
        tensor = tensors[name]
        part = out[start : start + int(np.prod(tensor.shape))]
        if tensor.dtype == out.dtype:
            tensor.read_into(part)
        else:
            part[...] = tensor.read().ravel()
        start += part.size
    return out.reshape(weight.shape)


def differs(weight: Weight, old: Tensors, new: Tensors) -> bool:
    """Whether a packed weight has to be packed again. A LoRA leaves most tensors the very objects they were."""
    return any(old[name] != new[name] for name in weight.names)
