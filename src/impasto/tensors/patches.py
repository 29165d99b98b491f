"""Tensors with changes on top, such as LoRAs. The base is never altered, so dropping a change restores it exactly."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.tensors.stored import StoredTensor

_NORM_EPSILON = float(np.finfo(np.float32).eps)


class Patch(ABC):
    """A change to a weight. Patches that make the same change compare equal."""

    factors: Mapping[str, StoredTensor]

    @abstractmethod
    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        """The changed weight, which may be `weight` itself. It is float32 [first axis, all others], as are `factors`
        but in their own shapes. Only what NumPy and torch spell alike is used, so that this runs where the data is."""


@dataclass(unsafe_hash=True)
class PatchedTensor(StoredTensor):
    """A tensor under patches. Reading it merges on the host; a back end may instead merge on its device."""

    base: StoredTensor
    patches: tuple[Patch, ...]

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.base.shape, self.base.dtype

    def read_into(self, out: NDArray[Any]) -> None:
        weight = self.base.read().astype(np.float32, copy=False).reshape(self.shape[0], -1)
        with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
            for patch in self.patches:
                weight = patch.apply(weight, {name: t.read().astype(np.float32) for name, t in patch.factors.items()})
            out.reshape(weight.shape)[...] = weight


@dataclass(frozen=True)
class Addition(Patch):
    """Adds `scale` times a matrix that is made from the factors. The scale goes into the smallest of them."""

    factors: Mapping[str, StoredTensor]
    scale: float

    def __hash__(self) -> int:
        return hash((*self.factors.values(), self.scale))

    @abstractmethod
    def change(self, factors: Mapping[str, Any]) -> Any:
        """A new array, with the scale in it."""

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        weight += self.change(factors).reshape(weight.shape)
        return weight


class LowRank(Addition):
    """LoRA and LoCon: up [out, rank, 1...] @ down [rank, in, kernel...]."""

    def change(self, factors: Mapping[str, Any]) -> Any:
        return (_matrix(factors["up"]) * self.scale) @ _matrix(factors["down"])


class Tucker(Addition):
    """LoCon with a core: up [out, r, 1...], mid [r, s, kernel...] and down [s, in, 1...]."""

    def change(self, factors: Mapping[str, Any]) -> Any:
        return _tucker(_matrix(factors["up"]) * self.scale, factors["mid"], _matrix(factors["down"]))


class Hadamard(Addition):
    """LoHa: the elementwise product of two products."""

    def change(self, factors: Mapping[str, Any]) -> Any:
        change = _product(factors, "1", self.scale)
        change *= _product(factors, "2", 1.0)
        return change


class Kronecker(Addition):
    """LoKr: the Kronecker product of two matrices, either of which may be a product."""

    def change(self, factors: Mapping[str, Any]) -> Any:
        return _product(factors, "1", self.scale)[:, None, :, None] * _product(factors, "2", 1.0)[None, :, None, :]


class Difference(Addition):
    """The whole change, stored as `difference`."""

    def change(self, factors: Mapping[str, Any]) -> Any:
        return factors["difference"] * self.scale


@dataclass(frozen=True)
class Rescaled(Patch):
    """DoRA: after `direction`, each output's or each input's weights are given the length in `magnitude`.

    `strength` blends the result with the weight as it was, as in A1111 and ComfyUI.
    """

    direction: Addition
    magnitude: StoredTensor
    per_input: bool
    strength: float
    factors: Mapping[str, StoredTensor] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", {**self.direction.factors, "magnitude": self.magnitude})

    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        turned = self.direction.change(factors).reshape(weight.shape)
        turned += weight
        magnitude = factors["magnitude"].reshape(-1, 1)
        if self.per_input:
            turned = turned.reshape(len(weight), len(magnitude), -1)
        squares = (turned * turned).sum((0, 2) if self.per_input else 1).reshape(-1, 1)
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


def _matrix(factor: Any) -> Any:
    return factor.reshape(len(factor), -1)


def _tucker(up: Any, core: Any, down: Any) -> Any:
    return up @ _matrix(down.T @ core.reshape(len(core), len(down), -1))


def _product(factors: Mapping[str, Any], number: str, scale: float) -> Any:
    """LyCORIS stores a matrix whole as w1, as w1_a @ w1_b, or with a core t1 between them and w1_a transposed."""
    if f"w{number}" in factors:
        return _matrix(factors[f"w{number}"]) * scale
    first, second = _matrix(factors[f"w{number}_a"]) * scale, _matrix(factors[f"w{number}_b"])
    return _tucker(first.T, factors[f"t{number}"], second) if f"t{number}" in factors else first @ second
