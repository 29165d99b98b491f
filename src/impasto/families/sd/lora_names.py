"""The names that LoRA files give a UNet's layers, and what those show of the model that they are for."""

import re
from collections.abc import Sequence
from functools import lru_cache

from impasto.families.common.lora_names import LoraLayer, LoraModules, modules_of
from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.models.config import UNetConfig

PROMPT_WIDTHS = {768: "SD 1", 1024: "SD 2", 2048: "SDXL", 1280: "the SDXL refiner"}
_UNET_BLOCK = re.compile(r"(down|up|input|output)_blocks_|mid(dle)?_block_")


@lru_cache(4)
def unet_layers(config: UNetConfig, tensor_names: tuple[str, ...]) -> LoraModules:
    """The UNet's module for each flattened name that a file may use."""
    layers = {}
    for module, ldm in ldm_unet_modules(config, modules_of(tensor_names)).items():
        layers[module.replace(".", "_")] = layers[ldm.replace(".", "_")] = (module,)
        if module.endswith("to_out.0"):
            layers[module.removesuffix(".0").replace(".", "_")] = (module,)
    return layers


def made_for(layers: Sequence[LoraLayer]) -> str | None:
    """The model that a LoRA is for, judged by the width of its prompts or by its second text encoder."""
    names = [layer.name for layer in layers if layer.network == "unet"]
    if names and not any(map(_UNET_BLOCK.match, names)):
        return None
    widths = (shape[1] for _, name, shape in layers if name.endswith(("attn2_to_k", "attn2_to_v")))
    if (width := next(widths, 0)) in PROMPT_WIDTHS:
        return PROMPT_WIDTHS[width]
    second = [layer.name for layer in layers if layer.network == "text_encoder_2"]
    return "SDXL" if second and not second[0].startswith("encoder_block_") else None  # those blocks are T5's
