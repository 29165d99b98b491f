"""What a LoRA file's keys mean: the network, the layer in it, and the tensor's role.

kohya writes a layer's dots as underscores, which cannot be undone. So every name is flattened that way, and looked up
among the flattened names of the model's layers.
"""

import re

UNET, FIRST_ENCODER, SECOND_ENCODER = "unet", "text_encoder", "text_encoder_2"

_KEY = re.compile(
    r"""
    (?P<module> .+ )
    (?: [._] lora (?P<stream> [12] )? (?: _linear_layer )? [._] (?P<factor> down | up | mid | A | B | magnitude_vector )
      | \. (?P<other> alpha | scale | dora_scale | magnitude | diff | diff_b | [wb]_norm | set_weight
                    | (?:hada|lokr)_[wt][12](?:_[ab])? )
    )
    (?: \. [^.]+ )??  # PEFT's name for the adapter
    (?: \. (?P<parameter> weight | bias ) )?
    """,
    re.VERBOSE,
)
# A norm's gain, stored whole under its name in the model. Elsewhere `scale` is a number that stands for alpha.
_GAIN = re.compile(r"(.+\.(?:(?:query|key|q|k)_norm|norm(?:_added)?_[qk]))\.(?:scale|weight)")
_ROLES = {"A": "down", "B": "up", "w_norm": "diff", "b_norm": "diff_b", "magnitude": "magnitude_vector"}
_PREFIX = re.compile(
    r"""
    (?: base_model_model_ )?
    (?: (?P<second> lora_te[23]_ | text_encoder_[23]_ | text_encoders_ (?: clip_g | t5xxl ) _transformer_
                  | (?= encoder_block_ ) )
      | (?P<first> lora_te1?_ | text_encoder_ | text_encoders_ (?: clip_[lh] | qwen[0-9vl]+_[0-9]+b ) _transformer_
                 | (?= text_model_ | encoder_ ) )
      | (?: lora_unet_ | lycoris_ | unet_ | (?: model_ )? diffusion_model_ | (?: lora_ )? transformer_ (?! blocks_ ) )*
    )
    (?: base_model_model_ )? (?: (?: text_ )? model_ )? (?: language_model_ )?
    """,
    re.VERBOSE,
)


def split_key(key: str) -> tuple[str, str] | None:
    """The module as the file spells it, and the role."""
    if gain := _GAIN.fullmatch(key):
        return gain[1], "set_weight"
    if not (match := _KEY.fullmatch(key)):
        return None
    module, stream, factor, other, parameter = match.groups()
    role = _ROLES.get(factor or other, factor or other)
    module = module.removesuffix(".scale") + (stream or "")  # XLabs numbers the two streams of a block
    return module, f"{role}_bias" if parameter == "bias" else role


def locate(module: str) -> tuple[str, str]:
    """The network, and the flattened name of the layer."""
    flat = module.replace(".processor.", ".").replace(".", "_")
    prefix = _PREFIX.match(flat)
    assert prefix
    network = SECOND_ENCODER if prefix["second"] else UNET if prefix["first"] is None else FIRST_ENCODER
    return network, flat[prefix.end() :]
