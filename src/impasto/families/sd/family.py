"""Recognises the files and folders of SD 1, SD 2 and SDXL."""

from collections.abc import Collection, Sequence
from pathlib import Path

from impasto.families.base import Family, ModelParts
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.lora_names import LoraLayer
from impasto.families.parts import Reading
from impasto.families.sd import folder as folders
from impasto.families.sd import single_file
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.families.sd.lora_names import made_for
from impasto.families.training import Training
from impasto.tensors.files.tensor_file import TensorFile

_FIRST_LAYERS = ("model.diffusion_model.input_blocks.0.0.weight", "model.diffusion_model.conv_in.weight")
# A lone UNet in either naming. A ControlNet has only the first half of one.
_LONE_LAYERS = (("time_embed.0.weight", "out.2.weight"), ("time_embedding.linear_1.weight", "conv_out.weight"))
_NATIVE_SIZES = {"sd15": 512, "sd21": 768, "sdxl": 1024}
_PUBLISHED = {name: (each, Training(native_size=_NATIVE_SIZES[name])) for name, each in ARCHITECTURES.items()}


class StableDiffusionFamily(Family):
    published = _PUBLISHED
    tokenizer_files = r"tokenizer(_2)?/(special_tokens_map|tokenizer_config)\.json"

    def claims_file(self, tensor_names: Collection[str]) -> bool:
        is_lone = any(all(name in tensor_names for name in layers) for layers in _LONE_LAYERS)
        return is_lone or any(name in tensor_names for name in _FIRST_LAYERS)

    def read_file(self, file: TensorFile, reading: Reading) -> ModelParts:
        return single_file.read_file(file, reading)

    def claims_folder(self, folder: Path) -> bool:
        return (folder / "unet").is_dir()

    def read_folder(self, folder: Path, reading: Reading) -> ModelParts:
        return folders.read_folder(folder, reading)

    def network_folders(self, folder: Path) -> Sequence[str]:
        if JsonConfig(folder / "model_index.json", optional=True).get("requires_aesthetics_score"):
            return "text_encoder_2", "vae", "unet"  # the refiner
        is_sdxl = JsonConfig(folder / "unet" / "config.json", optional=True).get("addition_embed_type")
        return "text_encoder", *["text_encoder_2"] * bool(is_sdxl), "vae", "unet"

    def lora_origin(self, layers: Sequence[LoraLayer]) -> str | None:
        return made_for(layers)
