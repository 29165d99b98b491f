"""Tensors with changes on top, such as LoRAs. The base is never altered, so dropping a change restores it exactly."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.encoding import WeightEncoding
from impasto.tensors.stored import StoredTensor, Term, with_terms

_NORM_EPSILON = float(np.finfo(np.float32).eps)
_ALL = slice(None)


class Patch(ABC):
    """A change to a weight. Patches that make the same change compare equal."""

    factors: Mapping[str, StoredTensor]

    @abstractmethod
    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        """The changed weight, which may be `weight` itself. It is float32 [first axis, all others], as are `factors`
        but in their own shapes. Only what NumPy and torch spell alike is used, so that this runs where the data is."""

    def from_row(self, first: int) -> "Patch | None":
        """The patch for a band of the weight that starts at this row, unless it needs the whole weight."""
        return None

    @property
    def terms(self) -> list[Term] | None:
        """The change as a sum of low-rank products, if it is one."""
        return None


@dataclass(unsafe_hash=True)
class PatchedTensor(StoredTensor):
    """A tensor under patches. Reading it merges on the host; a back end may instead merge on its device."""

    base: StoredTensor
    patches: tuple[Patch, ...]
    # By default float16 or the base's float32. bfloat16 would lose every change under about 0.3% of a weight.
    merged_as: np.dtype[Any] | None = None

    def __post_init__(self) -> None:
        usual = self.base.dtype if self.base.dtype == np.float32 else np.dtype(np.float16)
        self.shape, self.dtype = self.base.shape, usual if self.merged_as is None else self.merged_as

    def exact(self) -> StoredTensor:
        return replace(self, base=self.base.exact(), merged_as=np.dtype(np.float32))

    @property
    def terms(self) -> list[Term] | None:
        found = [self.base.terms, *(patch.terms for patch in self.patches)]
        return None if None in found else [term for terms in found for term in terms or ()]

    @property
    def encoding(self) -> WeightEncoding | None:
        return with_terms(self.base.encoding, self.shape, self.terms) if self.terms else None

    @property
    def encoded(self) -> Mapping[str, StoredTensor]:
        return self.base.encoded

    def read_into(self, out: NDArray[Any]) -> None:
        weight = _floats(self.base).reshape(self.shape[0], -1)
        with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
            for patch in self.patches:
                weight = patch.apply(weight, {name: _floats(factor) for name, factor in patch.factors.items()})
            out.reshape(weight.shape)[...] = weight


@dataclass(frozen=True)
class Addition(Patch):
    """Adds `scale` times a matrix that is made from the factors. The scale goes into the smallest of them."""

    factors: Mapping[str, StoredTensor]
    scale: float

    def __hash__(self) -> int:
        return hash((*self.factors.values(), self.scale))

    @abstractmethod
    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        """These rows of the matrix as a new array, with the scale in it."""

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        weight += self.change(factors).reshape(weight.shape)
        return weight

    def from_row(self, first: int) -> Patch:
        return Excerpt(self, first)


class LowRank(Addition):
    """LoRA and LoCon: up [out, rank, 1...] @ down [rank, in, kernel...]."""

    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        return (_matrix(factors["up"])[rows] * self.scale) @ _matrix(factors["down"])

    @property
    def terms(self) -> list[Term]:
        return [Term(self.factors["up"], self.factors["down"], self.scale)]


class Tucker(Addition):
    """LoCon with a core: up [out, r, 1...], mid [r, s, kernel...] and down [s, in, 1...]."""

    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        return _tucker(_matrix(factors["up"])[rows] * self.scale, factors["mid"], _matrix(factors["down"]))


class Hadamard(Addition):
    """LoHa: the elementwise product of two products."""

    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        change = _product(factors, "1", self.scale, rows)
        change *= _product(factors, "2", 1.0, rows)
        return change


class Kronecker(Addition):
    """LoKr: the Kronecker product of two matrices, either of which may be a product."""

    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        outer, inner = _product(factors, "1", self.scale), _product(factors, "2", 1.0)
        start, stop, _ = rows.indices(len(outer) * len(inner))
        first, skipped = divmod(start, len(inner))
        blocks = outer[first : (stop - 1) // len(inner) + 1, None, :, None] * inner[None, :, None, :]
        return blocks.reshape(len(blocks) * len(inner), -1)[skipped : skipped + stop - start]


class Difference(Addition):
    """The whole change, stored as `difference`."""

    def change(self, factors: Mapping[str, Any], rows: slice = _ALL) -> Any:
        return factors["difference"][rows] * self.scale


@dataclass(frozen=True)
class Excerpt(Patch):
    """Adds a part of a change that is larger than the weight: its rows from `first` on, and its first columns.

    A LoRA may treat several layers, such as q, k and v, as one stacked matrix.
    """

    addition: Addition
    first: int
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", self.addition.factors)

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        change = self.addition.change(factors, slice(self.first, self.first + len(weight)))
        weight += _matrix(change)[:, : weight.shape[1]]
        return weight

    def from_row(self, first: int) -> Patch:
        return Excerpt(self.addition, self.first + first)

    @property
    def terms(self) -> list[Term] | None:
        whole = self.addition.terms
        return whole and [term._replace(first=self.first) for term in whole]


@dataclass(frozen=True)
class Replacement(Patch):
    """Puts the rows of `whole` from `first` on in the weight's place."""

    whole: StoredTensor
    first: int = 0
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", {"whole": self.whole})

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        weight[...] = _matrix(factors["whole"])[self.first : self.first + len(weight)]
        return weight


@dataclass(unsafe_hash=True)
class ColumnSquares(StoredTensor):
    """The sum of squares down each column of a stack of matrices. It is worked out once, for all of them."""

    parts: tuple[StoredTensor, ...] = field(compare=False)
    origin: Hashable  # what the parts are made from; they may hold such sums in turn, and would be slow to compare

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.parts[0].shape[1:2], np.dtype(np.float32)

    def read_into(self, out: NDArray[Any]) -> None:
        out[...] = self._sums

    @cached_property
    def _sums(self) -> Any:
        return sum(np.square(_floats(part)).sum(0) for part in self.parts)


@dataclass(frozen=True)
class Rescaled(Patch):
    """DoRA: after `direction`, each output's or each input's weights are given the length in `magnitude`.

    `strength` blends the result with the weight as it was, as in A1111 and ComfyUI.
    """

    direction: Addition
    magnitude: StoredTensor
    per_input: bool
    strength: float
    first: int = 0  # the weight's first row in the stack that the patch is for
    squares: ColumnSquares | None = None  # the whole stack's, which lengths per input need
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        shared = {"squares": self.squares} if self.squares else {}
        object.__setattr__(self, "factors", {**self.direction.factors, "magnitude": self.magnitude, **shared})

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        rows = slice(self.first, self.first + len(weight))
        turned = self.direction.change(factors, rows).reshape(weight.shape)
        turned += weight
        magnitude = factors["magnitude"].reshape(-1, 1)[_ALL if self.per_input else rows]
        if self.per_input:
            turned = turned.reshape(len(weight), len(magnitude), -1)
        squares = factors["squares"] if self.squares else (turned * turned).sum((0, 2) if self.per_input else 1)
        squares = squares.reshape(-1, 1)
        turned *= magnitude * self.strength / (squares**0.5 + _NORM_EPSILON)
        turned = turned.reshape(weight.shape)
        if self.strength != 1:
            turned += weight * (1 - self.strength)
        return turned


@dataclass(frozen=True)
class FirstColumns(Patch):
    """A patch for fewer inputs than the weight has: an inpainting model's first filter also reads a mask."""

    patch: Patch
    columns: int
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", self.patch.factors)

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        weight[:, : self.columns] = self.patch.apply(weight[:, : self.columns], factors)
        return weight


def _floats(tensor: StoredTensor) -> NDArray[np.float32]:
    return tensor.exact().read().astype(np.float32, copy=False)


def _matrix(factor: Any) -> Any:
    return factor.reshape(len(factor), -1)


def _tucker(up: Any, core: Any, down: Any) -> Any:
    return up @ _matrix(down.T @ core.reshape(len(core), len(down), -1))


def _product(factors: Mapping[str, Any], number: str, scale: float, rows: slice = _ALL) -> Any:
    """LyCORIS stores a matrix whole as w1, as w1_a @ w1_b, or with a core t1 between them and w1_a transposed."""
    if f"w{number}" in factors:
        return _matrix(factors[f"w{number}"])[rows] * scale
    first, second = _matrix(factors[f"w{number}_a"]) * scale, _matrix(factors[f"w{number}_b"])
    if f"t{number}" in factors:
        return _tucker(first.T[rows], factors[f"t{number}"], second)
    return first[rows] @ second
