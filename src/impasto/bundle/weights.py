"""A bundle's tables of tensors and of the weights that are packed from them. Programs name weights by their numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from impasto.backends.opencl.packing import Piece
from impasto.backends.weight_store import WeightUse
from impasto.graph.weight import Weight
from impasto.tensors.quantised import quantised
from impasto.tensors.stored import assumed_tensors

Shape = tuple[int, ...]


class FileKey(NamedTuple):
    """One place where a file may keep a tensor, behind its network's prefix."""

    key: str
    part: int = 0  # which of so many equal runs of the stored rows
    parts: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class NetworkKeys:
    """How files name one network's tensors."""

    name: str
    title: str
    prefixes: Sequence[str] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    keys: Mapping[str, Sequence[FileKey]] = field(default_factory=dict)
    quirks: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # further fields of some tensors
    lora_prefixes: Sequence[str] = ()
    lora_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    quantisable: bool = False


TRIAL = NetworkKeys("trial", "a kernel's trial")  # its tensors are random, and are added as they are met


class WeightTable:
    def __init__(self, networks: Sequence[NetworkKeys]) -> None:
        self._networks = {each.name: each for each in (*networks, TRIAL)}
        self._tensors: dict[tuple[str, str, Shape], int] = {}
        self._weights: dict[tuple[tuple[int, ...], bool, int, int], int] = {}

    def tensor(self, network: str, name: str, shape: Shape | None = None) -> int:
        key = network, name, self._networks[network].shapes.get(name) or shape or ()
        return self._tensors.setdefault(key, len(self._tensors))

    def weight(self, network: str, unit: WeightUse | Piece) -> int:
        (weight, gated), first, end = unit if isinstance(unit, Piece) else (unit, 0, unit.weight.shape[0])
        parts = tuple(self.tensor(network, name, weight.shape) for name in weight.names)
        return self._weights.setdefault((parts, gated, first, end), len(self._weights))

    def described(self) -> dict[str, Any]:
        """The manifest's part. It has the tensors that programs read, and the idle ones that LoRAs may name."""
        for network in self._networks.values():
            for name in network.lora_names:
                self.tensor(network.name, name)
        names = list(self._networks)
        return {
            "networks": [
                {"name": own.name, "title": own.title, "prefixes": own.prefixes, "lora_prefixes": own.lora_prefixes}
                for own in self._networks.values()
            ],
            "tensors": [
                {"network": names.index(network), **_described(self._networks[network], name, shape)}
                for network, name, shape in self._tensors
            ],
            "weights": list(self._weights),
        }


def _described(network: NetworkKeys, name: str, shape: Shape) -> dict[str, Any]:
    in_blocks = quantised(assumed_tensors([Weight((name,), shape)]), "q8_0")[name].block_type is not None
    return {
        "name": name,
        "shape": [shape[0], *([shape[1], math.prod(shape[2:])] if shape[1:] else [])],
        "keys": network.keys.get(name, ()),
        "lora_names": network.lora_names.get(name, ()),
        "quantisable": network.quantisable and in_blocks,
        **network.quirks.get(name, {}),
    }
