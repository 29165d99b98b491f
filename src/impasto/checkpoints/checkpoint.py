"""A model as the rest of Impasto sees it, whatever file or folder it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from impasto.models.config import Architecture
from impasto.tensors.stored import Tensors

Prediction = Literal["eps", "v"]
ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Training:
    """How the model was trained, as far as sampling has to know."""

    prediction: Prediction = "eps"
    zero_terminal_snr: bool = False
    beta_schedule: str = "scaled_linear"
    beta_start: float = 0.00085
    beta_end: float = 0.012
    train_steps: int = 1000
    latent_scale: float = 0.18215  # latents are the VAE's times this
    native_size: int = 512  # pixels
    distillation: Literal["turbo", "lcm"] | None = None  # such a model wants few steps and its own schedule
    zero_empty_negative: bool = False  # SDXL: an empty negative prompt is all zeros


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads headers only, and checks every tensor's name and shape against the architecture."""

    name: str  # for people and for the PNG's parameters
    path: Path
    layout: str  # such as "single file" or "diffusers folder"
    architecture: Architecture
    training: Training
    unet: Tensors
    vae: Tensors
    text_encoders: tuple[Tensors, ...]
    notes: tuple[str, ...] = ()  # what was assumed, for the user to read


@dataclass(frozen=True)
class Addon(Generic[ConfigT]):
    """A network that works beside a checkpoint: a ControlNet, half of TAESD or an upscaler. It is checked likewise."""

    name: str
    path: Path
    config: ConfigT
    tensors: Tensors
