"""From the names that the graphs use back to those of the original LDM code: the inverse of `key_names`."""

import re
from collections.abc import Iterable

from impasto.models.config import UNetConfig

_UNET_ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESIDUAL_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_UNET_BLOCK = re.compile(r"(.+?\.(resnets|attentions|downsamplers|upsamplers)\.[0-9]+)\.(.+)")

_OPENCLIP_ENDS = {
    "embeddings.token_embedding": "token_embedding.weight",
    "embeddings.position_embedding": "positional_embedding",
    "final_layer_norm": "ln_final.{}",
    "text_projection": "text_projection",
}
_OPENCLIP_LAYERS = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "self_attn.out_proj": "attn.out_proj",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
_ENCODER_LAYER = re.compile(r"encoder\.layers\.([0-9]+)\.(.+)")


def ldm_unet_modules(config: UNetConfig, modules: Iterable[str]) -> dict[str, str]:
    """A module is a tensor's name without the final .weight or .bias."""
    blocks = _unet_blocks(config)

    def renamed(module: str) -> str:
        if not (match := _UNET_BLOCK.fullmatch(module)):
            return _UNET_ENDS.get(module, module)
        block, kind, layer = match.groups()
        layer = _RESIDUAL_LAYERS[layer] if kind == "resnets" else "op" if kind == "downsamplers" else layer
        return f"{blocks[block]}.{layer}"

    return {module: renamed(module) for module in modules}


def _unet_blocks(config: UNetConfig) -> dict[str, str]:
    blocks, number = {}, 1
    for index, level in enumerate(config.levels):
        for step in range(len(level.down)):
            blocks[f"down_blocks.{index}.resnets.{step}"] = f"input_blocks.{number}.0"
            blocks[f"down_blocks.{index}.attentions.{step}"] = f"input_blocks.{number}.1"
            number += 1
        blocks[f"down_blocks.{index}.downsamplers.0"] = f"input_blocks.{number}.0"
        number += 1
    for step in range(len(config.middle)):
        blocks[f"mid_block.resnets.{step}"] = f"middle_block.{2 * step}"
        blocks[f"mid_block.attentions.{step}"] = f"middle_block.{2 * step + 1}"
    number = 0
    for index, level in enumerate(reversed(config.levels)):
        for step in range(len(level.up)):
            blocks[f"up_blocks.{index}.resnets.{step}"] = f"output_blocks.{number}.0"
            blocks[f"up_blocks.{index}.attentions.{step}"] = f"output_blocks.{number}.1"
            number += 1
        blocks[f"up_blocks.{index}.upsamplers.0"] = f"output_blocks.{number - 1}.{2 if level.up[-1] else 1}"
    return blocks


def openclip_name(name: str) -> str:
    """A layer's q, k and v get one name: OpenCLIP stacks them."""
    module, _, parameter = name.rpartition(".")
    if not (match := _ENCODER_LAYER.fullmatch(module)):
        return _OPENCLIP_ENDS[module].format(parameter)
    block = f"transformer.resblocks.{match[1]}"
    if match[2] in _OPENCLIP_LAYERS:
        return f"{block}.{_OPENCLIP_LAYERS[match[2]]}.{parameter}"
    return f"{block}.attn.in_proj_{parameter}"
