import math
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from support.kdiffusion import kdiffusion_sampling

from impasto.errors import RequestError
from impasto.sampling.levels import BetaLevels
from impasto.sampling.prediction import scalings
from impasto.sampling.samplers import SAMPLERS, evaluations, find_sampler
from impasto.sampling.schedules import SCHEDULES, schedule

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in diffusers

LEVELS = BetaLevels()
SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
SHAPE = (2, 4, 5, 3)
K_DIFFUSION = {
    "euler": "sample_euler",
    "heun": "sample_heun",
    "dpm2": "sample_dpm_2",
    "lms": "sample_lms",
    "dpm2_a": "sample_dpm_2_ancestral",
    "dpm++2m_sde_heun": "sample_dpmpp_2m_sde",
    "dpm++2m": "sample_dpmpp_2m",
    "euler_a": "sample_euler_ancestral",
    "dpm++2s_a": "sample_dpmpp_2s_ancestral",
    "dpm++sde": "sample_dpmpp_sde",
    "dpm++2m_sde": "sample_dpmpp_2m_sde",
    "dpm++3m_sde": "sample_dpmpp_3m_sde",
}
STOCHASTIC = {"euler_a", "dpm2_a", "dpm++2s_a", "dpm++sde", "dpm++2m_sde", "dpm++2m_sde_heun", "dpm++3m_sde", "lcm"}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)


def denoise(x, sigma):
    """Non-linear and coupled across elements, so that no two update rules agree by accident."""
    return x / (1 + sigma**2) + torch.sin(x.roll(1, -1) / math.hypot(sigma, 1) + math.log(sigma)) * sigma / (1 + sigma)


def draws(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.randn(SHAPE, generator=generator, dtype=dtype)


def brownian_path(noise):
    """k-diffusion's noise_sampler for a path that is extended by one draw whenever a lower sigma is asked for."""
    path = {}

    def increment(start, end):
        start, end = float(start), float(end)
        if not path:
            path[start] = 0.0
        lowest = min(path)
        path[end] = path[lowest] + math.sqrt(lowest - end) * noise()
        origin = min(path, key=lambda known: abs(known - start))
        return (path[end] - path[origin]) / math.sqrt(start - end)

    return increment


@pytest.mark.parametrize(
    ("name", "eta"), [(name, eta) for name in K_DIFFUSION for eta in ([1, 0, 0.67] if name in STOCHASTIC else [None])]
)
@pytest.mark.parametrize(
    ("scheduler", "steps"), [("normal", 2), ("ays", 3), ("karras", 4), ("normal", 20), ("karras", 20)]
)
def test_agrees_with_k_diffusion(name, eta, scheduler, steps):
    sigmas = schedule(scheduler, LEVELS, steps)
    x = sigmas[0] * draws(0)()
    asked = []

    def model(x, sigma):
        asked.append(float(sigma[0]))
        return denoise(x, asked[-1])

    options = {"noise_sampler": brownian_path(draws(1)), "eta": eta} if name in STOCHASTIC else {}
    options |= {"solver_type": "heun"} if name.endswith("sde_heun") else {}
    oracle = getattr(kdiffusion_sampling(), K_DIFFUSION[name])
    expected = oracle(model, x, torch.tensor(sigmas, dtype=torch.float64), disable=True, **options)

    sampler = replace(find_sampler(name), eta=eta)
    *_, result = sampler(denoise, x, sigmas, draws(1))
    np.testing.assert_allclose(result, expected, atol=1e-8)
    assert [sigma for _, sigma in evaluations(sampler, sigmas)] == pytest.approx(asked)


@pytest.mark.parametrize("name", ["dpm++sde", "dpm++2m_sde", "dpm++3m_sde"])
def test_sde_noise_has_the_variance_of_a_brownian_tree(name):
    """Independent draws for dpm++sde's two stages would be off by far more than the tolerance."""
    sigmas = [3.0, 1.5, 0.7, 0.3, 0.0]
    x = torch.zeros(1, 200_000, dtype=torch.float64)
    k = kdiffusion_sampling()
    tree = k.BrownianTreeNoiseSampler(x, 0.1, 4.0, seed=0)
    oracle = getattr(k, K_DIFFUSION[name])
    expected = oracle(lambda x, s: x / (1 + s**2), x, torch.tensor(sigmas), disable=True, noise_sampler=tree)
    rng = np.random.default_rng(0)
    *_, result = find_sampler(name)(lambda x, s: x / (1 + s**2), 0.0, sigmas, lambda: rng.normal(size=200_000))
    assert result.var() == pytest.approx(float(expected.var()), rel=0.02)


@pytest.mark.parametrize(("steps", "main", "again", "times"), [(19, 19, 0, 0), (20, 11, 9, 1), (40, 20, 10, 2)])
def test_restart_is_heuns_rule_over_a1111s_plan(steps, main, again, times):
    k, sigmas, noise = kdiffusion_sampling(), schedule("karras", LEVELS, steps), draws(1)

    def heun(x, sigmas):
        return k.sample_heun(lambda x, sigma: denoise(x, float(sigma[0])), x, sigmas.double(), disable=True)

    plan = k.get_sigmas_karras(main, sigmas[-2], sigmas[0])
    high, low = ((plan - wanted).abs().argmin() for wanted in (2, 0.1))
    expected = heun(x := sigmas[0] * draws(0)(), plan[: low + 1])
    for _ in range(times):
        expected = expected + (plan[high] ** 2 - plan[low] ** 2).sqrt() * noise()
        expected = heun(expected, k.get_sigmas_karras(again + 1, plan[low], plan[high])[:-1])
    results = list(find_sampler("Restart")(denoise, x, sigmas, draws(1)))
    assert len(results) == steps
    np.testing.assert_allclose(results[-1], heun(expected, plan[low:]), atol=1e-4)


DIFFUSERS = [
    ("euler", "leading", "EulerDiscreteScheduler", {"timestep_spacing": "leading"}),
    ("euler", "trailing", "EulerDiscreteScheduler", {"timestep_spacing": "trailing"}),
    ("euler_a", "trailing", "EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}),
    ("ddim", "leading", "DDIMScheduler", {"clip_sample": False, "set_alpha_to_one": True}),
    ("unipc", "trailing", "UniPCMultistepScheduler", {"timestep_spacing": "trailing"}),
    ("dpm++2m", "trailing", "DPMSolverMultistepScheduler", {"timestep_spacing": "trailing"}),
    ("plms", "leading", "PNDMScheduler", {"skip_prk_steps": True, "set_alpha_to_one": True}),
    ("lcm", "lcm", "LCMScheduler", {}),
]


@pytest.mark.parametrize(("name", "scheduler", "oracle_name", "options"), DIFFUSERS)
@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize("steps", [1, 2, 4, 10, 50])
def test_whole_loop_agrees_with_diffusers(name, scheduler, oracle_name, options, prediction, steps):
    import diffusers

    if (name, prediction) == ("plms", "v"):
        pytest.skip("diffusers extrapolates v itself, where A1111 and Impasto extrapolate the noise")

    def network(x, t):
        sigma = LEVELS.sigma(t)
        noise = x * sigma / math.hypot(sigma, 1) if prediction == "eps" else 0
        return noise + 0.3 * torch.sin(x.roll(1, -1) + t / 200) / math.hypot(sigma, 1)

    kind = {"eps": "epsilon", "v": "v_prediction"}[prediction]
    oracle = getattr(diffusers, oracle_name)(**SD, **options, prediction_type=kind)
    oracle.set_timesteps(steps)
    start = draws(0, torch.float32)()
    expected = start * oracle.init_noise_sigma
    extra = {"generator": torch.Generator().manual_seed(1)} if name in STOCHASTIC else {}
    for t in oracle.timesteps:
        output = network(oracle.scale_model_input(expected, t), float(t))
        expected = oracle.step(output, t, expected, **extra).prev_sample

    def denoise_by_network(x, sigma):
        c_in, c_skip, c_out = scalings(prediction, sigma)
        return c_skip * x + c_out * network(c_in * x, LEVELS.timestep(sigma))

    sampler, sigmas = find_sampler(name), schedule(scheduler, LEVELS, steps)
    # diffusers runs DPM++ 2M on latents of unit variance; we start it as k-diffusion does.
    scale = math.hypot(sigmas[0], 1) if name == "dpm++2m" else sampler.initial_scale(scheduler, sigmas[0])
    *_, result = sampler(denoise_by_network, scale * start, sigmas, draws(1, torch.float32))
    assert torch.dist(result, expected) < 1e-4 * expected.norm()


class Opaque:
    """Allows only what a sampler may do to a tensor on a device, and counts it."""

    __array_ufunc__ = None

    def __init__(self, log):
        self.log = log

    def __add__(self, other):
        assert type(other) is Opaque
        self.log.append("add")
        return Opaque(self.log)

    __sub__ = __add__

    def __rmul__(self, factor):
        assert type(factor) is float
        assert math.isfinite(factor)
        self.log.append("scale")
        return Opaque(self.log)

    def _refuse(self, *_):
        raise AssertionError("a sampler read a latent or changed it in place")

    __iadd__ = __isub__ = __imul__ = __bool__ = _refuse


@every_sampler
@pytest.mark.parametrize(("scheduler", "steps"), list(zip(SCHEDULES, cycle([1, 2, 3, 30]))))
def test_yields_once_a_step_with_few_plain_operations(sampler, scheduler, steps):
    log, asked = [], []

    def model(x, sigma):
        asked.append(sigma)
        return Opaque(log)

    sigmas = schedule(scheduler, BetaLevels(zero_terminal_snr=True), steps)
    assert len(list(sampler(model, Opaque(log), sigmas, lambda: Opaque(log), pull=lambda: Opaque(log)))) == steps
    most = {"euler": 3, "dpm++2m": 5, "dpm2_a": 10, "dpm++sde": 12, "dpm++2s_a_cfg++": 12}
    assert len(log) <= most.get(sampler.name, 9) * (steps - 1) + (
        3 * steps + 2 if sampler.name in ("lms", "plms") else 0  # their last step is like the others
    )
    assert [sigma for _, sigma in evaluations(sampler, sigmas)] == asked
    assert {type(sigma) for sigma in asked} == {float}


@every_sampler
def test_keeps_float32_and_waits_between_steps(sampler):
    x = np.ones(3, np.float32)
    asked = []
    steps = sampler(lambda x, sigma: asked.append(sigma) or 0.5 * x, x, [8.0, 4.0, 2.0, 1.0, 0.0], lambda: x)
    next(steps)
    assert min(asked) >= 4.0
    assert {step.dtype for step in steps} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("written", "name", "scheduler"),
    [
        ("Euler a", "euler_a", None),
        ("K_EULER_A", "euler_a", None),
        ("k_dpm_2", "dpm2", None),
        ("DPM++ 2M Karras", "dpm++2m", "karras"),
        ("k_dpmpp_2s_a_ka", "dpm++2s_a", "karras"),
        ("dpmpp_2m_sde", "dpm++2m_sde", None),
        ("DPM++ 3M SDE Exponential", "dpm++3m_sde", "exponential"),
        ("DPM2 a Karras", "dpm2_a", "karras"),
        ("k_lms_ka", "lms", "karras"),
        ("uni_pc", "unipc", None),
        ("LCM", "lcm", "lcm"),
    ],
)
def test_finds_a1111_names(written, name, scheduler):
    found = find_sampler(written)
    assert (found.name, found.scheduler) == (name, scheduler)


@every_sampler
def test_no_name_hides_another(sampler):
    assert {find_sampler(name) for name in (sampler.name, sampler.label, *sampler.aliases)} == {sampler}


@pytest.mark.parametrize("name", ["", "Karras", "DPM adaptive", "Heun CFG++", "Euler b Karras"])
def test_unknown_name_lists_the_valid_ones(name):
    with pytest.raises(RequestError, match=r"Unknown sampler.*euler_a.*lcm"):
        find_sampler(name)


def test_unknown_prediction_is_refused():
    with pytest.raises(RequestError, match="eps, v, x0 or flow"):
        scalings("sample", 1.0)
