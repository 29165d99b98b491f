"""The names that LoRA files give the layers of networks that families share, and of models that none runs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

# For each name that LoRA files give a module, with underscores for dots, the layers whose rows the module stacks.
# Where a file has two names for a layer, the one that comes first here counts.
LoraModules = Mapping[str, tuple[str, ...]]

LEAST_SHARE = 0.9  # of a LoRA's layers in the denoiser must be in a model for it to pass as that model's

_OLD_ENCODER_LAYERS = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}
_OTHER_MODELS = {
    "a relative of FLUX": r"double_blocks|single_(transformer_)?blocks",
    "a relative of Z-Image": r"^(layers|\w+_refiner)_\d+_(attention|feed_forward|adaLN)",
    "SD 3": r"joint_blocks",
    "Qwen-Image": r"^transformer_blocks_\d+_(img|txt)_(mlp|mod)",
    "a diffusion transformer that is not supported": r"^(transformer_)?blocks_",
}


class LoraLayer(NamedTuple):
    network: str  # "unet" for any denoiser, or a text encoder's folder
    name: str
    shape: tuple[int, int]


@lru_cache(8)
def encoder_layers(tensor_names: tuple[str, ...]) -> LoraModules:
    layers = {}
    for module in modules_of(tensor_names):
        parent, dot, layer = module.rpartition(".")
        for spelling in (layer, _OLD_ENCODER_LAYERS.get(layer, layer)):
            layers[f"{parent}{dot}{spelling}".replace(".", "_")] = (module,)
    return layers


def other_model(layers: Sequence[LoraLayer]) -> str | None:
    """What a LoRA that no family claims seems to be for."""
    names = [layer.name for layer in layers]
    return next((model for model, mark in _OTHER_MODELS.items() if any(re.search(mark, x) for x in names)), None)


def modules_of(tensor_names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in tensor_names}
