"""The measure of noise in which schedules space their steps and solvers extrapolate."""

import math

# Pure noise has an infinite sigma. At this one the picture's share of the latent is below float32's rounding.
PURE_NOISE = 2.0**24
_KARRAS_RHO = 7


class Axis:
    """Sigma itself, as diffusion models have it."""

    def level(self, sigma: float) -> float:
        return sigma

    def sigma(self, level: float) -> float:
        return level

    def scale(self, sigma: float) -> float:
        """The factor that makes a latent's noise as strong as its level. The latent then follows the same ODE."""
        return 1.0

    def middle(self, sigma: float, target: float) -> float:
        """The sigma halfway between two others, in log(level)."""
        return self.sigma(math.sqrt(self.level(sigma) * self.level(target)))

    def karras(self, first: float, last: float, count: int) -> list[float]:
        """`count` sigmas from `first` to `last`, even in the seventh root of the level (Karras et al. 2022)."""
        top, bottom = (math.pow(self.level(sigma), 1 / _KARRAS_RHO) for sigma in (first, last))
        roots = (top + (bottom - top) * place / (count - 1) for place in range(1, count - 1))
        return [first, *(self.sigma(root**_KARRAS_RHO) for root in roots), last][:count]


class FlowAxis(Axis):
    """Flow matching's s, in (1 - s) * picture + s * noise. It stays finite where sigma does not."""

    def level(self, sigma: float) -> float:
        return 1.0 if sigma >= PURE_NOISE else sigma / (1 + sigma)

    def sigma(self, level: float) -> float:
        return min(level / (1 - level), PURE_NOISE) if level < 1 else PURE_NOISE

    def scale(self, sigma: float) -> float:
        return 1 / (1 + sigma)


SIGMA, FLOW = Axis(), FlowAxis()
