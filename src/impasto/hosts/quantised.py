"""The quantised weights of hosts: GGUF's blocks, scaled FP8, and tensor classes that can widen themselves.

The host's own code widens them, on the working device, so the values are those that it would compute with.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from impasto.graph.weight import QuantisedFormat


class Quantisation(NamedTuple):
    shape: tuple[int, ...]
    widened: Callable[[torch.device, torch.dtype], Tensor]  # the type is a wish, which the result need not have
    format: QuantisedFormat | None = None  # if a back end can keep the codes as they are
    rows: Callable[[], Tensor] | None = None  # in that format, as [rows, bytes]


def quantisation_of(weight: Any, scale: Tensor | None) -> Quantisation | None:
    """How to read a weight that is not plain floats, if that is known. `scale` lies beside an old scaled FP8 weight."""
    own_code = sys.modules.get(type(weight).__module__)
    if scale is not None:
        return Quantisation(tuple(weight.shape), lambda device, _: weight.to(device).float() * scale.to(device))
    if hasattr(weight, "tensor_type") and hasattr(own_code, "dequantize_tensor"):  # ComfyUI-GGUF's
        return _gguf(weight, weight.tensor_type, weight.shape, vars(own_code)["dequantize_tensor"])
    if hasattr(weight, "quant_shape") and hasattr(own_code, "dequantize_gguf_tensor"):  # diffusers'
        widen = vars(own_code)["dequantize_gguf_tensor"]
        return _gguf(weight, weight.quant_type, shape_of(weight), lambda moved, _: widen(moved))
    if type(weight).dequantize is not Tensor.dequantize:  # ComfyUI's and torchao's
        shape, kept = tuple(weight.shape), _int8_format(weight)
        return Quantisation(shape, lambda device, _: weight.to(device).dequantize(), kept, lambda: _int8_rows(weight))
    return None


def shape_of(weight: Any) -> tuple[int, ...]:
    """The shape of the weight's values, and not of its codes."""
    return tuple(getattr(weight, "quant_shape", weight.shape))


def codes(weight: Any) -> Tensor:
    """The plain tensor that holds a weight's numbers, or its codes if it is quantised."""
    if type(weight) in (Tensor, torch.nn.Parameter):
        return weight  # type: ignore[no-any-return]
    if hasattr(weight, "__tensor_flatten__"):
        return codes(getattr(weight, weight.__tensor_flatten__()[0][0]))
    return weight.as_subclass(Tensor)  # type: ignore[no-any-return]


def _gguf(weight: Any, kind: Any, shape: Any, widen: Callable[[Any, torch.dtype], Any]) -> Quantisation:
    kept = _known(getattr(kind, "name", "").lower()) if len(shape) == 2 and len(codes(weight)) == shape[0] else None
    return Quantisation(
        tuple(shape),
        lambda device, dtype: codes(widen(weight.to(device), dtype)),
        kept,
        lambda: codes(weight).cpu().view(torch.uint8),
    )


def _int8_format(weight: Any) -> QuantisedFormat | None:
    """The format of ComfyUI's int8, which has a scale for the matrix or for each row, and may be rotated."""
    is_int8 = getattr(getattr(weight, "layout_cls", None), "__name__", "") == "TensorWiseINT8Layout"
    if not is_int8 or weight.ndim != 2 or weight.params.scale.numel() not in (1, len(weight)):
        return None
    return _known(f"convrot{weight.params.convrot_groupsize}" if getattr(weight.params, "convrot", False) else "int8")


def _int8_rows(weight: Any) -> Tensor:
    scales = weight.params.scale.cpu().float().reshape(-1, 1).expand(len(weight), 1).clone()
    return torch.cat([scales.view(torch.uint8), codes(weight).cpu().view(torch.uint8)], 1)


def _known(name: str) -> QuantisedFormat | None:
    return next((each for each in get_args(QuantisedFormat) if each == name), None)
