"""The sizes that tensors' names and shapes show, for files that come without a config."""

import re

from impasto.families.common.key_names import Named
from impasto.families.common.validate import UnusableError, damaged

_HEAD_SIZE = 64  # in every text encoder, and in the UNets of SD 2 and SDXL
_INDEX = re.compile(r"\.([0-9]{1,2})(?=\.)")


class Outline:
    def __init__(self, network: str, tensors: Named) -> None:
        self._network, self._tensors = network, tensors
        self._counts: dict[str, int] = {}
        for name in tensors:
            for index in _INDEX.finditer(name):
                path = name[: index.start()]
                self._counts[path] = max(self._counts.get(path, 0), int(index[1]) + 1)

    def count(self, path: str) -> int:
        """The length of a list of modules, by its highest index: a gap is then reported as missing tensors."""
        return self._counts.get(path, 0)

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._tensors

    def first_ending(self, ending: str) -> str:
        """The first layer whose name ends so; if there is none, `ending` itself."""
        layers = (name.removesuffix(".weight") for name in self._tensors if name.endswith(f"{ending}.weight"))
        return next(layers, ending)

    def outputs(self, layer: str) -> int:
        return self._shape(layer)[0]

    def inputs(self, layer: str) -> int:
        return self._shape(layer)[1]

    def length(self, norm: str) -> int:
        return self._shape(norm, axes=1)[0]

    def _shape(self, layer: str, axes: int = 2) -> tuple[int, ...]:
        tensor = self._tensors.get(f"{layer}.weight")
        if tensor is None or len(tensor.shape) < axes or not tensor.size:
            raise damaged(f"the {self._network} lacks a usable {layer}.weight")
        return tensor.shape


def usual_heads(network: str, channels: int) -> int:
    if channels % _HEAD_SIZE:
        raise UnusableError(
            f"a single file does not say how many heads a {network} of {channels} channels has. "
            "Use the model's diffusers folder."
        )
    return channels // _HEAD_SIZE
