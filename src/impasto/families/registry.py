"""The families that Impasto runs."""

from collections.abc import Collection, Sequence
from pathlib import Path

from impasto.families.anima import ANIMA
from impasto.families.base import Architecture, Family
from impasto.families.common.lora_names import LoraLayer, other_model
from impasto.families.flux.chroma import CHROMA
from impasto.families.flux.flux1 import FLUX1
from impasto.families.flux.flux2 import FLUX2
from impasto.families.flux.flux3 import FLUX3
from impasto.families.krea2 import KREA2
from impasto.families.qwen_image import QWEN_IMAGE
from impasto.families.qwen_image21 import QWEN_IMAGE_21
from impasto.families.sd.family import StableDiffusionFamily
from impasto.families.sd3 import SD3
from impasto.families.training import Training
from impasto.families.z_image import Z_IMAGE

FAMILIES: list[Family] = [
    StableDiffusionFamily(),
    Z_IMAGE,
    FLUX2,
    FLUX1,
    QWEN_IMAGE_21,
    KREA2,
    QWEN_IMAGE,
    FLUX3,
    CHROMA,
    ANIMA,
    SD3,
]


def family_of_file(tensor_names: Collection[str]) -> Family | None:
    return next((family for family in FAMILIES if family.claims_file(tensor_names)), None)


def family_of_folder(folder: Path) -> Family | None:
    return next((family for family in FAMILIES if family.claims_folder(folder)), None)


def lora_origin(layers: Sequence[LoraLayer]) -> str | None:
    """What messages call the model that a LoRA is for, if its layers show that."""
    return next(filter(None, (family.lora_origin(layers) for family in FAMILIES)), None) or other_model(layers)


def published() -> dict[str, tuple[Architecture, Training]]:
    """The architectures that commands take by name, such as "sdxl"."""
    return {name: model for family in FAMILIES for name, model in family.published.items()}


def family_title(name: str) -> str:
    """What messages call the family that JSON calls `name`."""
    return next(architecture.title for architecture, _ in published().values() if architecture.family == name)
