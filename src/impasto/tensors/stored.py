"""How a back end sees a checkpoint: named tensors that it reads when it packs them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.graph.encoding import MAX_RANK, TILE, WeightEncoding, can_be_encoded
from impasto.graph.values import ceil_div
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

    @property
    def encoding(self) -> WeightEncoding | None:
        """How a card can keep it. That covers more than `block_type` does."""
        return WeightEncoding(self.block_type) if self.block_type and can_be_encoded(self.shape) else None

    @property
    def encoded(self) -> Mapping[str, "StoredTensor"]:
        """The flat arrays that `encoding.parts` lists, without any LoRA. Nothing is read yet."""
        return self._parts(codes=lambda out: np.copyto(out, self.read_blocks()))

    @property
    def terms(self) -> Sequence["Term"] | None:
        """The LoRAs that have to be added to what is `encoded`, or None if it is changed in another way."""
        return ()

    @property
    def formats(self) -> list[WeightFormat]:
        """The formats in which it can stay quantised, the card's first."""
        in_rows = len(self.shape) > 1 and self.shape[1] % BLOCK_ELEMENTS == 0
        names = (encoding.name if (encoding := self.encoding) else None, self.block_type if in_rows else None)
        return [name for name in names if name]

    def _parts(self, **readers: Callable[[NDArray[Any]], None]) -> Mapping[str, "StoredTensor"]:
        assert self.encoding
        parts = self.encoding.parts(self.shape[0], math.prod(self.shape))
        return {name: _EncodedPart(*layout, readers[name]) for name, layout in parts.items()}


class Term(NamedTuple):
    """scale * up[first:] @ down, cut to the size of the weight that it is added to."""

    up: StoredTensor
    down: StoredTensor
    scale: float
    first: int = 0


def with_terms(
    encoding: WeightEncoding | None, shape: tuple[int, ...], terms: Sequence[Term] | None
) -> WeightEncoding | None:
    """A quantised matrix stays so under plain LoRAs, whose factors are kept beside it."""
    if not encoding or not terms:
        return None if terms is None else encoding
    rank = ceil_div(sum(term.down.shape[0] for term in terms), TILE) * TILE
    cover = all(0 <= term.first <= term.up.shape[0] - shape[0] for term in terms)
    fits = shape[2:] in ((), (1, 1)) and shape[0] % TILE == 0 and 0 < rank <= MAX_RANK
    return encoding._replace(rank=rank) if cover and fits else None


class _EncodedPart(StoredTensor):
    def __init__(self, length: int, dtype: str, reader: Callable[[NDArray[Any]], None]) -> None:
        self.shape, self.dtype, self._reader = (length,), np.dtype(dtype), reader

    def read_into(self, out: NDArray[Any]) -> None:
        self._reader(out)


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

    @property
    def encoding(self) -> WeightEncoding | None:
        return self.base.encoding

    @property
    def encoded(self) -> Mapping[str, StoredTensor]:
        return self.base.encoded

    @property
    def terms(self) -> Sequence[Term] | None:
        return self.base.terms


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

    The result is for `assign_formats`.
    """
    found = ((name, [stored for stored in tensor.formats if stored in kept]) for name, tensor in tensors.items())
    return {name: formats[0] for name, formats in found if formats}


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
