"""How a single file's model was trained. Little of that is in the weights, so it is pieced together from clues."""

import math
import re
from dataclasses import replace

import numpy as np

from impasto.errors import ModelError
from impasto.families.common.record import Record
from impasto.families.common.validate import Network
from impasto.families.sd.architecture import Sd1, Sd2, Sdxl, StableDiffusion
from impasto.families.sd.ldm_config import TRUE, LdmConfig, config_beside
from impasto.families.sd.name_clues import named_prediction, with_named_distillation
from impasto.families.training import PREDICTION_NAMES, Distillation, Prediction, Training
from impasto.models.config import UNetConfig
from impasto.tensors.files.tensor_file import TensorFile

_SD2_V_SPREAD = 0.09  # ComfyUI's rule: the last self-attention's norm has a wider spread of biases in the v models


def file_training(
    file: TensorFile,
    family: type[StableDiffusion],
    unet: Network[UNetConfig],
    prediction: Prediction | None,
    record: Record,
    *,
    refiner: bool,
) -> tuple[Training, list[str]]:
    """The training, and a note for each guess. A given `prediction` wins."""
    notes: list[str] = []
    config, given = _config(file, needed=prediction is None, notes=notes), prediction
    prediction = prediction or _stated_prediction(file, config, notes)
    # SD 2's inpainting model and SD-Turbo predict epsilon.
    if prediction is None and family is Sd2 and unet.config.in_channels == 4 and not _is_sd_turbo(file, family):
        prediction = _sd2_prediction(unet)
        other = "eps" if prediction == "v" else "v"
        notes.append(
            f"SD 2 files do not say what they predict; the weights suggest {prediction}. "
            f"If pictures come out brown or as noise, pass --prediction {other}."
        )
    training = Training(
        prediction=prediction or "eps",
        # A file whose mark of v-prediction is overruled has inherited both marks from a merge.
        zero_terminal_snr="ztsnr" in file.tensors
        and (bool(given) or prediction == "v" or "v_pred" not in file.tensors),
        latent_scale=family.usual_training.latent_scale,
        native_size=_native_size(file, family, prediction),
        distillation=_distillation(file, family, unet.config),
        zero_empty_negative=family is Sdxl and not refiner,
    )
    training = replace(record.correct("training", training), **config.schedule)
    training, guesses = with_named_distillation(training, file.path.stem, sd1=family is Sd1)
    return training, notes + guesses


def _config(file: TensorFile, *, needed: bool, notes: list[str]) -> LdmConfig:
    try:
        return LdmConfig(config_beside(file.path))
    except ModelError as error:
        if needed:
            raise
        notes.append(str(error))
        return LdmConfig(None)


def _stated_prediction(file: TensorFile, config: LdmConfig, notes: list[str]) -> Prediction | None:
    """What a person wrote ranks above what is in the file, since merging and training tools copy or default that."""
    if stated := config.prediction:
        return stated
    named, marked = named_prediction(file.path.stem), "v_pred" in file.tensors
    if marked and named in (None, "eps", "v"):
        return "v"
    if named and named != "eps":
        notes.append(f"Guessed from the file name that the model predicts {named}. If not, pass --prediction eps.")
        return named
    if config.is_whole:  # LDM's default
        return "eps"
    return named or _metadata_prediction(file)


def _metadata_prediction(file: TensorFile) -> Prediction | None:
    if stated := file.metadata.get("modelspec.prediction_type", "").strip():
        if known := PREDICTION_NAMES.get(stated.lower()):
            return known
        raise ModelError(
            f"{file.path.name} gives the prediction type {stated[:60]!a}, which is not supported. If the model "
            "predicts eps, v, x0 or flow, say which with --prediction."
        )
    is_768_v = file.metadata.get("modelspec.architecture", "").endswith("768-v")
    return "v" if is_768_v or file.metadata.get("ss_v_parameterization") in TRUE else None


def _sd2_prediction(unet: Network[UNetConfig]) -> Prediction:
    levels = unet.config.levels
    block = f"up_blocks.{len(levels) - 1}.attentions.{len(levels[0].up) - 1}"
    bias = unet.tensors.get(f"{block}.transformer_blocks.0.norm1.bias")
    with np.errstate(all="ignore"):
        return "v" if bias and bias.read().astype(np.float32).std() > _SD2_V_SPREAD else "eps"


def _native_size(file: TensorFile, family: type[StableDiffusion], prediction: Prediction | None) -> int:
    sides = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", file.metadata.get("modelspec.resolution", ""))
    size = 8 * round(math.sqrt(int(sides[1]) * int(sides[2])) / 8) if sides else 0
    if 64 <= size <= 4096:
        return size
    if family is not Sd1 and re.match(r"sd[-_ ]?xl[-_ ]?turbo", file.path.stem.lower()):
        return 512  # the original; its descendants are mostly tuned at 1024
    return 768 if (family, prediction) == (Sd2, "v") else family.usual_training.native_size


def _is_sd_turbo(file: TensorFile, family: type[StableDiffusion]) -> bool:
    """SD-Turbo is the one SD 2 that was saved by the SGM code."""
    return family is Sd2 and any(name.startswith("conditioner.") for name in file.tensors)


def _distillation(file: TensorFile, family: type[StableDiffusion], unet: UNetConfig) -> Distillation | None:
    if unet.guidance_width:
        return "lcm"
    is_turbo = _is_sd_turbo(file, family) or "turbo" in file.metadata.get("modelspec.architecture", "").lower()
    return "turbo" if is_turbo else None
