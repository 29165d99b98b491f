"""The quantised weights of hosts: GGUF's blocks, scaled FP8, and tensor classes that can widen themselves.

Where the codes are in a known encoding, a back end may keep them. Otherwise the host's own code widens them.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from impasto.graph.encoding import CODE_BLOCKS, NVFP4_GROUP, WeightEncoding, can_be_encoded, gguf_encoding
from impasto.tensors.files.scaled import untiled

_FP8_CODES = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "e5m2"}


class Quantisation(NamedTuple):
    shape: tuple[int, ...]
    widened: Callable[[torch.device, torch.dtype], Tensor]  # the type is a wish, which the result need not have


class HostCodes(NamedTuple):
    encoding: WeightEncoding
    parts: Mapping[
        str, Callable[[], Tensor]
    ]  # those of `WeightEncoding.parts`, in any shape, where the host holds them


def quantisation_of(weight: Any, scale: Tensor | None) -> Quantisation | None:
    """How to read a weight that is not plain floats, if that is known. `scale` lies beside an old scaled FP8 weight."""
    own_code = sys.modules.get(type(weight).__module__)
    if scale is not None:
        return Quantisation(shape_of(weight), lambda device, _: weight.to(device).float() * scale.to(device))
    if hasattr(weight, "tensor_type") and hasattr(own_code, "dequantize_tensor"):  # ComfyUI-GGUF's
        widen = vars(own_code)["dequantize_tensor"]
        return Quantisation(shape_of(weight), lambda device, dtype: codes(widen(weight.to(device), dtype)))
    if hasattr(weight, "quant_shape") and hasattr(own_code, "dequantize_gguf_tensor"):  # diffusers'
        widen = vars(own_code)["dequantize_gguf_tensor"]
        return Quantisation(shape_of(weight), lambda device, _: codes(widen(weight.to(device))))
    if type(weight).dequantize is not Tensor.dequantize:  # ComfyUI's and torchao's
        return Quantisation(shape_of(weight), lambda device, _: weight.to(device).dequantize())
    return None


def codes_of(weight: Any, scale: Tensor | None, *, wide: bool) -> HostCodes | None:
    """The weight's encoding, if it has a known one. With `wide`, its layer must not multiply in 8 bits."""
    shape, layout = shape_of(weight), getattr(getattr(weight, "layout_cls", None), "__name__", "")
    if not can_be_encoded(shape):
        return None
    if (kind := getattr(weight, "tensor_type", getattr(weight, "quant_type", None))) is not None:
        if not (encoding := gguf_encoding(getattr(kind, "name", ""))):
            return None
        is_flat = len(shape) > 2 or shape[1] % CODE_BLOCKS[encoding.codes][0] > 0
        return HostCodes(encoding._replace(flat=is_flat), {"codes": lambda: codes(weight).detach().view(torch.uint8)})
    if codes(weight) is weight:  # nothing tells what the file of an old scaled weight allows
        return _scaled(weight, _FP8_CODES.get(weight.dtype), torch.ones(1) if scale is None else scale, wide=True)
    if not layout or len(shape) > 2 or getattr(params := weight.params, "transposed", False):
        return None
    if layout == "TensorWiseINT8Layout":
        rotation = f"convrot{params.convrot_groupsize}" if getattr(params, "convrot", False) else "int8"
        return _scaled(weight, rotation, params.scale, wide=wide)
    if layout.startswith("TensorCoreFP8"):
        return _scaled(weight, _FP8_CODES.get(codes(weight).dtype), params.scale, wide=wide)
    if layout == "TensorCoreNVFP4Layout" and (found := _scaled(weight, "nvfp4_high", params.scale, wide=False)):
        return found._replace(parts={**found.parts, "groups": lambda: _groups(params.block_scale, *shape)})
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


def _scaled(weight: Any, name: str | None, scale: Tensor, *, wide: bool) -> HostCodes | None:
    rows = weight.shape[0]
    if name not in CODE_BLOCKS or scale.numel() not in (1, rows):
        return None
    parts = {
        "codes": lambda: codes(weight).detach()[:rows].view(torch.uint8),  # NVFP4's rows are padded
        "row_scales": lambda: scale.detach().float().reshape(-1).expand(rows),
    }
    return HostCodes(WeightEncoding(name, wide, flat=len(weight.shape) > 2), parts)


def _groups(tiles: Tensor, rows: int, inputs: int) -> Tensor:
    in_order = untiled(tiles.detach().view(torch.uint8).cpu().numpy())
    return torch.from_numpy(in_order[:rows, : inputs // NVFP4_GROUP])
