"""Presents a host's torch weights as the tensors that the back ends pack."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, get_args

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from impasto.errors import ImpastoError
from impasto.graph.encoding import WeightEncoding
from impasto.graph.graph import Graph
from impasto.graph.weight import QuantisedFormat
from impasto.hosts.quantised import codes, codes_of, quantisation_of
from impasto.tensors.dither import Dither
from impasto.tensors.stored import ResidentTensor, StoredTensor, Term, with_terms

_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
_BIT_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCALES = ("scale_weight", "scale_input", "input_scale")  # the last two are for rounding a layer's input to FP8


class UnsupportedError(ImpastoError):
    """Something that only the host can do. The message is a clause that follows "because"."""


class TooLittleMemoryError(UnsupportedError):
    """A job that was weighed against the free memory before anything was allocated for it."""

    def __init__(self, reason: str, nbytes: int) -> None:
        super().__init__(reason)
        self.nbytes = nbytes  # that would have to be free


class HostPatch(NamedTuple):
    """A change that the host would merge into a weight, such as its LoRAs."""

    identity: object  # equal only for the same patch
    apply: Callable[[torch.Tensor], torch.Tensor]  # gets a float32 copy on the working device, which it may alter
    terms: Callable[[], Sequence[Term] | None] = lambda: None  # the change, if it is a sum of plain LoRAs


Source = Callable[[str, torch.Tensor], tuple[torch.Tensor, HostPatch | None]]


class _HostPart(ResidentTensor):
    """A run of the codes or of the scales of a host's weight."""

    def __init__(self, whole: Callable[[], torch.Tensor], start: int, length: int, dtype: str) -> None:
        self.shape, self.dtype, self._whole, self._start = (length,), np.dtype(dtype), whole, start

    @property
    def resident(self) -> torch.Tensor:
        return self._whole().reshape(-1).narrow(0, self._start, self.shape[0]).contiguous()

    def read_into(self, out: NDArray[Any]) -> None:
        as_torch(out).copy_(self.resident)


class HostTensor(ResidentTensor):
    """A host's weight. It equals an earlier one if the weight has not changed since, wherever the host has moved it.

    A quantised one has the type `widened`, which is the one that the host computes in. With `wide`, its file
    forbids products in 8 bits.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        device: torch.device,
        patch: HostPatch | None = None,
        *,
        widened: torch.dtype = torch.float16,
        scale: torch.Tensor | None = None,
        wide: bool = False,
    ) -> None:
        self._tensor, self._device, self._patch = tensor, device, patch
        self._quantised = quantisation_of(tensor, scale)
        if not self._quantised and (codes(tensor) is not tensor or not tensor.is_floating_point()):
            raise UnsupportedError(f"its weights are quantised in an unknown way ({type(tensor).__name__})")
        if tensor.is_meta:
            raise UnsupportedError("the weights are offloaded")
        self._type = widened if self._quantised else tensor.dtype
        if self._type not in _NUMPY_TYPES:  # either kind of 16 bits holds FP8 exactly
            narrow = widened if widened == torch.bfloat16 else torch.float16
            self._type = narrow if self._type.itemsize == 1 else torch.float32
        self.shape = self._quantised.shape if self._quantised else tuple(tensor.shape)
        self.dtype, self.size = np.dtype(_NUMPY_TYPES[self._type]), math.prod(self.shape)
        self.codes = codes_of(tensor, scale, wide=wide)
        self.is_coarse = self.codes is not None
        kept = self.codes.encoding.codes if self.codes and not self.codes.encoding.flat and not patch else None
        self.block_type = next((each for each in get_args(QuantisedFormat) if each == kept), None)
        values = sample(codes(tensor)).cpu().numpy().tobytes()
        self._stamp = (version(codes(tensor)), values, self._type, patch and patch.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostTensor) and self._tensor is other._tensor and self._stamp == other._stamp

    def __hash__(self) -> int:
        return id(self._tensor)

    @property
    def resident(self) -> torch.Tensor:
        """The weight with its patch merged in. The host's tensor is left as it is."""
        with torch.no_grad():
            if self._patch is None:
                return self._base(self._type).to(self._type)
            patched = self._patch.apply(self._base(torch.float32).to(self._device).to(torch.float32, copy=True))
        if patched.shape != self.shape:
            raise UnsupportedError("a LoRA changes the shape of a weight")
        return (_dithered(patched) if self._type == torch.bfloat16 else patched).to(self._type)

    def read_into(self, out: NDArray[Any]) -> None:
        as_torch(out).view(self.shape).copy_(self.resident)

    def read_blocks(self, rows: slice = slice(None)) -> NDArray[np.uint8]:
        parts = self.encoded_rows(rows)
        in_order = (parts[name].resident.cpu() for name in ("row_scales", "codes") if name in parts)
        count = len(range(self.shape[0])[rows])
        return torch.cat([part.view(torch.uint8).view(count, -1) for part in in_order], 1).numpy().reshape(-1)

    @property
    def encoding(self) -> WeightEncoding | None:
        return self.codes and with_terms(self.codes.encoding, self.shape, self.terms)

    @property
    def encoded(self) -> Mapping[str, StoredTensor]:
        return self.encoded_rows(slice(None))

    @cached_property
    def terms(self) -> Sequence[Term] | None:
        return self._patch.terms() if self._patch else ()

    def encoded_rows(self, rows: slice) -> dict[str, "_HostPart"]:
        assert self.codes
        chosen, row_size = range(self.shape[0])[rows], self.size // self.shape[0]
        before, own = (self.codes.encoding.parts(count, count * row_size) for count in (chosen.start, len(chosen)))
        return {name: _HostPart(self.codes.parts[name], before[name][0], *own[name]) for name in own}

    def _base(self, dtype: torch.dtype) -> torch.Tensor:
        if self._quantised:
            return self._quantised.widened(self._device, dtype).reshape(self.shape)
        stored = self._tensor.detach()
        return stored.to(self._device) if stored.element_size() == 1 else stored  # FP8 crosses the bus as it is


@dataclass(unsafe_hash=True)
class HostRows(ResidentTensor):
    """The rows of a host's weight from `first` on, in a graph's shape. Hosts stack layers such as q, k and v."""

    whole: HostTensor
    first: int
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self.dtype, self._is_all = self.whole.dtype, math.prod(self.shape) == self.whole.size
        self._rows = slice(None) if self._is_all else slice(self.first, self.first + self.shape[0])
        self.block_type = self.whole.block_type if self.shape[1:] == self.whole.shape[1:] else None
        self.is_coarse = self.whole.is_coarse

    @property
    def encoding(self) -> WeightEncoding | None:
        own = self.whole.codes and self.whole.codes.encoding
        if not own or self.shape[1:2] != self.whole.shape[1:2] or (own.flat and not self._is_all):
            return None
        return with_terms(own, self.shape, self.terms)

    @property
    def encoded(self) -> Mapping[str, StoredTensor]:
        return self.whole.encoded_rows(self._rows)

    @property
    def terms(self) -> Sequence[Term] | None:
        """A LoRA may be for only some of a stack's rows."""
        moved = [term._replace(first=term.first + self.first) for term in self.whole.terms or ()]
        return self.whole.terms and tuple(term for term in moved if -self.shape[0] < term.first < term.up.shape[0])

    @property
    def resident(self) -> torch.Tensor:
        return (self.whole.resident if self._is_all else latest_whole(self.whole)[self._rows]).reshape(self.shape)

    def read_into(self, out: NDArray[Any]) -> None:
        as_torch(out).view(self.shape).copy_(self.resident)

    def read_blocks(self) -> NDArray[np.uint8]:
        return self.whole.read_blocks(self._rows)

    def read_rows(self, rows: NDArray[np.integer[Any]]) -> NDArray[Any]:
        return self.resident[torch.from_numpy(rows)].float().cpu().numpy()


@lru_cache(1)
def latest_whole(tensor: HostTensor) -> torch.Tensor:
    """A stack's parts are packed in a row, so it is widened and merged once. Whoever packs clears this afterwards."""
    return tensor.resident


def host_tensors(
    module: torch.nn.Module, device: torch.device, widened: torch.dtype, source: Source
) -> dict[str, HostTensor]:
    """A module's named weights, each with the base and the patch that `source` gives, and without their scales."""
    tensors, weights = {}, dict(module.named_parameters())
    wide = {name for name, layer in module.named_modules() if getattr(layer, "_full_precision_mm_config", False)}
    for name, weight in weights.items():
        layer, _, parameter = name.rpartition(".")
        if parameter not in _SCALES:
            base, patch = source(name, weight)
            scale = weights.get(f"{layer}.scale_weight") if parameter == "weight" else None
            tensors[name] = HostTensor(base, device, patch, widened=widened, scale=scale, wide=layer in wide)
    return tensors


def _dithered(weight: torch.Tensor) -> torch.Tensor:
    """Rounding to the nearest bfloat16 would undo a weak LoRA."""
    dither = Dither(tuple(weight.shape))
    noise = {name: torch.tensor(each.read(), device=weight.device) for name, each in dither.factors.items()}
    return torch.as_tensor(dither.apply(weight.float().reshape(len(weight), -1), noise)).reshape(weight.shape)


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
