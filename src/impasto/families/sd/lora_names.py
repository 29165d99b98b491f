"""The names that LoRA files give a UNet's layers, and what those show of the model that they are for."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from impasto.families.common.lora_names import modules_of
from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.models.config import UNetConfig

PROMPT_WIDTHS = {768: "SD 1", 1024: "SD 2", 2048: "SDXL", 1280: "the SDXL refiner"}


@lru_cache(4)
def unet_layers(config: UNetConfig, tensor_names: tuple[str, ...]) -> Mapping[str, str]:
    """The UNet's module for each flattened name that a file may use."""
    layers = {}
    for module, ldm in ldm_unet_modules(config, modules_of(tensor_names)).items():
        layers[module.replace(".", "_")] = layers[ldm.replace(".", "_")] = module
        if module.endswith("to_out.0"):
            layers[module.removesuffix(".0").replace(".", "_")] = module
    return layers


def made_for(layers: Iterable[tuple[str, str, tuple[int, ...]]]) -> str | None:
    """The model that a LoRA is for, judged by the width of its prompts or by its second text encoder."""
    listed = list(layers)
    widths = (shape[1] for _, name, shape in listed if name.endswith(("attn2_to_k", "attn2_to_v")))
    if (width := next(widths, 0)) in PROMPT_WIDTHS:
        return PROMPT_WIDTHS[width]
    return "SDXL" if any(network == "text_encoder_2" for network, _, _ in listed) else None
