"""Presents a host's torch weights as the tensors that the back ends pack."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from impasto.errors import ImpastoError
from impasto.graph.graph import Graph
from impasto.tensors.stored import ResidentTensor

_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
_BIT_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class UnsupportedError(ImpastoError):
    """Something that only the host can do. The message is a clause that follows "because"."""


class HostPatch(NamedTuple):
    """A change that the host would merge into a weight, such as its LoRAs."""

    identity: object  # equal only for the same patch
    apply: Callable[[torch.Tensor], torch.Tensor]  # gets a float32 copy on the working device, which it may alter


class HostTensor(ResidentTensor):
    """A host's weight. It equals an earlier one if the weight has not changed since, wherever the host has moved it."""

    def __init__(self, tensor: torch.Tensor, device: torch.device, patch: HostPatch | None = None) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_floating_point():
            raise UnsupportedError("the weights are quantised")
        if tensor.is_meta:
            raise UnsupportedError("the weights are offloaded")
        self._tensor, self._device, self._patch = tensor, device, patch
        self._type = tensor.dtype
        if self._type not in _NUMPY_TYPES:
            self._type = torch.float16 if tensor.element_size() == 1 else torch.float32
        self.shape, self.dtype, self.size = tuple(tensor.shape), np.dtype(_NUMPY_TYPES[self._type]), tensor.numel()
        self._stamp = (version(tensor), sample(tensor).cpu().numpy().tobytes(), patch and patch.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostTensor) and self._tensor is other._tensor and self._stamp == other._stamp

    def __hash__(self) -> int:
        return id(self._tensor)

    @property
    def resident(self) -> torch.Tensor:
        """The weight with its patch merged in. The host's tensor is left as it is."""
        with torch.no_grad():
            if self._patch is None:
                return self._tensor.detach().to(self._type)
            patched = self._patch.apply(self._tensor.to(self._device).to(torch.float32, copy=True))
        if patched.shape != self.shape:
            raise UnsupportedError("a LoRA changes the shape of a weight")
        return patched.to(self._type)

    def read_into(self, out: NDArray[Any]) -> None:
        as_torch(out).view(self.shape).copy_(self.resident)


def as_torch(array: Any) -> torch.Tensor:
    """A torch view of the array's memory."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def version(tensor: torch.Tensor) -> int:
    """The tensor's count of writes in place, which misses those through `.data`. It is -1 for an inference tensor."""
    return -1 if tensor.is_inference() else tensor._version


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the bits of about a hundred elements. Fusing a LoRA escapes `version`, but changes nearly all."""
    values = tensor.detach()
    values = values[:: max(1, len(values) // 4), : 32 if values.ndim == 2 else 8] if values.ndim > 1 else values[:128]
    return values.view(_BIT_TYPES[values.element_size()])


def check_against(graphs: list[Graph], tensors: Mapping[str, HostTensor]) -> None:
    """Refuse tensors whose names or shapes differ from the graphs' weights. An extra one is a layer left unrun."""
    shapes = {weight.names[0]: weight.shape for graph in graphs for weight in graph.weights}
    if odd := sorted(shapes.keys() ^ tensors.keys()):
        raise UnsupportedError(f"the model {'has' if odd[0] in tensors else 'lacks'} {odd[0]}")
    for name, shape in shapes.items():
        if tensors[name].shape not in (shape, (*shape, 1, 1)):
            raise UnsupportedError(f"{name} has the shape {list(tensors[name].shape)}")
