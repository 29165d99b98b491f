"""Recognises the files and folders of SD 1, SD 2 and SDXL."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from impasto.families.base import Family, ModelParts
from impasto.families.common.json_config import JsonConfig
from impasto.families.sd import folder as folders
from impasto.families.sd import single_file
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.families.sd.lora_names import made_for
from impasto.families.training import Prediction, Training
from impasto.tensors.files.tensor_file import TensorFile

_FIRST_LAYERS = ("model.diffusion_model.input_blocks.0.0.weight", "model.diffusion_model.conv_in.weight")
_NATIVE_SIZES = {"sd15": 512, "sd21": 768, "sdxl": 1024}


class StableDiffusionFamily(Family):
    published: ClassVar = {
        name: (architecture, Training(native_size=_NATIVE_SIZES[name])) for name, architecture in ARCHITECTURES.items()
    }
    tokenizer_files = r"tokenizer(_2)?/(special_tokens_map|tokenizer_config)\.json"

    def claims_file(self, tensor_names: Collection[str]) -> bool:
        return any(name in tensor_names for name in _FIRST_LAYERS)

    def read_file(self, file: TensorFile, prediction: Prediction | None) -> ModelParts:
        return single_file.read_file(file, prediction)

    def claims_folder(self, folder: Path) -> bool:
        return (folder / "unet").is_dir()

    def read_folder(self, folder: Path, prediction: Prediction | None) -> ModelParts:
        return folders.read_folder(folder, prediction)

    def network_folders(self, folder: Path) -> Sequence[str]:
        if JsonConfig(folder / "model_index.json", optional=True).get("requires_aesthetics_score"):
            return "text_encoder_2", "vae", "unet"  # the refiner
        is_sdxl = JsonConfig(folder / "unet" / "config.json", optional=True).get("addition_embed_type")
        return "text_encoder", *["text_encoder_2"] * bool(is_sdxl), "vae", "unet"

    def lora_origin(self, layers: Iterable[tuple[str, str, tuple[int, ...]]]) -> str | None:
        return made_for(layers)
