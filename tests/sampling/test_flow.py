import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.kdiffusion import kdiffusion_sampling

from impasto.sampling.levels import FlowLevels
from impasto.sampling.prediction import scalings
from impasto.sampling.samplers import SAMPLERS, find_sampler
from impasto.sampling.schedules import SCHEDULES, schedule

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in diffusers

PICTURE, NOISE = torch.randn(2, 4, 50, generator=torch.Generator().manual_seed(0))


def velocity(z, t):
    return 0.5 * z + torch.sin(z.roll(1, -1) + t / 300)


def sample(name, levels, sigmas, x, network=velocity, noise=None):
    def denoise(x, sigma):
        c_in, c_skip, c_out = scalings("flow", sigma)
        return c_skip * x + c_out * network(c_in * x, levels.timestep(sigma))

    *_, result = find_sampler(name)(denoise, x, sigmas, noise, levels.axis)
    return result


@pytest.mark.parametrize("shift", [1, 3, 9.9])
@pytest.mark.parametrize(("steps", "skipped"), [(1, 0), (4, 0), (28, 0), (28, 9)])
def test_euler_agrees_with_diffusers_from_noise_and_from_a_picture(shift, steps, skipped):
    from diffusers import FlowMatchEulerDiscreteScheduler

    oracle = FlowMatchEulerDiscreteScheduler(shift=shift)
    oracle.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
    oracle.set_begin_index(skipped)
    expected = oracle.scale_noise(PICTURE, oracle.timesteps[skipped : skipped + 1], NOISE)
    for t in oracle.timesteps[skipped:]:
        expected = oracle.step(velocity(expected, float(t)), t, expected).prev_sample

    levels = FlowLevels(shift)
    sigmas = schedule("simple", levels, steps)
    assert levels.timestep(sigmas[0]) == 1000
    assert [levels.timestep(sigma) for sigma in sigmas[:-1]] == pytest.approx(oracle.timesteps.tolist(), rel=1e-6)
    result = sample("euler", levels, sigmas[skipped:], PICTURE + sigmas[skipped] * NOISE)
    assert result.dtype == torch.float32
    assert torch.dist(result, expected) < 1e-6 * expected.norm()


@pytest.mark.parametrize(("name", "oracle"), [("heun", "sample_heun"), ("dpm2", "sample_dpm_2")])
def test_second_order_rules_agree_with_k_diffusion_run_on_s(name, oracle):
    """This is how ComfyUI runs them on a flow model."""
    levels = FlowLevels(3)
    sigmas = schedule("simple", levels, 6)
    shares = torch.tensor([levels.timestep(sigma) / 1000 for sigma in sigmas])
    run = getattr(kdiffusion_sampling(), oracle)
    expected = run(lambda z, s: z - s[0] * velocity(z, 1000 * s[0]), NOISE, shares, disable=True)
    np.testing.assert_allclose(sample(name, levels, sigmas, sigmas[0] * NOISE), expected, atol=1e-5)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)
@pytest.mark.parametrize("scheduler", SCHEDULES)
def test_every_sampler_and_schedule_draws_from_the_models_distribution(sampler, scheduler):
    """The network is the exact one for pictures that are normal with a mean of 2 and a deviation of 1."""

    def exact(z, t):
        s = t / 1000
        picture = 2 + (1 - s) / ((1 - s) ** 2 + s**2) * (z - 2 * (1 - s))
        return (z - picture) / s

    rng, levels = np.random.default_rng(0), FlowLevels(2)
    sigmas = schedule(scheduler, levels, 40, discard_penultimate=sampler.discard_penultimate)
    assert all(math.isfinite(a) and a > b for a, b in pairwise(sigmas))

    def noise():
        return rng.standard_normal(4000, np.float32)

    result = sample(sampler.name, levels, sigmas, sampler.initial_scale(scheduler, sigmas[0]) * noise(), exact, noise)
    assert result.dtype == np.float32
    assert result.mean() == pytest.approx(2, abs=0.1)
    # LCM expects a consistency model. With this one, which gives the mean, it halves the variance.
    assert result.std() == pytest.approx(0.5**0.5 if sampler.name == "lcm" else 1, abs=0.2)
