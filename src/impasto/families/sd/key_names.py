"""From the names in users' files to the names that the graphs use. A name that no rule knows is passed on as it is."""

import re
from collections import Counter

from impasto.families.common.key_names import Named, with_modules

_UNET_ENDS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "time_embed.cond_proj": "time_embedding.cond_proj",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_RESIDUAL_LAYERS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_BLOCK = re.compile(r"(input_blocks|output_blocks|middle_block)\.([0-9]{1,3})\.(?:([0-9])\.)?(.+)")
_ZERO_CONV = re.compile(r"zero_convs\.([0-9]+)\.0")


def unet_names(tensors: Named) -> Named:
    """LDM numbers its blocks straight through; diffusers starts again after each change of resolution."""
    modules = {name.rpartition(".")[0] for name in tensors}
    blocks = sorted(
        (match[1], int(match[2]), match[3] or "", match[4], module)
        for module in modules - _UNET_ENDS.keys()
        if (match := _UNET_BLOCK.fullmatch(module))
    )
    renamed = dict(_UNET_ENDS)
    levels: Counter[str] = Counter()
    numbers: dict[str, list[int]] = {}  # a level -> the LDM numbers of its blocks so far
    for side, number, _, layer, module in blocks:
        if side == "middle_block":
            level, index = "mid_block", number // 2
        else:
            level = f"{'down' if side == 'input_blocks' else 'up'}_blocks.{levels[side]}"
            if layer in ("op", "conv"):
                renamed[module] = f"{level}.{'down' if layer == 'op' else 'up'}samplers.0.conv"
                levels[side] += 1
                continue
            if number not in numbers.setdefault(level, []):
                numbers[level].append(number)
            index = numbers[level].index(number)
        if layer in _RESIDUAL_LAYERS:
            renamed[module] = f"{level}.resnets.{index}.{_RESIDUAL_LAYERS[layer]}"
        else:
            renamed[module] = f"{level}.attentions.{index}.{layer}"
    return with_modules(tensors, renamed)


def controlnet_names(tensors: Named) -> Named:
    hint = "controlnet_cond_embedding"
    modules = {name.rpartition(".")[0] for name in tensors}
    numbers = sorted(int(m[1]) for name in modules if (m := re.fullmatch(r"input_hint_block\.([0-9]{1,2})", name)))
    layers = ["conv_in", *(f"blocks.{index}" for index in range(len(numbers) - 2)), "conv_out"]
    renamed = {f"input_hint_block.{n}": f"{hint}.{layer}" for n, layer in zip(numbers, layers, strict=False)}
    renamed |= {name: f"controlnet_down_blocks.{m[1]}" for name in modules if (m := _ZERO_CONV.fullmatch(name))}
    return with_modules(unet_names(tensors), {**renamed, "middle_block_out.0": "controlnet_mid_block"})
