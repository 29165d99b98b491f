"""How a model was trained, as far as sampling has to know."""

from dataclasses import dataclass
from typing import Literal

Prediction = Literal["eps", "v", "x0", "flow"]


@dataclass(frozen=True)
class Training:
    """The defaults are SD 1's."""

    prediction: Prediction = "eps"
    zero_terminal_snr: bool = False
    shift: float = 3.0  # a flow model's k, where it does not follow from the size
    beta_schedule: str = "scaled_linear"
    beta_start: float = 0.00085
    beta_end: float = 0.012
    train_steps: int = 1000
    latent_scale: float = 0.18215  # latents are the VAE's times this
    native_size: int = 512  # pixels
    distillation: Literal["turbo", "lcm"] | None = None  # such a model wants few steps and its own schedule
    zero_empty_negative: bool = False  # SDXL: an empty negative prompt is all zeros
