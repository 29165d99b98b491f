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
from itertools import pairwise, repeat
from typing import Any

from impasto.sampling.axes import SIGMA, Axis

Latent = Any
Denoise = Callable[[Latent, float], Latent]
Noise = Callable[[], Latent]
Pull = Callable[[], Latent]  # the latest guided estimate, less that of the negative
Solver = Callable[..., Iterator[Latent]]  # takes denoise, x, sigmas, noise, axis and, if it has one, eta


def _add(x: Latent, weights: Sequence[float], terms: Sequence[Latent]) -> Latent:
    for weight, term in zip(weights, terms, strict=True):
        x = x + weight * term
    return x


def _blend(x: Latent, denoised: Latent, keep: float) -> Latent:
    """The first-order step: keep this share of the noise in x."""
    return keep * x + (1 - keep) * denoised if keep else denoised


def _ancestral(sigma: float, target: float, axis: Axis, eta: float) -> tuple[float, float]:
    """The sigma that an ancestral step goes down to, and how much new noise brings x back up to `target`."""
    down = axis.sigma(axis.level(target) ** 2 / axis.level(sigma))
    fresh = min(target, eta * math.sqrt(target**2 - down**2))
    return down if eta == 1 else math.sqrt(target**2 - fresh**2), fresh


def _midpoint(denoise: Denoise, x: Latent, sigma: float, target: float, axis: Axis) -> Latent:
    """One step of the midpoint rule, halfway in log(level)."""
    if not target:
        return denoise(x, sigma)
    middle = axis.middle(sigma, target)
    probe = _blend(x, denoise(x, sigma), middle / sigma)
    reach = (axis.level(target) - axis.level(sigma)) / axis.level(middle) / axis.scale(target)
    return axis.scale(sigma) / axis.scale(target) * x + reach * (axis.scale(middle) * probe - denoise(probe, middle))


def _heun(denoise: Denoise, x: Latent, denoised: Latent, sigma: float, target: float, axis: Axis) -> Latent:
    x = _blend(x, denoised, target / sigma)
    if not target:
        return x
    reach = (axis.level(sigma) / axis.level(target) - 1) / axis.scale(target)
    return x + reach / 2 * (denoise(x, target) - denoised)


def euler(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        x = _blend(x, denoise(x, sigma), target / sigma)
        yield x


def euler_ancestral(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 1
) -> Iterator[Latent]:
    """Also DDIM (Song et al. 2020), which is this rule in other variables, with an eta of 0 by default."""
    for sigma, target in pairwise(sigmas):
        down, fresh = _ancestral(sigma, target, axis, eta)
        x = _blend(x, denoise(x, sigma), down / sigma)
        if fresh:
            x = x + fresh * noise()
        yield x


def euler_cfgpp(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 0, *, pull: Pull
) -> Iterator[Latent]:
    """CFG++ (Chung et al. 2024): the noise that stays in x is the negative's estimate, and not the guided one."""
    for sigma, target in pairwise(sigmas[:-1]):
        down, fresh = _ancestral(sigma, target, SIGMA, eta)
        denoised = denoise(x, sigma)
        x = _blend(x + pull(), denoised, down / sigma)
        if fresh:
            x = x + fresh * noise()
        yield x
    yield denoise(x, sigmas[-2])


def dpmpp_2s_cfgpp(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 1, *, pull: Pull
) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas[:-1]):
        down, fresh = _ancestral(sigma, target, axis, eta)
        denoised = denoise(x, sigma)
        if down:
            middle = target if eta == 1 else axis.middle(sigma, down)
            first, denoised = denoised, denoise(_blend(x + pull(), denoised, middle / sigma), middle)
            x = x + (first - denoised) + pull()  # the first guided estimate less the second negative one, as in ComfyUI
        x = _blend(x, denoised, down / sigma) + fresh * noise()
        yield x
    yield denoise(x, sigmas[-2])


def dpmpp_2m_cfgpp(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, *, pull: Pull
) -> Iterator[Latent]:
    earlier, last = None, 0.0  # the negative's estimate in the step before, and that step's length
    for sigma, target in pairwise(sigmas[:-1]):
        denoised, length = denoise(x, sigma), math.log(sigma / target)
        x = _blend(x + (own := pull()), denoised, target / sigma)
        if earlier is not None:
            x = x + (1 - target / sigma) * length / (2 * last) * (denoised - earlier)
        earlier, last = denoised - own, length
        yield x
    yield denoise(x, sigmas[-2])


def heun(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        x = _heun(denoise, x, denoise(x, sigma), sigma, target, axis)
        yield x


def restart(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Restart sampling (Xu et al. 2023) with A1111's plan: Heun's rule, which goes over the low sigmas again."""
    plan, reached = _restart_plan(sigmas, axis), sigmas[0]
    for sigma, target in plan:
        if sigma > reached:
            x = x + math.sqrt(sigma**2 - reached**2) * noise()
        x, reached = _heun(denoise, x, denoise(x, sigma), sigma, target, axis), target
        yield x
    yield from repeat(x, len(sigmas) - 1 - len(plan))  # a run that starts low has nothing to go over


def _restart_plan(sigmas: Sequence[float], axis: Axis) -> list[tuple[float, float]]:
    """From 20 steps on, some go to one or two restarts from sigma 0.1 to 2, and all are spaced as Karras's."""
    if (steps := len(sigmas) - 1) < 20:
        return list(pairwise(sigmas))
    length, times = (9, 1) if steps < 36 else (steps // 4, 2)
    main = [*axis.karras(sigmas[0], sigmas[-2], steps - length * times), 0.0]
    high, low = (min(range(len(main)), key=lambda i: abs(main[i] - wanted)) for wanted in (2, 0.1))
    again = list(pairwise(axis.karras(main[high], main[low], length + 1))) if high < low else []
    return [*pairwise(main[: low + 1]), *again * times, *pairwise(main[low:])]


def dpm2(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        x = _midpoint(denoise, x, sigma, target, axis)
        yield x


def dpm2_ancestral(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 1
) -> Iterator[Latent]:
    for sigma, target in pairwise(sigmas):
        down, fresh = _ancestral(sigma, target, axis, eta)
        x = _midpoint(denoise, x, sigma, down, axis)
        if fresh:
            x = x + fresh * noise()
        yield x


def dpmpp_2s_ancestral(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 1
) -> Iterator[Latent]:
    """DPM-Solver++(2S) (Lu et al. 2022) as an ancestral step. With an eta of 1 its midpoint is the target."""
    for sigma, target in pairwise(sigmas[:-1]):
        down, fresh = _ancestral(sigma, target, axis, eta)
        denoised = denoise(x, sigma)
        if down:
            middle = target if eta == 1 else axis.middle(sigma, down)
            denoised = denoise(_blend(x, denoised, middle / sigma), middle)
        x = _blend(x, denoised, down / sigma) + fresh * noise()
        yield x
    yield denoise(x, sigmas[-2])


def dpmpp_sde(
    denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 1
) -> Iterator[Latent]:
    """Both stages follow one Brownian path in sigma: the whole step's noise contains the first half's."""
    for sigma, target in pairwise(sigmas[:-1]):
        middle = math.sqrt(sigma * target)
        early, late = noise(), noise()
        down, fresh = _ancestral(sigma, middle, SIGMA, eta)
        probe = _blend(x, denoise(x, sigma), down / sigma) + fresh * early
        down, fresh = _ancestral(sigma, target, SIGMA, eta)
        share = (sigma - middle) / (sigma - target)
        x = _blend(x, denoise(probe, middle), down / sigma)
        x = _add(x, [fresh * math.sqrt(share), fresh * math.sqrt(1 - share)], [early, late])
        yield x
    yield denoise(x, sigmas[-2])


# A multistep rule maps the steps' lengths in log(sigma), this one first, to the share of x that is kept and a weight
# for each denoised latent, newest first. There are as many latents as lengths. Its second argument says how much faster
# than in the ODE old noise decays.
_Rule = Callable[[Sequence[float], float], tuple[float, list[float]]]


def _multistep(rule: _Rule, *, memory: int) -> Solver:
    def solver(
        denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis, eta: float = 0
    ) -> Iterator[Latent]:
        history: list[Latent] = []
        lengths: list[float] = []
        for sigma, target in pairwise(sigmas[:-1]):
            history = [denoise(x, sigma), *history][:memory]
            lengths = [math.log(sigma / target), *lengths][:memory]
            keep, weights = rule(lengths, 1 + eta)
            x = _add(keep * x, weights, history)
            if eta:  # the steps do not overlap, so independent draws are one Brownian path
                x = x + target * math.sqrt(-math.expm1(-2 * eta * lengths[0])) * noise()
            yield x
        yield denoise(x, sigmas[-2])

    return solver


def _second_order(h: Sequence[float], decay: float) -> tuple[float, list[float]]:
    """DPM-Solver++(2M)."""
    keep = math.exp(-decay * h[0])
    if len(h) == 1:
        return keep, [1 - keep]
    slope = (1 - keep) * h[0] / (2 * h[1])
    return keep, [1 - keep + slope, -slope]


def _third_order(h: Sequence[float], decay: float) -> tuple[float, list[float]]:
    keep = math.exp(-decay * h[0])
    if len(h) == 1:
        return keep, [1 - keep]
    phi2 = math.expm1(-decay * h[0]) / (decay * h[0]) + 1
    r0 = h[1] / h[0]
    if len(h) == 2:
        return keep, [1 - keep + phi2 / r0, -phi2 / r0]
    phi3 = phi2 / (decay * h[0]) - 0.5
    r1 = h[2] / h[0]
    bend = (phi2 * r0 - phi3) / (r0 + r1)
    newer, older = (phi2 + bend) / r0, bend / r1
    return keep, [1 - keep + newer, -newer - older, older]


def _unipc(h: Sequence[float], decay: float) -> tuple[float, list[float]]:
    """UniPC (Zhao et al. 2023), order 2, B(h) = e^h - 1.

    Its predictor is DPM-Solver++(2M). Its corrector changes the previous step's x by a sum of denoised latents, which
    is folded into this step's weights.
    """
    keep, weights = _second_order(h[:2], decay)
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


dpmpp_2m = _multistep(_second_order, memory=2)
dpmpp_2m_heun = _multistep(_third_order, memory=2)  # with two latents, that rule is the Heun form of the second order
dpmpp_3m = _multistep(_third_order, memory=3)
unipc = _multistep(_unipc, memory=3)


def _slope(x: Latent, denoised: Latent, sigma: float, axis: Axis) -> Latent:
    """The ODE's slope on the axis, times the level."""
    return axis.scale(sigma) * x - denoised


def _follow(x: Latent, slopes: Sequence[Latent], reaches: Sequence[float], path: Sequence[float], axis: Axis) -> Latent:
    """One step to `path[0]`, along each earlier slope for its reach. The rest of `path` holds the slopes' sigmas."""
    scale = axis.scale(path[0])
    weights = [reach / axis.level(sigma) / scale for reach, sigma in zip(reaches, path[1:], strict=True)]
    return _add(axis.scale(path[1]) / scale * x, weights, slopes)


def lms(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Adams-Bashforth of order 4: integrate the polynomial through the latest slopes. Two Gauss points are exact."""
    slopes: list[Latent] = []
    for step, sigma in enumerate(sigmas[:-1]):
        slopes = [_slope(x, denoise(x, sigma), sigma, axis), *slopes][:4]
        path = sigmas[step + 1 :: -1][:5]
        end, *known = map(axis.level, path)
        half = (end - known[0]) / 2
        points = [known[0] + half * (1 + side / math.sqrt(3)) for side in (-1, 1)]
        reaches = [
            half * sum(math.prod((at - other) / (own - other) for other in known if other != own) for at in points)
            for own in known
        ]
        x = _follow(x, slopes, reaches, path, axis)
        yield x


_ADAMS_BASHFORTH = {2: (3, -1), 3: (23, -16, 5), 4: (55, -59, 37, -9)}  # each is divided by its sum


def plms(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """PNDM (Liu et al. 2022): one step of Heun's rule, then Adams-Bashforth with the weights for even steps."""
    slopes: list[Latent] = []
    for step, (sigma, target) in enumerate(pairwise(sigmas)):
        denoised = denoise(x, sigma)
        slopes = [_slope(x, denoised, sigma, axis), *slopes][:4]
        if weights := _ADAMS_BASHFORTH.get(len(slopes)):
            length = (axis.level(target) - axis.level(sigma)) / sum(weights)
            x = _follow(x, slopes, [length * weight for weight in weights], sigmas[step + 1 :: -1][:5], axis)
        else:
            x = _heun(denoise, x, denoised, sigma, target, axis)
        yield x


def lcm(denoise: Denoise, x: Latent, sigmas: Sequence[float], noise: Noise, axis: Axis) -> Iterator[Latent]:
    """Consistency sampling (Luo et al. 2023): jump to the image, then add all of the next level's noise anew."""
    for sigma, target in pairwise(sigmas):
        x = denoise(x, sigma)
        if target:
            x = x + target * noise()
        yield x
