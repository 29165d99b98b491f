"""Reads diffusers' networks: their configs, their weights, and the LoRAs that peft has put on them."""

import json
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from impasto.families.common.json_config import JsonConfig
from impasto.hosts.layers import require_plain
from impasto.hosts.tensors import HostPatch, HostTensor, UnsupportedError
from impasto.tensors.stored import Term

_PACKAGES = ("torch.nn.", "diffusers.models.", "diffusers.quantizers.gguf.", "peft.tuners.lora.")
_PROCESSORS = {
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "FusedJointAttnProcessor2_0",
    "JointAttnProcessor2_0",
    "SlicedAttnProcessor",
    "XFormersAttnProcessor",
}
# fuse_qkv_projections keeps the original weights beside these fused ones.
_COPIES = (".to_qkv.", ".to_kv.", ".to_added_qkv.", ".to_added_kv.")


def settings_of(module: Any, title: str) -> JsonConfig:
    settings = JsonConfig(Path(f"The pipeline's {title}"), optional=True)
    settings.values = json.loads(module.to_json_string())
    return settings


def read_weights(
    module: Any, device: torch.device, dtype: torch.dtype, lora_scale: float, applied: Collection[str] = ()
) -> Mapping[str, HostTensor]:
    """`dtype` is the type that the module computes in. The caller applies the attention processors in `applied`."""
    require_plain(module, lambda kind: kind.__module__.startswith(_PACKAGES), _only_casts)
    patches = {}
    for name, layer in module.named_modules():
        if hasattr(layer, "set_processor") and not _is_plain_processor(layer.processor, applied):
            raise UnsupportedError(f"attention runs through {type(layer.processor).__name__}")
        if "base_layer" in layer._modules:
            patches[f"{name}.weight"] = _lora_patch(layer, device, lora_scale)
    weights = without_adapters(module).items()
    return {name: HostTensor(weight, device, patches.get(name), widened=dtype) for name, weight in weights}


def without_adapters(module: Any) -> dict[str, Tensor]:
    """The module's own parameters, under the names that they had before peft wrapped their layers."""
    return {
        name.replace(".base_layer.", "."): weight
        for name, weight in module.named_parameters()
        if ".lora_" not in name and not any(copy in name for copy in _COPIES)
    }


def _is_plain_processor(processor: Any, applied: Collection[str]) -> bool:
    """The transformers' own lie in their files. Those with weights, such as an IP-Adapter's, are modules."""
    is_own = type(processor).__module__.startswith("diffusers.models.transformers.")
    return (is_own and not isinstance(processor, torch.nn.Module)) or type(processor).__name__ in (
        *_PROCESSORS,
        *applied,
    )


def _only_casts(layer: Any) -> bool:
    """Whether the layer's forward is that of `enable_layerwise_casting`, which keeps weights in FP8."""
    hooks = getattr(getattr(layer, "_diffusers_hook", None), "hooks", {})
    return bool(hooks) and hooks.keys() <= {"layerwise_casting", "peft_autocast_disable"}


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
        loras.append(Term(up, down, layer.scaling[name] * lora_scale))
    return HostPatch(loras, partial(_merged, loras), lambda: loras) if loras else None


def _merged(loras: list[Term], weight: Tensor) -> Tensor:
    for *factors, scale, _ in loras:
        up, down = (cast(HostTensor, factor).resident.to(weight.device).float().flatten(1) for factor in factors)
        weight.add_((up @ down).view(weight.shape), alpha=scale)
    return weight
