"""Reads diffusers' UNet and VAE: their configs, their weights, and the LoRAs that peft has put on them."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from impasto.families.common.json_config import JsonConfig
from impasto.hosts.layers import require_plain
from impasto.hosts.tensors import HostPatch, HostTensor, UnsupportedError

_PACKAGES = ("torch.nn.", "diffusers.models.", "peft.tuners.lora.")
_PROCESSORS = {
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "SlicedAttnProcessor",
    "XFormersAttnProcessor",
}
_COPIES = (".to_qkv.", ".to_kv.")  # fuse_qkv_projections keeps the original weights beside these fused ones


def settings_of(module: Any, title: str) -> JsonConfig:
    settings = JsonConfig(Path(f"The pipeline's {title}"), optional=True)
    settings.values = json.loads(module.to_json_string())
    return settings


def read_weights(module: Any, device: torch.device, lora_scale: float) -> Mapping[str, HostTensor]:
    require_plain(module, lambda kind: kind.__module__.startswith(_PACKAGES))
    patches = {}
    for name, layer in module.named_modules():
        attributes = vars(layer)
        if hasattr(layer, "set_processor") and (kind := type(layer.processor).__name__) not in _PROCESSORS:
            raise UnsupportedError(f"attention runs through {kind}")
        if all(attributes.get(factor) for factor in ("s1", "s2", "b1", "b2")):
            raise UnsupportedError("FreeU is on")
        if "base_layer" in layer._modules:
            patches[f"{name}.base_layer.weight"] = _lora_patch(layer, device, lora_scale)
    return {
        name.replace(".base_layer.", "."): HostTensor(weight, device, patches.get(name))
        for name, weight in module.named_parameters()
        if ".lora_" not in name and not any(copy in name for copy in _COPIES)
    }


def _lora_patch(layer: Any, device: torch.device, lora_scale: float) -> HostPatch | None:
    """The LoRAs that peft's own forward would add to a layer. It adds none to a layer into which any is fused."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # peft's forward does the same
    names = [] if layer.disable_adapters or layer.merged else [n for n in layer.active_adapters if n in layer.lora_A]
    loras = []
    for name in names:
        if (
            layer.use_dora.get(name)
            or name in getattr(layer, "lora_variant", ())
            or layer.lora_B[name].bias is not None
        ):
            raise UnsupportedError(f"the adapter {name} is not a plain LoRA (call fuse_lora to use it with Impasto)")
        up, down = (HostTensor(factors[name].weight, device) for factors in (layer.lora_B, layer.lora_A))
        loras.append((up, down, layer.scaling[name] * lora_scale))
    return HostPatch(loras, partial(_merged, loras)) if loras else None


def _merged(loras: list[tuple[HostTensor, HostTensor, float]], weight: Tensor) -> Tensor:
    for *factors, scale in loras:
        up, down = (factor.resident.to(weight.device).float().flatten(1) for factor in factors)
        weight.add_((up @ down).view(weight.shape), alpha=scale)
    return weight
