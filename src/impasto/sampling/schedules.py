"""The noise levels a model was trained on, and the ways of choosing some of them for a job."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError, RequestError

Floats = NDArray[np.float64]

MAX_TRAIN_STEPS = 100_000

# Zero terminal SNR means an infinite last sigma. A1111 stops here, at sigma 4518.76.
_LAST_ALPHA_BAR = 4.8973451890853435e-08
_KARRAS_RHO = 7
_LCM_DISTILLED_STEPS = 50

# NVIDIA's "Align Your Steps" (Sabour et al. 2024), for ten steps.
_AYS_SD = (14.6146412293, 6.4745760956, 3.8636745985, 2.694615152, 1.8841921177, 1.3943805092, 0.9642583904,
           0.6523686016, 0.3977456272, 0.1515232662, 0.0291671582)  # fmt: skip
_AYS_XL = (14.6146412293, 6.3184485287, 3.7681790315, 2.1811480769, 1.3405244945, 0.8620721141, 0.5550693289,
           0.3798540708, 0.2332364134, 0.1114188177, 0.0291671582)  # fmt: skip


def _cosine_betas(start: float, end: float, count: int) -> Floats:
    alpha_bar = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * math.pi / 2) ** 2
    return np.asarray(np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999))


_BETAS: dict[str, Callable[[float, float, int], Floats]] = {
    "scaled_linear": lambda start, end, count: np.linspace(math.sqrt(start), math.sqrt(end), count) ** 2,
    "linear": lambda start, end, count: np.linspace(start, end, count),
    "squaredcos_cap_v2": _cosine_betas,
}


@dataclass(frozen=True)
class NoiseLevels:
    """The sigma of every training timestep. The defaults are those of SD 1, SD 2 and SDXL."""

    beta_start: float = 0.00085
    beta_end: float = 0.012
    beta_schedule: str = "scaled_linear"
    train_steps: int = 1000
    zero_terminal_snr: bool = False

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
    def _log_sigmas(self) -> Floats:
        alpha_bar = np.cumprod(1 - _BETAS[self.beta_schedule](self.beta_start, self.beta_end, self.train_steps))
        with np.errstate(all="ignore"):  # __post_init__ refuses what is not finite
            if self.zero_terminal_snr:  # Lin et al. 2023, algorithm 1
                root = np.sqrt(alpha_bar)
                alpha_bar = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
                # Other betas than SD's pass A1111's floor earlier, and the sigmas must keep rising.
                alpha_bar[-1] = min(_LAST_ALPHA_BAR, alpha_bar[-2] / 4)
            return np.asarray(np.log((1 - alpha_bar) / alpha_bar) / 2)

    @property
    def sigma_min(self) -> float:
        return self.sigma(0)

    @property
    def sigma_max(self) -> float:
        return self.sigma(self.train_steps - 1)

    def sigma(self, t: float) -> float:
        """Between whole timesteps, log(sigma) is linear."""
        return math.exp(np.interp(t, np.arange(self.train_steps), self._log_sigmas))

    def timestep(self, sigma: float) -> float:
        """The inverse of `sigma`, clamped to the trained range."""
        if sigma <= 0:
            return 0.0
        return float(np.interp(math.log(sigma), self._log_sigmas, np.arange(self.train_steps)))


def _at(levels: NoiseLevels, timesteps: NDArray[np.float64] | NDArray[np.int64]) -> Floats:
    return np.array([levels.sigma(t) for t in timesteps])


def _normal(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    return _at(levels, np.linspace(levels.train_steps - 1, 0, steps))


def _karras(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    first, last = (math.pow(sigma, 1 / _KARRAS_RHO) for sigma in (levels.sigma_max, levels.sigma_min))
    return np.linspace(first, last, steps) ** _KARRAS_RHO


def _exponential(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    return np.geomspace(levels.sigma_max, levels.sigma_min, steps)


def _sgm_uniform(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    return _normal(levels, steps + 1, xl)[:-1]


def _ays(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    table = np.log(_AYS_XL if xl else _AYS_SD)
    return np.asarray(np.exp(np.interp(np.arange(steps) / steps, np.linspace(0, 1, len(table)), table)))


def _trailing(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    # arange, so that ties round as in diffusers; it can overshoot by one element.
    return _at(levels, np.arange(levels.train_steps, 0, -levels.train_steps / steps)[:steps].round() - 1)


def _leading(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    return _at(levels, np.arange(steps)[::-1] * (levels.train_steps // steps) + 1)


def _lcm(levels: NoiseLevels, steps: int, xl: bool) -> Floats:
    distilled = min(_LCM_DISTILLED_STEPS, levels.train_steps)
    if steps > distilled:
        raise RequestError(
            f"The lcm schedule has at most {distilled} steps, not {steps}. Use fewer, or the sgm_uniform schedule."
        )
    skipped = np.floor(np.linspace(0, distilled, steps, endpoint=False))
    return _at(levels, (distilled - skipped) * (levels.train_steps // distilled) - 1)


class _Schedule(NamedTuple):
    label: str
    sigmas: Callable[[NoiseLevels, int, bool], Floats]
    aliases: tuple[str, ...] = ()


_SCHEDULES = {
    "normal": _Schedule("Normal", _normal, ("uniform", "linspace")),
    "karras": _Schedule("Karras", _karras),
    "exponential": _Schedule("Exponential", _exponential),
    "sgm_uniform": _Schedule("SGM Uniform", _sgm_uniform, ("sgmuniform",)),
    "ays": _Schedule("Align Your Steps", _ays, ("align_your_steps",)),
    "trailing": _Schedule("Trailing", _trailing),
    "leading": _Schedule("Leading", _leading),
    "lcm": _Schedule("LCM", _lcm),
}
SCHEDULES = tuple(_SCHEDULES)


def find_schedule(name: str) -> str:
    """Our name for a schedule, given that name or A1111's, in any case."""
    for ours, known in _SCHEDULES.items():
        if name.strip().lower() in (ours, known.label.lower(), *known.aliases):
            return ours
    raise RequestError(f"Unknown scheduler {name[:60]!r}. Choose from {', '.join(SCHEDULES)}.")


def schedule_label(name: str) -> str:
    """What A1111 writes under "Schedule type"."""
    return _SCHEDULES[find_schedule(name)].label


def schedule(
    name: str, levels: NoiseLevels, steps: int, *, xl: bool = False, discard_penultimate: bool = False
) -> list[float]:
    """`steps` falling sigmas, then 0.0.

    `discard_penultimate` plans one step more and drops the lowest sigma; see `Sampler.discard_penultimate`.
    """
    sigmas = _SCHEDULES[find_schedule(name)].sigmas
    most = levels.train_steps - 1 - discard_penultimate
    if not 1 <= steps <= most:
        raise RequestError(f"Steps must be from 1 to {most}, not {steps}.")
    return [*map(float, sigmas(levels, steps + discard_penultimate, xl)[:steps]), 0.0]
