"""Forge and its forks: where each keeps what the extension calls, and how its patchers hold LoRAs."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from impasto.hosts.versions import first_missing

_MEMORY = "current_loaded_models load_models_gpu VAE_ALWAYS_TILED"
# In the order of `Fork`'s fields.
_FORGE = {  # Forge Neo too
    "backend.memory_management": _MEMORY,
    "backend.patcher.base": "ModelPatcher",
    "backend.patcher.lora": "merge_lora_to_weight",
    "backend.sampling.sampling_function": "sampling_prepare",
}
_REFORGE = {
    "ldm_patched.modules.model_management": _MEMORY,
    "ldm_patched.modules.model_patcher": "ModelPatcher",
    "ldm_patched.modules.lora": "calculate_weight",
    "modules_forge.forge_sampler": "sampling_prepare",
}


class Fork(NamedTuple):
    memory: Any  # the memory manager's module
    patcher_class: Callable[..., Any]
    merge: Callable[[list[Any], Tensor, str], Tensor]  # of a weight's patches, the weight and its key
    prepare: Callable[[Any, Tensor], None]  # loads a patcher for sampling


def known_fork() -> Fork | None:
    for needed in (_FORGE, _REFORGE):
        if not first_missing(needed):
            memory, *others = map(importlib.import_module, needed)
            return Fork(memory, *map(getattr, others, list(needed.values())[1:]))
    return None


def has_lora_loader(patcher: Any) -> bool:
    """Whether the patcher is Forge's own. Those of Forge Neo and reForge follow ComfyUI's."""
    return hasattr(patcher, "lora_patches")


def lora_identity(patcher: Any) -> object:
    """Something that is equal only for the same LoRAs."""
    return list(patcher.lora_patches) if has_lora_loader(patcher) else patcher.patches_uuid


def lora_patches(patcher: Any) -> Mapping[str, list[Any]]:
    """Each weight's patches, by its key."""
    patches: dict[str, list[Any]] = {}
    for lora in patcher.lora_patches.values() if has_lora_loader(patcher) else [patcher.patches]:
        for key, own in lora.items():
            patches.setdefault(key, []).extend(own)
    return patches


def original_weights(patcher: Any) -> Mapping[str, Tensor]:
    """Those of the weights into which the host has merged some patcher's LoRAs."""
    if has_lora_loader(patcher):
        return dict(patcher.lora_loader.backup)
    return {key: kept.weight for key, kept in patcher.backup.items()}


def compute_dtype_of(model: Any) -> Any:
    """The torch type that a fork computes in, which it decides for each model."""
    return getattr(model, "computation_dtype", None) or model.manual_cast_dtype or model.get_dtype()
