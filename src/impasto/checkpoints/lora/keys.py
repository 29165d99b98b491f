"""What a LoRA file's keys mean: the network, the layer in it, and the tensor's role.

kohya writes a layer's dots as underscores, which cannot be undone. So every name is flattened that way, and looked up
among the flattened names of the model's layers.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.models.config import UNetConfig

UNET, FIRST_ENCODER, SECOND_ENCODER = "unet", "text_encoder", "text_encoder_2"

_KEY = re.compile(
    r"""
    (?P<module> .+ )
    (?: [._] lora (?: _linear_layer )? [._] (?P<factor> down | up | mid | A | B | magnitude_vector )
      | \. (?P<other> alpha | scale | dora_scale | diff | diff_b | [wb]_norm | (?:hada|lokr)_[wt][12](?:_[ab])? )
    )
    (?: \. [^.]+ )??  # PEFT's name for the adapter
    (?: \. (?P<parameter> weight | bias ) )?
    """,
    re.VERBOSE,
)
_ROLES = {"A": "down", "B": "up", "w_norm": "diff", "b_norm": "diff_b"}
_PREFIX = re.compile(
    r"""
    (?: base_model_model_ )?
    (?: (?P<second> lora_te2_ | text_encoder_2_ | text_encoders_clip_g_transformer_ )
      | (?P<first> lora_te1?_ | text_encoder_ | text_encoders_clip_[lh]_transformer_ | (?= text_model_ | encoder_ ) )
      | lora_unet_ | lycoris_ | (?: unet_ ){1,2} | (?: model_ )? diffusion_model_
    )?
    (?: base_model_model_ )? (?: text_model_ )?
    """,
    re.VERBOSE,
)
_OLD_ENCODER_LAYERS = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}


def split_key(key: str) -> tuple[str, str] | None:
    """The module as the file spells it, and the role."""
    if not (match := _KEY.fullmatch(key)):
        return None
    module, factor, other, parameter = match.groups()
    role = _ROLES.get(factor or other, factor or other)
    return module, f"{role}_bias" if parameter == "bias" else role


def locate(module: str) -> tuple[str, str]:
    """The network, and the flattened name of the layer."""
    flat = module.replace(".processor.", ".").replace(".", "_")
    prefix = _PREFIX.match(flat)
    assert prefix
    network = SECOND_ENCODER if prefix["second"] else UNET if prefix["first"] is None else FIRST_ENCODER
    return network, flat[prefix.end() :]


@lru_cache(4)
def unet_layers(config: UNetConfig, tensor_names: tuple[str, ...]) -> Mapping[str, str]:
    """Each flattened name that a file may use -> the model's module."""
    layers = {}
    for module, ldm in ldm_unet_modules(config, _modules(tensor_names)).items():
        layers[module.replace(".", "_")] = layers[ldm.replace(".", "_")] = module
        if module.endswith("to_out.0"):
            layers[module.removesuffix(".0").replace(".", "_")] = module
    return layers


@lru_cache(8)
def encoder_layers(tensor_names: tuple[str, ...]) -> Mapping[str, str]:
    layers = {}
    for module in _modules(tensor_names):
        parent, dot, layer = module.rpartition(".")
        for spelling in (layer, _OLD_ENCODER_LAYERS.get(layer, layer)):
            layers[f"{parent}{dot}{spelling}".replace(".", "_")] = module
    return layers


def _modules(tensor_names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in tensor_names}
