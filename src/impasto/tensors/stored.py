"""How a back end sees a checkpoint: named tensors that it reads when it packs them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.weight import BLOCK_ELEMENTS, QuantisedFormat, Weight, WeightFormat

Floats = NDArray[np.float32]


class StoredTensor(ABC):
    """A tensor that stays in its file until it is read. Reads may come from several threads at once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # float32, float16 or ml_dtypes.bfloat16; other stored types are converted as they are read
    # If set, the values are those of `read_blocks`, rounded to `dtype`. A back end may keep the blocks instead.
    block_type: QuantisedFormat | None = None
    # Whether `dtype` rounds the values of a quantised tensor, to keep two bytes for each. `exact` gives them whole.
    rounds: bool = False
    is_coarse: bool = False  # whether it is stored quantised in any way, plain FP8 included

    @abstractmethod
    def read_into(self, out: NDArray[Any]) -> None:
        """Fill `out`, which is contiguous and has this tensor's size and dtype. If it `rounds`, float32 will do too."""

    def exact(self) -> "StoredTensor":
        """This tensor in a dtype that does not round it."""
        return _ExactTensor(self) if self.rounds else self

    def read(self) -> NDArray[Any]:
        out = np.empty(self.shape, self.dtype)
        self.read_into(out)
        return out

    def read_blocks(self) -> NDArray[np.uint8]:
        """The rows' bytes, flat. Blocks run along the second axis: a filter bank's are [out][3][3][in / 32]."""
        raise TypeError("The tensor is not quantised")

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        """tensor[rows], for a matrix."""
        return np.asarray(self.read()[rows])


@dataclass(unsafe_hash=True)
class _ExactTensor(StoredTensor):
    base: StoredTensor

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.block_type = self.base.shape, np.dtype(np.float32), self.base.block_type
        self.is_coarse = self.base.is_coarse

    def read_into(self, out: NDArray[Any]) -> None:
        self.base.read_into(out)

    def read_blocks(self) -> NDArray[np.uint8]:
        return self.base.read_blocks()

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        return self.base.read_rows(rows)


class ArrayTensor(StoredTensor):
    """A tensor that is already in memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def read_into(self, out: NDArray[Any]) -> None:
        out.reshape(self.shape)[...] = self._array


class ResidentTensor(StoredTensor):
    """A tensor that another program holds as a torch tensor, perhaps on a card already."""

    @property
    @abstractmethod
    def resident(self) -> Any:
        """The torch tensor. A back end that can take it does not call `read`, and may not write to it."""


Tensors = Mapping[str, StoredTensor]  # one network's, under the names that its graph uses


class _AssumedTensor(StoredTensor):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype = shape, np.dtype(np.float16)

    def read_into(self, out: NDArray[Any]) -> None:
        raise TypeError("The tensor has only a shape")


def assumed_tensors(weights: Iterable[Weight]) -> Tensors:
    """What a float16 file would hold, for predicting memory without one. They cannot be read."""
    return {
        name: _AssumedTensor((len(range(index, weight.shape[0], len(weight.names))), *weight.shape[1:]))
        for weight in weights
        for index, name in enumerate(weight.names)
    }


def formats_of(tensors: Tensors, kept: Collection[WeightFormat]) -> dict[str, WeightFormat]:
    """The format of each tensor that can stay as it is stored on a back end that keeps the formats `kept`.

    The result is for `assign_formats`. Blocks must not straddle rows, so the second axis has to hold whole ones.
    """
    return {
        name: stored
        for name, tensor in tensors.items()
        if (stored := tensor.block_type)
        and stored in kept
        and len(tensor.shape) > 1
        and tensor.shape[1] % BLOCK_ELEMENTS == 0
    }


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
        tensor = tensors[name].exact() if out.dtype == np.float32 else tensors[name]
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
