"""Tensors with changes on top, such as LoRAs. The base is never altered, so dropping a change restores it exactly."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.tensors import StoredTensor


class Patch(ABC):
    """Patches that make the same change compare equal."""

    factors: Mapping[str, StoredTensor]

    @abstractmethod
    def apply(self, weight: Any, factors: Mapping[str, Any]) -> Any:
        """The changed weight, which may be `weight` itself. It is float32 [first axis, all others], as are `factors`
        but in their own shapes. Only what NumPy and torch spell alike is used, so that this runs where the data is."""


@dataclass(unsafe_hash=True)
class PatchedTensor(StoredTensor):
    """Reading it merges on the host. A back end may instead read `base` and apply the patches on its device."""

    base: StoredTensor
    patches: tuple[Patch, ...]

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.base.shape, self.base.dtype

    def read_into(self, out: NDArray[Any]) -> None:
        weight = self.base.read().astype(np.float32).reshape(self.shape[0], -1)
        for patch in self.patches:
            weight = patch.apply(weight, {name: t.read().astype(np.float32) for name, t in patch.factors.items()})
        out.reshape(weight.shape)[...] = weight
