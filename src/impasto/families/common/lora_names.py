"""The names that LoRA files give the layers of networks that families share."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

_OLD_ENCODER_LAYERS = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}


@lru_cache(8)
def encoder_layers(tensor_names: tuple[str, ...]) -> Mapping[str, str]:
    layers = {}
    for module in modules_of(tensor_names):
        parent, dot, layer = module.rpartition(".")
        for spelling in (layer, _OLD_ENCODER_LAYERS.get(layer, layer)):
            layers[f"{parent}{dot}{spelling}".replace(".", "_")] = module
    return layers


def modules_of(tensor_names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in tensor_names}
