"""The samplers' update rules, for x = image + sigma * noise (Karras et al. 2022).

Written here because k-diffusion and diffusers need torch and read values back from the device.

Each is a generator that yields x after every step, along falling sigmas that end in 0. x is a NumPy array, a tensor on
a GPU or a float, so it is only added, subtracted and scaled by Python floats: never read, never changed in place.
Every such operation is a GPU launch, so coefficients are collected on the host first. Multistep rules keep what
`denoise` returns, so it must not reuse its output buffer.

A flow model starts at a huge sigma. No rule takes a difference of terms of that size: each either scales x down first,
or measures its step on the model's `Axis`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from impasto.sampling.axes import Axis

Latent = Any
Denoise = Callable[[Latent, float], Latent]
Noise = Callable[[], Latent]
Solver = Callable[[Denoise, Latent, Sequence[float], Noise, Axis], Iterator[Latent]]


def _add(x: Latent, weights: Sequence[float], terms: Sequence[Latent]) -> Latent:
    for weight, term in zip(weights, terms, strict=True):
        x = x + weight * term
    return x


def _blend(x: Latent, denoised: Latent, keep: float) -> Latent:
    """The first-order step: keep this share of the noise in x."""
    return keep * x + (1 - keep) * denoised if keep else denoised


def _fresh(sigma: float, target: float) -> float:
    """How much new noise brings x to `target` after a step that kept (target / sigma)^2 of the old."""
    return target * math.sqrt(1 - (target / sigma) ** 2)


def _ancestral(sigma: float, target: float, axis: Axis) -> tuple[float, float]:
    """The sigma that an ancestral step goes down to, and how much new noise brings x back up to `target`."""
    down = axis.sigma(axis.level(target) ** 2 / axis.level(sigma))
    return down, math.sqrt(target**2 - down**2)


def _midpoint(denoise: Denoise, x: Latent, sigma: float, target: float, axis: Axis) -> Latent:
    """One step of the midpoint rule, halfway in log(level)."""
    middle = axis.middle(sigma, target)
    probe = _blend(x, denoise(x, sigma), middle / sigma)
    reach = (axis.level(target) - axis.level(sigma)) / axis.level(middle) / axis.scale(target)
    return axis.scale(sigma) / axis.scale(target) * x + reach * (axis.scale(middle) * probe - denoise(probe, middle))


def euler(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Also DDIM (Song et al. 2020), which is this rule in other variables."""
    for sigma, target in pairwise(sigmas):
        x = _blend(x, denoise(x, sigma), target / sigma)
        yield x


def euler_ancestral(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        down, fresh = _ancestral(sigma, target, axis)
        x = _blend(x, denoise(x, sigma), down / sigma)
        if target:
            x = x + fresh * noise()
        yield x


def heun(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        denoised = denoise(x, sigma)
        x = _blend(x, denoised, target / sigma)
        if target:
            reach = (axis.level(sigma) / axis.level(target) - 1) / axis.scale(target)
            x = x + reach / 2 * (denoise(x, target) - denoised)
        yield x


def dpm2(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas[:-1]):
        x = _midpoint(denoise, x, sigma, target, axis)
        yield x
    yield denoise(x, sigmas[-2])


def dpmpp_2s_ancestral(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis
) -> Iterator[Latent]:
    """DPM-Solver++(2S) (Lu et al. 2022) down to a level whose midpoint in log(level) is the target."""
    for sigma, target in pairwise(sigmas[:-1]):
        down, fresh = _ancestral(sigma, target, axis)
        probe = _blend(x, denoise(x, sigma), target / sigma)
        x = _blend(x, denoise(probe, target), down / sigma) + fresh * noise()
        yield x
    yield denoise(x, sigmas[-2])


def dpmpp_sde(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Both stages follow one Brownian path in sigma: the whole step's noise contains the first half's."""
    for sigma, target in pairwise(sigmas[:-1]):
        middle = math.sqrt(sigma * target)
        early, late = noise(), noise()
        probe = _blend(x, denoise(x, sigma), target / sigma) + _fresh(sigma, middle) * early
        share, fresh = (sigma - middle) / (sigma - target), _fresh(sigma, target)
        x = _blend(x, denoise(probe, middle), (target / sigma) ** 2)
        x = _add(x, [fresh * math.sqrt(share), fresh * math.sqrt(1 - share)], [early, late])
        yield x
    yield denoise(x, sigmas[-2])


# A multistep rule maps the steps' lengths in log(sigma), this one first, to the share of x that is kept and a weight
# for each denoised latent, newest first. There are as many latents as lengths.
_Rule = Callable[[Sequence[float]], tuple[float, list[float]]]


def _multistep(rule: _Rule, *, memory: int, stochastic: bool) -> Solver:
    def solver(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
        history: list[Latent] = []
        lengths: list[float] = []
        for sigma, target in pairwise(sigmas[:-1]):
            history = [denoise(x, sigma), *history][:memory]
            lengths = [math.log(sigma / target), *lengths][:memory]
            keep, weights = rule(lengths)
            x = _add(keep * x, weights, history)
            if stochastic:  # the steps do not overlap, so independent draws are one Brownian path
                x = x + _fresh(sigma, target) * noise()
            yield x
        yield denoise(x, sigmas[-2])

    return solver


def _second_order(h: Sequence[float], decay: int = 1) -> tuple[float, list[float]]:
    """DPM-Solver++(2M). Old noise decays twice as fast in the SDE form."""
    keep = math.exp(-decay * h[0])
    if len(h) == 1:
        return keep, [1 - keep]
    slope = (1 - keep) * h[0] / (2 * h[1])
    return keep, [1 - keep + slope, -slope]


def _third_order_sde(h: Sequence[float]) -> tuple[float, list[float]]:
    keep = math.exp(-2 * h[0])
    if len(h) == 1:
        return keep, [1 - keep]
    phi2 = math.expm1(-2 * h[0]) / (2 * h[0]) + 1
    r0 = h[1] / h[0]
    if len(h) == 2:
        return keep, [1 - keep + phi2 / r0, -phi2 / r0]
    phi3 = phi2 / (2 * h[0]) - 0.5
    r1 = h[2] / h[0]
    bend = (phi2 * r0 - phi3) / (r0 + r1)
    newer, older = (phi2 + bend) / r0, bend / r1
    return keep, [1 - keep + newer, -newer - older, older]


def _unipc(h: Sequence[float]) -> tuple[float, list[float]]:
    """UniPC (Zhao et al. 2023), order 2, B(h) = e^h - 1.

    Its predictor is DPM-Solver++(2M). Its corrector changes the previous step's x by a sum of denoised latents, which
    is folded into this step's weights.
    """
    keep, weights = _second_order(h[:2])
    if len(h) == 1:
        return keep, weights
    b = math.expm1(-h[1])
    if len(h) == 2:
        correction = [0.5, -0.5]
    else:
        r = -h[2] / h[1]
        phi2 = -b / h[1] - 1
        phi3 = -phi2 / h[1] - 0.5
        rho = (phi2 - 2 * phi3) / b / (1 - r)
        newest, oldest = phi2 / b - rho, (rho - 0.5) / r  # the predictor has applied 0.5 already
        correction = [newest, -newest - oldest, oldest]
    return keep, [weight - keep * b * change for weight, change in zip([*weights, 0.0], correction, strict=False)]


dpmpp_2m = _multistep(_second_order, memory=2, stochastic=False)
dpmpp_2m_sde = _multistep(lambda h: _second_order(h, decay=2), memory=2, stochastic=True)
dpmpp_3m_sde = _multistep(_third_order_sde, memory=3, stochastic=True)
unipc = _multistep(_unipc, memory=3, stochastic=False)


def lcm(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Consistency sampling (Luo et al. 2023): jump to the image, then add all of the next level's noise anew."""
    for sigma, target in pairwise(sigmas):
        x = denoise(x, sigma)
        if target:
            x = x + target * noise()
        yield x
