"""Models and VAEs that come as a diffusers folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from impasto.checkpoints.checkpoint import Prediction, Training
from impasto.errors import ModelError
from impasto.families.base import Parts
from impasto.families.common import validate
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.validate import Network, naming
from impasto.families.sd import configs
from impasto.families.sd.infer_config import standard_encoders
from impasto.families.sd.key_names import Named, clip_names, vae_names
from impasto.families.sd.training import LATENT_SCALES, NATIVE_SIZES
from impasto.models.config import Family, UNetConfig, VaeConfig
from impasto.tensors.files.readers import SUFFIXES
from impasto.tensors.files.safetensors import SafetensorsFile

_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_)?model(?P<variant>\.\w+)?(?:-[0-9]{5}-of-(?P<shards>[0-9]{5}))?(?P<late>\.\w+)?\.safetensors"
)
_VARIANTS = (".fp16", "", ".bf16", ".fp32")  # best first: float16 halves the download and the memory


def weight_files(names: Iterable[str]) -> list[str]:
    """Of one network's file names, those of the best variant that has all its shards."""
    sets = defaultdict(list)
    for name in sorted(names):
        if (match := _WEIGHTS.fullmatch(name)) and (variant := match["variant"] or match["late"] or "") in _VARIANTS:
            sets[_VARIANTS.index(variant), int(match["shards"] or 1)].append(name)
    return next((files[:shards] for (_, shards), files in sorted(sets.items()) if len(files) >= shards), [])


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    except OSError as error:
        raise ModelError(f"Cannot read {folder}: {error.strerror}.") from error


def read_folder(folder: Path, prediction: Prediction | None) -> Parts:
    index = JsonConfig(folder / "model_index.json", optional=True)
    if not (folder / "unet").is_dir():
        raise ModelError(f"{folder} {_what_it_is(folder, index)}")
    unet_settings = JsonConfig(folder / "unet" / "config.json")
    unet_config = configs.unet_config(unet_settings)
    schedule = JsonConfig(folder / "scheduler" / "scheduler_config.json", optional=True)
    training = configs.noise_schedule(schedule)
    with naming(folder):
        validate.require_known_input(unet_config.in_channels)
        family = _family(folder, unet_config)
        refiner = family == "sdxl" and _is_refiner(folder, unet_config)
        suffixes = ("_2",) if refiner else ("", "_2")
        encoders = []
        for suffix, standard in zip(suffixes, standard_encoders(family, refiner=refiner), strict=False):
            tokenizer = [
                JsonConfig(folder / f"tokenizer{suffix}" / name, optional=True)
                for name in ("special_tokens_map.json", "tokenizer_config.json")
            ]
            part = folder / f"text_encoder{suffix}"
            config = configs.clip_config(JsonConfig(part / "config.json"), tokenizer, standard)
            encoders.append(validate.checked_clip(config, clip_names(folder_tensors(part))))
        validate.require_matching(unet_config, [encoder.config for encoder in encoders])
        unet_tensors = folder_tensors(folder / "unet")
        unet = validate.checked_unet(unet_config, unet_tensors)

    vae_settings = JsonConfig(folder / "vae" / "config.json", optional=True)
    training = replace(
        training,
        latent_scale=vae_settings.number("scaling_factor", LATENT_SCALES[family]),
        native_size=_native_size(unet_settings, vae_settings) or NATIVE_SIZES[family],
        zero_empty_negative=family == "sdxl" and bool(index.get("force_zeros_for_empty_prompt", not refiner)),
    )
    distillation = _distillation(schedule, family, unet_config, training)
    training = replace(training, prediction=prediction or training.prediction, distillation=distillation)
    notes = validate.unused_notes(unet, unet_tensors)
    if not schedule.values:
        notes.append("There is no scheduler config; Stable Diffusion's usual schedule is assumed.")

    def open_vae() -> Network[VaeConfig] | None:
        return read_vae_folder(folder / "vae") if set(file_names(folder / "vae")) - {"config.json"} else None

    return Parts("diffusers folder", family, unet, encoders, open_vae, training, notes)


def read_vae_folder(folder: Path) -> Network[VaeConfig]:
    config = configs.vae_config(JsonConfig(folder / "config.json"))
    with naming(folder):
        return validate.checked_vae(config, vae_names(folder_tensors(folder)))


def folder_tensors(folder: Path) -> Named:
    names = file_names(folder)
    if chosen := weight_files(names):
        return {key: tensor for name in chosen for key, tensor in SafetensorsFile(folder / name).tensors.items()}
    if any("-of-" in name and name.endswith(".safetensors") for name in names):
        raise ModelError(f"{folder} lacks some shards of its weights. Download the whole folder.")
    if any(name.endswith(".bin") for name in names):
        raise ModelError(f"{folder} has only pickled (.bin) weights; a folder needs the .safetensors ones. Get those.")
    raise ModelError(f"{folder} has no .safetensors weights. Download the whole folder.")


def _what_it_is(folder: Path, index: JsonConfig) -> str:
    if index.values:
        pipeline = str(index.get("_class_name", "model"))[:80]
        return f"is a {pipeline} with no unet folder. Only SD 1, SD 2 and SDXL are supported, not SD 3, Flux or others."
    if name := JsonConfig(folder / "config.json", optional=True).get("_class_name"):
        if name == "AutoencoderKL":
            return "is a VAE. Pass it with --vae, and a checkpoint with -m."
        return f"holds one {str(name)[:80]}. Pass the folder that holds model_index.json, or a checkpoint, with -m."
    files = [name for name in file_names(folder) if name.endswith(SUFFIXES)]
    advice = f"Name a file in it, such as {files[0]}" if files else "Name a checkpoint file or a diffusers folder"
    return f"is not a diffusers folder: it has no model_index.json. {advice}."


def _is_refiner(folder: Path, unet: UNetConfig) -> bool:
    """Its prompts come from the second text encoder alone."""
    return bool(JsonConfig(folder / "text_encoder_2" / "config.json").get("hidden_size") == unet.context_width)


def _family(folder: Path, unet: UNetConfig) -> Family:
    if unet.added_width:
        return "sdxl"
    return "sd2" if JsonConfig(folder / "text_encoder" / "config.json").get("hidden_act") == "gelu" else "sd1"


def _native_size(unet: JsonConfig, vae: JsonConfig) -> int | None:
    if (cells := unet.get("sample_size")) is None:
        return None
    cells = unet.as_count("sample_size", unet.spread("sample_size", cells, 1)[0], 1024)
    if re.match(r"0\.[0-8]\.", str(unet.get("_diffusers_version"))):
        cells = max(cells, 64)  # the first conversions of SD 1 say 32; diffusers corrects them in the same way
    return cells << (len(vae.counts("block_out_channels", list(VaeConfig().channels), validate.MAX_LEVELS)) - 1)


def _distillation(
    schedule: JsonConfig, family: Family, unet: UNetConfig, training: Training
) -> Literal["turbo", "lcm"] | None:
    if unet.guidance_width or schedule.get("_class_name") == "LCMScheduler":
        return "lcm"
    # The Turbo configs have no flag. They alone start a 512-pixel epsilon model of these families at the last timestep.
    like_turbo = family != "sd1" and (training.prediction, training.native_size) == ("eps", 512)
    return "turbo" if like_turbo and schedule.get("timestep_spacing") == "trailing" else None
