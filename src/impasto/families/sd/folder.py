"""Models that come as a diffusers folder."""

import re
from dataclasses import replace
from pathlib import Path

from impasto.families.base import ModelParts
from impasto.families.common.clip import checked_clip, clip_names
from impasto.families.common.folders import file_names, folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.vae import read_vae_folder
from impasto.families.common.validate import MAX_LEVELS, Network, naming
from impasto.families.common.wanted import folder_clip_config
from impasto.families.parts import Reading
from impasto.families.sd import configs
from impasto.families.sd.architecture import Sd1, Sd2, Sdxl, StableDiffusion
from impasto.families.sd.infer_config import parts_tensors, usual_encoders, wanted_encoders
from impasto.families.sd.name_clues import published_name, with_named_distillation
from impasto.families.sd.validate import checked_unet, require_known_input, require_matching, unused_notes
from impasto.families.training import Distillation, Training
from impasto.models.config import ClipConfig, UNetConfig, VaeConfig


def read_folder(folder: Path, reading: Reading) -> ModelParts:
    prediction = reading.prediction
    index = JsonConfig(folder / "model_index.json", optional=True)
    unet_settings = JsonConfig(folder / "unet" / "config.json")
    unet_config = configs.unet_config(unet_settings)
    schedule = JsonConfig(folder / "scheduler" / "scheduler_config.json", optional=True)
    training = configs.noise_schedule(schedule, prediction)
    with naming(folder):
        require_known_input(unet_config.in_channels)
        family = _family(folder, unet_config)
        refiner = family is Sdxl and _is_refiner(folder, unet_config)
        wanted = zip(wanted_encoders(family, refiner=refiner), usual_encoders(family, refiner=refiner), strict=True)
        encoders = [
            reading.parts.given(each) or _read_encoder(folder / each.subfolder, usual) for each, usual in wanted
        ]
        require_matching(unet_config, [encoder.config for encoder in encoders])
        unet_tensors = folder_tensors(folder / "unet")
        unet = checked_unet(unet_config, unet_tensors)

    vae_settings = JsonConfig(folder / "vae" / "config.json", optional=True)
    training = replace(
        training,
        latent_scale=vae_settings.number("scaling_factor", family.usual_training.latent_scale),
        native_size=_native_size(unet_settings, vae_settings) or family.usual_training.native_size,
        zero_empty_negative=family is Sdxl and bool(index.get("force_zeros_for_empty_prompt", not refiner)),
    )
    distillation = _distillation(schedule, family, unet_config, training)
    training = replace(training, prediction=prediction or training.prediction, distillation=distillation)
    training, notes = with_named_distillation(training, published_name(folder), sd1=family is Sd1)
    notes += unused_notes(unet, unet_tensors)
    if not schedule.values:
        notes.append("There is no scheduler config; Stable Diffusion's usual schedule is assumed.")

    def open_vae() -> Network[VaeConfig] | None:
        return read_vae_folder(folder / "vae") if set(file_names(folder / "vae")) - {"config.json"} else None

    architecture = family(VaeConfig(), unet.config, tuple(encoder.config for encoder in encoders))
    tensors = parts_tensors(unet, encoders)
    return ModelParts("diffusers folder", architecture, training, tensors, open_vae, family.usual_vae, notes)


def _is_refiner(folder: Path, unet: UNetConfig) -> bool:
    """The refiner's prompts come from the second text encoder alone."""
    return bool(JsonConfig(folder / "text_encoder_2" / "config.json").get("hidden_size") == unet.context_width)


def _family(folder: Path, unet: UNetConfig) -> type[StableDiffusion]:
    if unet.added_width:
        return Sdxl
    return Sd2 if JsonConfig(folder / "text_encoder" / "config.json").get("hidden_act") == "gelu" else Sd1


def _native_size(unet: JsonConfig, vae: JsonConfig) -> int | None:
    if (cells := unet.get("sample_size")) is None:
        return None
    cells = unet.as_count("sample_size", unet.spread("sample_size", cells, 1)[0], 1024)
    if re.match(r"0\.[0-8]\.", str(unet.get("_diffusers_version"))):
        cells = max(cells, 64)  # the first conversions of SD 1 say 32; diffusers corrects them in the same way
    return cells << (len(vae.counts("block_out_channels", list(VaeConfig().channels), MAX_LEVELS)) - 1)


def _distillation(
    schedule: JsonConfig, family: type[StableDiffusion], unet: UNetConfig, training: Training
) -> Distillation | None:
    if unet.guidance_width or schedule.get("_class_name") == "LCMScheduler":
        return "lcm"
    if schedule.get("_class_name") == "TCDScheduler":
        return "tcd"
    # The Turbo configs have no flag. They alone start a 512-pixel epsilon model of these families at the last timestep.
    like_turbo = family is not Sd1 and (training.prediction, training.native_size) == ("eps", 512)
    return "turbo" if like_turbo and schedule.get("timestep_spacing") == "trailing" else None


def _read_encoder(folder: Path, standard: ClipConfig) -> Network[ClipConfig]:
    return checked_clip(folder_clip_config(folder, standard), clip_names(folder_tensors(folder)))
