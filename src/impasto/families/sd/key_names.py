"""From the names in users' files to the names that the graphs use. A name that no rule knows is passed on as it is."""

import re
from collections import Counter
from collections.abc import Mapping

from impasto.tensors.files.tensor_file import FileTensor

Named = Mapping[str, FileTensor]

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

_VAE_ATTENTION = {
    "norm": "group_norm",
    **{"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"},
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},  # diffusers before 0.17
}

_OPENCLIP_ENDS = {
    "token_embedding": "embeddings.token_embedding",
    "ln_final": "final_layer_norm",
}
_OPENCLIP_LAYERS = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}
_OPENCLIP_BLOCK = re.compile(r"transformer\.resblocks\.([0-9]+)\.(.+)")


def under(tensors: Named, prefix: str) -> Named:
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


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


def vae_names(tensors: Named) -> Named:
    """LDM numbers the decoder's levels from the largest picture, diffusers from the smallest."""
    top = max((int(match[1]) for name in tensors if (match := re.match(r"decoder\.up\.([0-9])\.", name))), default=0)

    def level(side: str, number: str) -> str:
        return f"{side}_blocks.{top - int(number) if side == 'up' else number}"

    def rename(module: str) -> str:
        match module.split("."):
            case [half, "norm_out"]:
                return f"{half}.conv_norm_out"
            case [half, "mid", "attn_1", layer] | [half, "mid_block", "attentions", "0", layer]:
                return f"{half}.mid_block.attentions.0.{_VAE_ATTENTION.get(layer, layer)}"
            case [half, "mid", "block_1" | "block_2" as block, layer]:
                return f"{half}.mid_block.resnets.{int(block[-1]) - 1}.{layer}"
            case [half, "up" | "down" as side, number, "block", index, layer] if re.fullmatch("[0-9]", number):
                layer = "conv_shortcut" if layer == "nin_shortcut" else layer
                return f"{half}.{level(side, number)}.resnets.{index}.{layer}"
            case [half, "up" | "down" as side, number, _, "conv"] if re.fullmatch("[0-9]", number):
                return f"{half}.{level(side, number)}.{side}samplers.0.conv"
        return module

    renamed = {module: rename(module) for module in {name.rpartition(".")[0] for name in tensors}}
    return with_modules(tensors, renamed)


def clip_names(tensors: Named) -> Named:
    """Takes transformers' names, with or without `text_model.`, and OpenCLIP's."""
    renamed = {}
    for name, tensor in tensors.items():
        if block := _OPENCLIP_BLOCK.fullmatch(name):
            layer, rest = f"encoder.layers.{block[1]}", block[2]
            if rest.startswith("attn.in_proj_") and tensor.shape and tensor.shape[0] % 3 == 0:
                for letter, part in zip("qkv", tensor.split(3), strict=True):
                    renamed[f"{layer}.self_attn.{letter}_proj.{rest.rpartition('_')[2]}"] = part
            else:
                renamed[f"{layer}.{_with_module(rest, _OPENCLIP_LAYERS)}"] = tensor
        elif name == "positional_embedding":
            renamed["embeddings.position_embedding.weight"] = tensor
        elif name.removeprefix("text_model.") == "text_projection":  # x @ W, where a linear layer computes x @ W.T
            renamed["text_projection.weight"] = tensor.transposed()
        else:
            renamed[_with_module(name.removeprefix("text_model."), _OPENCLIP_ENDS)] = tensor
    return renamed


def with_modules(tensors: Named, modules: Mapping[str, str]) -> Named:
    """With the `modules` renamed: the part of a name before its last dot."""
    return {_with_module(name, modules): tensor for name, tensor in tensors.items()}


def _with_module(name: str, modules: Mapping[str, str]) -> str:
    module, dot, parameter = name.rpartition(".")
    return f"{modules.get(module, module)}{dot}{parameter}"
