"""The ways of choosing a job's sigmas among a model's noise levels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.errors import RequestError
from impasto.sampling.levels import Doubles, NoiseLevels

_BETA_SHAPE = 0.6
_LCM_DISTILLED_STEPS = 50


def _at(levels: NoiseLevels, timesteps: NDArray[np.float64] | NDArray[np.int64]) -> Doubles:
    return np.array([levels.sigma(t) for t in timesteps])


def _normal(levels: NoiseLevels, steps: int) -> Doubles:
    return _at(levels, np.linspace(levels.train_steps - 1, 0, steps))


def _ends(levels: NoiseLevels) -> tuple[float, float]:
    """The highest and the lowest trained noise, on the model's axis."""
    return levels.axis.level(levels.sigma_max), levels.axis.level(levels.sigma_min)


def _from_axis(levels: NoiseLevels, places: Doubles) -> Doubles:
    return np.array([levels.axis.sigma(place) for place in places])


def _simple(levels: NoiseLevels, steps: int) -> Doubles:
    passed = np.arange(steps) * (levels.train_steps / steps)
    return _at(levels, levels.train_steps - 1 - (passed if levels.continuous else np.floor(passed)))


def _karras(levels: NoiseLevels, steps: int) -> Doubles:
    return np.array(levels.axis.karras(levels.sigma_max, levels.sigma_min, steps))


def _kl_optimal(levels: NoiseLevels, steps: int) -> Doubles:
    """A1111's points. It stops at the lowest sigma, one point further on, where Impasto goes to 0."""
    first, last = map(math.atan, _ends(levels))
    return _from_axis(levels, np.tan(np.linspace(first, last, steps, endpoint=False)))


def _beta(levels: NoiseLevels, steps: int) -> Doubles:
    """A1111 spaces sigmas by these quantiles. Flow models, which it lacks, get ComfyUI's spacing of timesteps."""
    if levels.continuous:
        return _at(levels, (levels.train_steps - 1) * _beta_quantiles(np.linspace(1, 0, steps, endpoint=False)))
    return levels.sigma_min + (levels.sigma_max - levels.sigma_min) * _beta_quantiles(np.linspace(1, 0, steps))


def _beta_quantiles(shares: Doubles) -> Doubles:
    """The quantiles of Beta(0.6, 0.6), without SciPy. It is symmetric, and its lower half is smooth in u = x^0.6."""
    u = np.linspace(0, 0.5**_BETA_SHAPE, 4097)
    density = (1 - ((u[1:] + u[:-1]) / 2) ** (1 / _BETA_SHAPE)) ** (_BETA_SHAPE - 1)
    below = np.concatenate([[0], np.cumsum(density)]) / (2 * density.sum())
    lower = np.interp(np.minimum(shares, 1 - shares), below, u) ** (1 / _BETA_SHAPE)
    return np.where(shares > 0.5, 1 - lower, lower)


def _exponential(levels: NoiseLevels, steps: int) -> Doubles:
    return _from_axis(levels, np.geomspace(*_ends(levels), steps))


def _sgm_uniform(levels: NoiseLevels, steps: int) -> Doubles:
    return _normal(levels, steps + 1)[:-1]


def _ays(levels: NoiseLevels, steps: int) -> Doubles:
    table = np.log([levels.axis.level(sigma) for sigma in levels.aligned])
    return _from_axis(levels, np.exp(np.interp(np.arange(steps) / steps, np.linspace(0, 1, len(table)), table)))


def _trailing(levels: NoiseLevels, steps: int) -> Doubles:
    # arange, so that ties round as in diffusers; it can overshoot by one element.
    return _at(levels, np.arange(levels.train_steps, 0, -levels.train_steps / steps)[:steps].round() - 1)


def _leading(levels: NoiseLevels, steps: int) -> Doubles:
    return _at(levels, np.arange(steps)[::-1] * (levels.train_steps // steps) + 1)


def _lcm(levels: NoiseLevels, steps: int) -> Doubles:
    distilled = min(_LCM_DISTILLED_STEPS, levels.train_steps)
    if steps > distilled:
        raise RequestError(
            f"The lcm schedule has at most {distilled} steps, not {steps}. Use fewer, or the sgm_uniform schedule."
        )
    skipped = np.floor(np.linspace(0, distilled, steps, endpoint=False))
    return _at(levels, (distilled - skipped) * (levels.train_steps // distilled) - 1)


class _Schedule(NamedTuple):
    label: str
    sigmas: Callable[[NoiseLevels, int], Doubles]
    aliases: tuple[str, ...] = ()


_SCHEDULES = {
    "normal": _Schedule("Normal", _normal, ("uniform", "linspace")),
    "karras": _Schedule("Karras", _karras),
    "exponential": _Schedule("Exponential", _exponential, ("polyexponential",)),
    "sgm_uniform": _Schedule("SGM Uniform", _sgm_uniform, ("sgmuniform",)),
    "ays": _Schedule("Align Your Steps", _ays, ("align_your_steps",)),
    "simple": _Schedule("Simple", _simple),
    "beta": _Schedule("Beta", _beta),
    "kl_optimal": _Schedule("KL Optimal", _kl_optimal),
    "trailing": _Schedule("Trailing", _trailing, ("turbo",)),
    "leading": _Schedule("Leading", _leading, ("ddim", "ddim_uniform")),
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


def schedule(name: str, levels: NoiseLevels, steps: int, *, discard_penultimate: bool = False) -> list[float]:
    """`steps` falling sigmas, then 0.0.

    `discard_penultimate` plans one step more and drops the lowest sigma; see `Sampler.discard_penultimate`.
    """
    sigmas = _SCHEDULES[find_schedule(name)].sigmas
    most = levels.train_steps - 1 - discard_penultimate
    if not 1 <= steps <= most:
        raise RequestError(f"Steps must be from 1 to {most}, not {steps}.")
    return [*map(float, sigmas(levels, steps + discard_penultimate)[:steps]), 0.0]
