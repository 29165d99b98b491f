"""The noise levels that a model was trained on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.sampling.axes import FLOW, PURE_NOISE, SIGMA, Axis

Doubles = NDArray[np.float64]
MAX_TRAIN_STEPS = 100_000
# Zero terminal SNR means an infinite last sigma. A1111 stops here, at sigma 4518.76.
_LAST_ALPHA_BAR = 4.8973451890853435e-08
# NVIDIA's "Align Your Steps" (Sabour et al. 2024), for ten steps.
ALIGNED_SD = (14.6146412293, 6.4745760956, 3.8636745985, 2.694615152, 1.8841921177, 1.3943805092, 0.9642583904,
           0.6523686016, 0.3977456272, 0.1515232662, 0.0291671582)  # fmt: skip
ALIGNED_SDXL = (14.6146412293, 6.3184485287, 3.7681790315, 2.1811480769, 1.3405244945, 0.8620721141, 0.5550693289,
           0.3798540708, 0.2332364134, 0.1114188177, 0.0291671582)  # fmt: skip


class NoiseLevels(ABC):
    """How a model's timesteps map to sigmas, where a noisy latent is the picture's plus sigma times the noise."""

    train_steps: int
    aligned: tuple[float, ...]  # the model's "Align Your Steps" schedule
    axis: ClassVar[Axis] = SIGMA
    continuous: ClassVar[bool] = False  # whether the model was trained between whole timesteps too

    @abstractmethod
    def sigma(self, t: float) -> float:
        """The sigma of a timestep from 0 to `train_steps - 1`."""

    @abstractmethod
    def timestep(self, sigma: float) -> float:
        """The timestep that the model is told at this sigma, clamped to the trained range."""

    @property
    def sigma_min(self) -> float:
        return self.sigma(0)

    @property
    def sigma_max(self) -> float:
        return self.sigma(self.train_steps - 1)


def _cosine_betas(start: float, end: float, count: int) -> Doubles:
    alpha_bar = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * math.pi / 2) ** 2
    return np.asarray(np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999))


_BETAS: dict[str, Callable[[float, float, int], Doubles]] = {
    "scaled_linear": lambda start, end, count: np.linspace(math.sqrt(start), math.sqrt(end), count) ** 2,
    "linear": lambda start, end, count: np.linspace(start, end, count),
    "squaredcos_cap_v2": _cosine_betas,
}


@dataclass(frozen=True)
class BetaLevels(NoiseLevels):
    """The sigma of every training timestep. The defaults are those of SD 1, SD 2 and SDXL."""

    beta_start: float = 0.00085
    beta_end: float = 0.012
    beta_schedule: str = "scaled_linear"
    train_steps: int = 1000
    zero_terminal_snr: bool = False
    aligned: tuple[float, ...] = ALIGNED_SD

    def __post_init__(self) -> None:
        if self.beta_schedule not in _BETAS:
            raise ModelError(f"The model's beta schedule {self.beta_schedule!r} is not one of {', '.join(_BETAS)}.")
        in_range = 0 < self.beta_start <= self.beta_end < 1 and 2 <= self.train_steps <= MAX_TRAIN_STEPS
        if not (in_range and np.isfinite(self._log_sigmas).all()):
            raise ModelError(
                f"Betas from {self.beta_start} to {self.beta_end} over {self.train_steps} steps give no usable noise "
                "levels. Check the model's scheduler_config.json."
            )

    @cached_property
    def _log_sigmas(self) -> Doubles:
        alpha_bar = np.cumprod(1 - _BETAS[self.beta_schedule](self.beta_start, self.beta_end, self.train_steps))
        with np.errstate(all="ignore"):  # __post_init__ refuses what is not finite
            if self.zero_terminal_snr:  # Lin et al. 2023, algorithm 1
                root = np.sqrt(alpha_bar)
                alpha_bar = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
                # Other betas than SD's pass A1111's floor earlier, and the sigmas must keep rising.
                alpha_bar[-1] = min(_LAST_ALPHA_BAR, alpha_bar[-2] / 4)
            return np.asarray(np.log((1 - alpha_bar) / alpha_bar) / 2)

    def up_to(self, timestep: int) -> "BetaLevels":
        """The same levels without those above this timestep. Only the two linear schedules can be cut."""
        end = _BETAS[self.beta_schedule](self.beta_start, self.beta_end, self.train_steps)[timestep]
        return replace(self, beta_end=float(end), train_steps=timestep + 1)

    def sigma(self, t: float) -> float:
        """Between whole timesteps, log(sigma) is linear."""
        return math.exp(np.interp(t, np.arange(self.train_steps), self._log_sigmas))

    def timestep(self, sigma: float) -> float:
        if sigma <= 0:
            return 0.0
        return float(np.interp(math.log(sigma), self._log_sigmas, np.arange(self.train_steps)))


@dataclass(frozen=True)
class FlowLevels(NoiseLevels):
    """Flow matching: the model sees (1 - s) * picture + s * noise, so sigma is s / (1 - s).

    A shift of k moves s to k * s / (1 + (k - 1) * s), which multiplies sigma by k. `sigma` takes a timestep before
    the shift, and `timestep` gives the one after it.
    """

    shift: float = 1.0
    # If set, the levels are stretched so that the last of so many evenly spaced `steps` starts at this s.
    terminal: float = 0.0
    steps: int = 1
    grid: tuple[float, ...] = ()  # a distilled model's own s, before the shift, for so many evenly spaced steps

    train_steps = 1000
    axis = FLOW
    continuous = True

    def __post_init__(self) -> None:
        if not 0 < self.shift < math.inf:
            raise ModelError(f"A shift of {self.shift} gives no usable noise levels. Check the model's config.")

    @property
    def aligned(self) -> tuple[float, ...]:  # type: ignore[override]
        """No table is published for flow models, so they get SDXL's, shifted and starting from pure noise."""
        return (PURE_NOISE, *(self.shift * sigma for sigma in ALIGNED_SDXL[1:]))

    def sigma(self, t: float) -> float:
        s, last = (float(t) + 1) / self.train_steps, 1 / self.steps
        if not self.terminal or self.steps == 1:
            return FLOW.sigma(self._shifted(s))
        if s < last:  # other schedules go lower, where the stretch would pass 0
            return FLOW.sigma(self.terminal * s / last)
        return FLOW.sigma(1 - (1 - self._shifted(s)) * (1 - self.terminal) / (1 - self._shifted(last)))

    def share(self, sigma: float) -> float:
        """The share of evenly spaced steps that start at this sigma or below, leaving any stretch aside."""
        return float(np.interp(sigma / (sigma + self.shift), *self._knots[::-1]))

    @cached_property
    def _knots(self) -> tuple[Doubles, Doubles]:
        """Even steps from 0 to 1, and the grid's s at each."""
        rising = np.array([0, *(self.grid[::-1] or (1,))], np.float64)
        return np.linspace(0, 1, len(rising)), rising

    def _shifted(self, s: float) -> float:
        s = float(np.interp(s, *self._knots))
        return self.shift * s / (self.shift * s + (1 - s))

    def timestep(self, sigma: float) -> float:
        return self.train_steps * FLOW.level(sigma)
