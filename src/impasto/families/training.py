"""How a model was trained, as far as sampling has to know."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Prediction = Literal["eps", "v", "x0", "flow"]
Distillation = Literal["turbo", "lcm", "lightning", "hyper", "dmd2", "tcd", "pcm", "flash", "few-step"]

# What configs and metadata call each prediction.
PREDICTION_NAMES: dict[str, Prediction] = {
    **dict.fromkeys(("eps", "epsilon"), "eps"),
    **dict.fromkeys(("v", "v_prediction", "v-prediction", "v_pred", "vpred"), "v"),
    **dict.fromkeys(("x0", "sample"), "x0"),
    **dict.fromkeys(("flow", "flow_prediction", "flow_matching", "rectified_flow"), "flow"),
}


class ShiftLine(NamedTuple):
    """The logarithm of a flow model's shift, at two counts of tokens. It is linear in the count, beyond them too."""

    few_tokens: int = 256
    at_few: float = 0.5
    many_tokens: int = 4096
    at_many: float = 1.15

    def at(self, tokens: int) -> float:
        slope = (self.at_many - self.at_few) / (self.many_tokens - self.few_tokens)
        return self.at_few + slope * (tokens - self.few_tokens)


@dataclass(frozen=True)
class Training:
    """The defaults are SD 1's."""

    prediction: Prediction = "eps"
    zero_terminal_snr: bool = False
    shift: float = 3.0  # a flow model's k, where it does not follow from the size
    shift_line: ShiftLine | None = None  # where it does
    terminal: float = 0.0  # the noise at which a flow model's last step starts, if its schedule is stretched to that
    sigmas: tuple[float, ...] = ()  # the noise at each step of a flow model that was distilled on such a grid
    variant: str | None = None  # which of the models that share the architecture's tensors, such as "turbo"
    variant_assumed: bool = field(default=False, compare=False)  # whether nothing told which it is
    beta_schedule: str = "scaled_linear"
    beta_start: float = 0.00085
    beta_end: float = 0.012
    train_steps: int = 1000
    latent_scale: float = 0.18215  # latents are the VAE's times this
    native_size: int = 512  # pixels
    distillation: Distillation | None = None  # such a model wants few steps and its own schedule
    distilled_steps: int | None = None  # how many, if the model says
    zero_empty_negative: bool = False  # SDXL: an empty negative prompt is all zeros

    @property
    def markers(self) -> list[str]:
        """The tensors whose mere presence in a single file says that it was trained so."""
        return ["v_pred"] * (self.prediction == "v") + ["ztsnr"] * self.zero_terminal_snr
