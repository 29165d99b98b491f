"""How a single file's model was trained. Little of that is in the weights, so it is pieced together from clues."""

import math
import re
from contextlib import suppress
from typing import Literal

import numpy as np

from impasto._text import decode_text
from impasto.families.common.validate import Network
from impasto.families.sd.architecture import Sd1, Sd2, Sdxl, StableDiffusion
from impasto.families.training import Prediction, Training
from impasto.models.config import UNetConfig
from impasto.tensors.files.tensor_file import TensorFile

_SIDECAR_BYTES = 1 << 16
_SD2_V_SPREAD = 0.09  # ComfyUI's rule: the last self-attention's norm has a wider spread of biases in the v models


def file_training(
    file: TensorFile,
    family: type[StableDiffusion],
    unet: Network[UNetConfig],
    prediction: Prediction | None,
    *,
    refiner: bool,
) -> tuple[Training, list[str]]:
    """The training, and a note for each guess. A given `prediction` wins."""
    notes: list[str] = []
    distillation = _distillation(file, family, unet.config, notes)
    prediction = prediction or _stated_prediction(file)
    # SD 2's inpainting model and SD-Turbo predict epsilon.
    if prediction is None and family is Sd2 and unet.config.in_channels == 4 and not _is_sd_turbo(file, family):
        prediction = _sd2_prediction(unet)
        other = "eps" if prediction == "v" else "v"
        notes.append(
            f"SD 2 files do not say what they predict; the weights suggest {prediction}. "
            f"If pictures come out brown or as noise, pass --prediction {other}."
        )
    size = 768 if (family, prediction) == (Sd2, "v") else family.usual_training.native_size
    if distillation == "turbo" and re.match(r"sd[-_ ]?xl[-_ ]?turbo", file.path.stem.lower()):
        size = 512  # the original; its descendants are mostly tuned at 1024
    training = Training(
        prediction=prediction or "eps",
        zero_terminal_snr="ztsnr" in file.tensors,
        latent_scale=family.usual_training.latent_scale,
        native_size=_stated_size(file) or size,
        distillation=distillation,
        zero_empty_negative=family is Sdxl and not refiner,
    )
    return training, notes


def _stated_prediction(file: TensorFile) -> Prediction | None:
    stated = file.metadata.get("modelspec.prediction_type")
    if "v_pred" in file.tensors or stated in ("v", "v_prediction"):
        return "v"
    if stated == "epsilon":
        return "eps"
    if file.metadata.get("modelspec.architecture", "").endswith("768-v"):
        return "v"
    # A1111's convention: a .yaml of the same name. One line of it matters, so it needs no YAML parser.
    sidecar = file.path.with_suffix(".yaml")
    with suppress(OSError):
        if sidecar.is_file():
            with sidecar.open("rb") as stream:
                text = decode_text(stream.read(_SIDECAR_BYTES), errors="replace")
            return "v" if re.search(r"""(?m)^[ \t]*parameterization:[ \t]*["']?v\b""", text) else "eps"
    return None


def _sd2_prediction(unet: Network[UNetConfig]) -> Prediction:
    levels = unet.config.levels
    block = f"up_blocks.{len(levels) - 1}.attentions.{len(levels[0].up) - 1}"
    bias = unet.tensors.get(f"{block}.transformer_blocks.0.norm1.bias")
    with np.errstate(all="ignore"):
        return "v" if bias and bias.read().astype(np.float32).std() > _SD2_V_SPREAD else "eps"


def _stated_size(file: TensorFile) -> int | None:
    sides = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", file.metadata.get("modelspec.resolution", ""))
    size = 8 * round(math.sqrt(int(sides[1]) * int(sides[2])) / 8) if sides else 0
    return size if 64 <= size <= 4096 else None


def _is_sd_turbo(file: TensorFile, family: type[StableDiffusion]) -> bool:
    """SD-Turbo is the one SD 2 that was saved by the SGM code."""
    return family is Sd2 and any(name.startswith("conditioner.") for name in file.tensors)


def _distillation(
    file: TensorFile, family: type[StableDiffusion], unet: UNetConfig, notes: list[str]
) -> Literal["turbo", "lcm"] | None:
    if unet.guidance_width:
        return "lcm"
    if _is_sd_turbo(file, family) or "turbo" in file.metadata.get("modelspec.architecture", "").lower():
        return "turbo"
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", file.path.stem)
    guess: Literal["turbo", "lcm"]
    if any(word.lower() == "lcm" or word.endswith("LCM") for word in words):
        guess = "lcm"
    elif family is not Sd1 and any(word.lower().endswith("turbo") for word in words):
        guess = "turbo"
    else:
        return None
    notes.append(
        f"Guessed from the file name that this is a few-step ({guess}) model. "
        "If it is not, set the steps, guidance and sampler yourself, or rename the file."
    )
    return guess
