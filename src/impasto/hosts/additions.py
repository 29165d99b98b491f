"""What a host may add to a UNet's call: FreeU, perturbed attention, and an IP-Adapter's attention to pictures.

Each is a wiring, which says where the graph changes, and values for the inputs that this gives it. Attention layers
are named by their paths in the graph, such as mid_block.attentions.0.transformer_blocks.0.attn1.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Value
from impasto.models.blocks import SELF_ATTENTION
from impasto.models.freeu import FreeUScales, freeu_inputs
from impasto.models.ip_adapter import image_gain_name, keys_values_name
from impasto.models.perturbed import perturbed
from impasto.pipeline.conditioning.freeu import FreeUWiring
from impasto.pipeline.conditioning.ip_adapter import IPAdapterWiring
from impasto.pipeline.stages import Wiring

_DROPPED, _ADDED = "perturbed dropped", "perturbed added"


class UNetAddition(ABC):
    """Equal ones have equal inputs, which are then made and brought to the device only once."""

    @property
    @abstractmethod
    def wiring(self) -> Wiring: ...

    def common_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        """Those that are the same for all rows. Each is broadcast to its port."""
        return {}

    def row_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        """Those that have an entry for each row of the host's call."""
        return {}


@dataclass(frozen=True)
class FreeUAddition(UNetAddition):
    scales: FreeUScales
    kind: FreeUWiring

    @property
    def wiring(self) -> Wiring:
        return self.kind

    def common_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        return {name: torch.tensor(values) for name, values in freeu_inputs(ports, self.scales).items()}


@dataclass(frozen=True)
class _PerturbedLayers(Wiring):
    """Hosts let the user choose the layers, which may be of any width."""

    layers: frozenset[str]

    title = "perturbed-attention guidance"

    def rewrite(self) -> Rewrite:
        shares = cache(lambda name, rows, channels: Builder().input(f"{name} {channels}", rows, channels))

        def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
            if tap.name != SELF_ATTENTION or g.path not in self.layers:
                return x
            return perturbed(g, tap, x, shares(_DROPPED, x.images, x.channels), shares(_ADDED, x.images, x.channels))

        return rewrite


@dataclass(frozen=True)
class PerturbedAddition(UNetAddition):
    """In these layers, each pixel of the marked rows attends only to itself."""

    layers: frozenset[str]
    rows: tuple[bool, ...]

    @property
    def wiring(self) -> Wiring:
        return _PerturbedLayers(self.layers)

    def row_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        column = torch.tensor(self.rows, dtype=torch.float32)[:, None]
        signs = {name: sign for name in ports for kind, sign in ((_DROPPED, -1), (_ADDED, 1)) if name.startswith(kind)}
        return {name: (sign * column).expand(-1, ports[name].channels) for name, sign in signs.items()}


class PictureAddition(UNetAddition):
    """These layers also attend to a picture's tokens. The host's own code has made the keys and the weighted values."""

    def __init__(self, number: int, layers: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        self._table = torch.cat([each for pair in layers.values() for each in pair], -1)
        widths = tuple((layer, keys.shape[-1]) for layer, (keys, _) in layers.items())
        self._wiring = IPAdapterWiring(number, widths, self._table.shape[1])

    @property
    def wiring(self) -> Wiring:
        return self._wiring

    def common_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        return {image_gain_name(self._wiring.number): torch.ones(1)}

    def row_inputs(self, ports: Mapping[str, Value]) -> Mapping[str, Tensor]:
        return {keys_values_name(self._wiring.number): self._table}


def picture_additions(attended: Mapping[str, Sequence[tuple[Tensor, Tensor]]]) -> list[UNetAddition]:
    """From the keys and values, [rows, tokens, channels], of each picture that each layer attends to."""
    groups: dict[tuple[int, int], dict[str, tuple[Tensor, Tensor]]] = {}
    for layer, pairs in attended.items():
        for place, pair in enumerate(pairs):
            groups.setdefault((place, pair[0].shape[1]), {})[layer] = pair
    return [PictureAddition(number, layers) for number, layers in enumerate(groups.values())]
