import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kdiffusion import kdiffusion_sampling
from support.shared import shared_file

from impasto.errors import ModelError, RequestError
from impasto.sampling.levels import ALIGNED_SD, ALIGNED_SDXL, BetaLevels
from impasto.sampling.schedules import SCHEDULES, find_schedule, schedule, schedule_label

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in diffusers

LEVELS = BetaLevels()
SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
BETA_SCHEDULES = ["scaled_linear", "linear", "squaredcos_cap_v2"]


@pytest.fixture
def vectors():
    return json.loads(shared_file("vectors", "sigmas.json").read_text(encoding="utf-8"))


def test_training_sigmas_match_the_published_ones(vectors):
    for t, sigma in vectors["computed_float64"]["sigma"].items():
        assert LEVELS.sigma(int(t)) == pytest.approx(sigma, rel=1e-10)
    published = vectors["published"]
    assert (LEVELS.sigma_min, LEVELS.sigma_max) == pytest.approx((published["sigma_min"], published["sigma_max"]))
    assert BetaLevels(zero_terminal_snr=True).sigma_max == pytest.approx(published["ztsnr"]["sigma_max"])


@pytest.mark.parametrize(
    "case",
    ["linspace_15", "linspace_20", "leading_20", "trailing_1", "trailing_20", "karras_20", "exponential_20", "lcm_8"],
)
def test_schedules_match_the_vectors(vectors, case):
    name, steps = case.split("_")
    expected = vectors["computed_diffusers"]["cases"][case]
    sigmas = schedule(name, LEVELS, int(steps))
    assert [LEVELS.timestep(sigma) for sigma in sigmas[:-1]] == pytest.approx(expected["timesteps"], abs=2e-3)
    if "sigmas" in expected:
        assert sigmas == pytest.approx(expected["sigmas"], rel=1e-4)


@pytest.mark.parametrize(("family", "xl"), [("sd1", False), ("sdxl", True)])
def test_ays_follows_the_published_table(vectors, family, xl):
    table = vectors["published"]["ays_10_steps"][family]
    levels = BetaLevels(aligned=ALIGNED_SDXL if xl else ALIGNED_SD)
    assert schedule("ays", levels, 10) == pytest.approx([*table[:-1], 0])
    assert schedule("ays", levels, 20)[1::2] == pytest.approx([(a * b) ** 0.5 for a, b in pairwise(table)])


@pytest.mark.parametrize("beta_schedule", BETA_SCHEDULES)
@pytest.mark.parametrize("zero_terminal_snr", [False, True])
def test_training_sigmas_match_diffusers(beta_schedule, zero_terminal_snr):
    from diffusers import DDIMScheduler

    oracle = DDIMScheduler(**{**SD, "beta_schedule": beta_schedule}, rescale_betas_zero_snr=zero_terminal_snr)
    alpha_bar = oracle.alphas_cumprod.double().numpy()[: 999 if zero_terminal_snr else 1000]
    levels = BetaLevels(beta_schedule=beta_schedule, zero_terminal_snr=zero_terminal_snr)
    ours = [levels.sigma(t) for t in range(len(alpha_bar))]
    np.testing.assert_allclose(ours, np.sqrt((1 - alpha_bar) / alpha_bar), rtol=1e-3, atol=1e-5)  # theirs is float32


@pytest.mark.parametrize("name", ["leading", "trailing", "lcm"])
def test_whole_timesteps_match_diffusers_at_every_step_count(name):
    from diffusers import EulerDiscreteScheduler, LCMScheduler

    oracle = LCMScheduler() if name == "lcm" else EulerDiscreteScheduler(timestep_spacing=name, steps_offset=1)
    for steps in range(1, 51 if name == "lcm" else 151):
        oracle.set_timesteps(steps)
        ours = [LEVELS.timestep(sigma) for sigma in schedule(name, LEVELS, steps)[:-1]]
        assert ours == pytest.approx(oracle.timesteps[:steps].tolist(), abs=1e-6)


@pytest.mark.parametrize("name", ["karras", "exponential"])
@pytest.mark.parametrize("steps", [1, 2, 25])
def test_matches_k_diffusion(name, steps):
    expected = getattr(kdiffusion_sampling(), f"get_sigmas_{name}")(steps, LEVELS.sigma_min, LEVELS.sigma_max)
    assert schedule(name, LEVELS, steps) == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 7, 30])
def test_simple_beta_and_kl_optimal_follow_a1111s_formulas(steps):
    from scipy.stats import beta

    low, high = LEVELS.sigma_min, LEVELS.sigma_max
    shares = np.arange(steps) / steps
    for name, sigmas in {
        "Simple": [LEVELS.sigma(999 - int(step * 1000 / steps)) for step in range(steps)],
        "Beta": low + (high - low) * beta.ppf(np.linspace(1, 0, steps), 0.6, 0.6),
        "KL Optimal": np.tan(shares * np.arctan(low) + (1 - shares) * np.arctan(high)),
    }.items():
        assert schedule(name, LEVELS, steps) == pytest.approx([*sigmas, 0], rel=1e-6), name


def test_sgm_uniform_stops_one_interval_short_of_zero():
    timesteps = [LEVELS.timestep(sigma) for sigma in schedule("sgm_uniform", LEVELS, 3)]
    assert timesteps == pytest.approx([999, 666, 333, 0])


def test_discarding_the_penultimate_sigma_keeps_the_step_count():
    longer = schedule("karras", LEVELS, 6)
    assert schedule("karras", LEVELS, 5, discard_penultimate=True) == [*longer[:5], 0.0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(SCHEDULES), st.sampled_from(BETA_SCHEDULES), st.booleans(), st.integers(1, 999))
def test_sigmas_fall_strictly_to_zero(name, beta_schedule, zero_terminal_snr, steps):
    steps = steps % 50 + 1 if name == "lcm" else steps
    sigmas = schedule(name, BetaLevels(beta_schedule=beta_schedule, zero_terminal_snr=zero_terminal_snr), steps)
    assert len(sigmas) == steps + 1
    assert sigmas[-1] == 0
    assert all(type(a) is float and a > b for a, b in pairwise(sigmas))


def test_timestep_inverts_sigma_and_clamps():
    for t in (0, 0.25, 500.5, 999):
        assert LEVELS.timestep(LEVELS.sigma(t)) == pytest.approx(t, abs=1e-9)
    assert [LEVELS.timestep(sigma) for sigma in (0, 1e-3, 100)] == [0, 0, 999]


def test_labels_go_both_ways():
    assert [find_schedule(schedule_label(name)) for name in SCHEDULES] == list(SCHEDULES)
    assert (schedule_label("ays"), find_schedule("UNIFORM")) == ("Align Your Steps", "normal")


@pytest.mark.parametrize(
    ("name", "steps", "message"),
    [
        ("gamma", 20, "Choose from normal"),
        ("normal", 0, "1 to 999"),
        ("ays", 10**9, "1 to 999"),
        ("lcm", 51, "most 50"),
    ],
)
def test_bad_requests_are_refused(name, steps, message):
    with pytest.raises(RequestError, match=message):
        schedule(name, LEVELS, steps)


@pytest.mark.parametrize(
    "config",
    [{"beta_schedule": "sigmoid"}, {"beta_start": 0}, {"beta_end": 0.999999}, {"train_steps": 10**9}],
    ids=str,
)
def test_bad_model_configs_are_refused(config):
    with pytest.raises(ModelError):
        BetaLevels(**{"train_steps": 5000, **config})
