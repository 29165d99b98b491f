"""The samplers by name, ours and A1111's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from impasto.errors import RequestError
from impasto.sampling import solvers
from impasto.sampling.axes import SIGMA, Axis
from impasto.sampling.solvers import Denoise, Latent, Noise, Pull, Solver


@dataclass(frozen=True)
class Sampler:
    name: str
    label: str  # A1111's
    run: Solver
    aliases: tuple[str, ...] = ()
    scheduler: str | None = None  # the schedule that the name implies
    # The jump to the lowest sigma is long in log(sigma), and these rules overshoot on it. A1111 skips it too.
    discard_penultimate: bool = False
    variance_preserving: bool = False  # published for latents of unit variance
    eta: float | None = None  # how much new noise each step adds, for the rules that have that choice
    takes_seed_delta: bool = False  # whether A1111 draws its new noise from the image's generator
    cfgpp: float | None = None  # for a CFG++ rule: what the guidance scale is multiplied by

    def __call__(
        self,
        denoise: Denoise,
        x: Latent,
        sigmas: Sequence[float],
        noise: Noise,
        axis: Axis = SIGMA,
        pull: Pull = lambda: 0.0,
    ) -> Iterator[Latent]:
        run = partial(self.run, pull=pull) if self.cfgpp else self.run
        return run(denoise, x, sigmas, noise, axis, *([] if self.eta is None else [self.eta]))

    def initial_scale(self, scheduler: str, sigma: float) -> float:
        """What standard normal noise is multiplied by to start from nothing at `sigma`, as in diffusers."""
        return math.hypot(sigma, 1) if self.variance_preserving or scheduler == "leading" else sigma


CFGPP_PER_CFG = 1 / 12.5  # CFG++ at a scale of 1 guides about as strongly as plain guidance at 12.5
_ancestral, _sde = partial(Sampler, eta=1, takes_seed_delta=True), partial(Sampler, eta=1)

SAMPLERS = (
    Sampler("euler", "Euler", solvers.euler, ("k_euler",)),
    _ancestral("euler_a", "Euler a", solvers.euler_ancestral, ("k_euler_a", "k_euler_ancestral", "euler_ancestral")),
    Sampler("heun", "Heun", solvers.heun, ("k_heun",)),
    Sampler("lms", "LMS", solvers.lms, ("k_lms",)),
    Sampler("dpm2", "DPM2", solvers.dpm2, ("k_dpm_2",), discard_penultimate=True),
    _ancestral("dpm2_a", "DPM2 a", solvers.dpm2_ancestral, ("k_dpm_2_a", "dpm_2_ancestral"), discard_penultimate=True),
    _ancestral("dpm++2s_a", "DPM++ 2S a", solvers.dpmpp_2s_ancestral, ("k_dpmpp_2s_a", "dpmpp_2s_ancestral")),
    Sampler("dpm++2m", "DPM++ 2M", solvers.dpmpp_2m, ("k_dpmpp_2m",)),
    _sde("dpm++sde", "DPM++ SDE", solvers.dpmpp_sde, ("k_dpmpp_sde",)),
    _sde("dpm++2m_sde", "DPM++ 2M SDE", solvers.dpmpp_2m, ("k_dpmpp_2m_sde",)),
    _sde("dpm++2m_sde_heun", "DPM++ 2M SDE Heun", solvers.dpmpp_2m_heun, ("k_dpmpp_2m_sde_heun",)),
    _sde("dpm++3m_sde", "DPM++ 3M SDE", solvers.dpmpp_3m, ("k_dpmpp_3m_sde",), discard_penultimate=True),
    Sampler("restart", "Restart", solvers.restart, takes_seed_delta=True),
    Sampler("unipc", "UniPC", solvers.unipc, variance_preserving=True),
    _ancestral("ddim", "DDIM", solvers.euler_ancestral, eta=0, variance_preserving=True),
    Sampler("plms", "PLMS", solvers.plms, variance_preserving=True),
    Sampler("lcm", "LCM", solvers.lcm, ("k_lcm",), scheduler="lcm", variance_preserving=True, takes_seed_delta=True),
    Sampler("euler_cfg++", "Euler CFG++", solvers.euler_cfgpp, cfgpp=1),
    _ancestral("euler_a_cfg++", "Euler a CFG++", solvers.euler_cfgpp, ("euler_ancestral_cfg_pp",), cfgpp=1),
    _ancestral("dpm++2s_a_cfg++", "DPM++ 2S a CFG++", solvers.dpmpp_2s_cfgpp, ("dpmpp_2s_ancestral_cfg_pp",), cfgpp=1),
    Sampler("dpm++2m_cfg++", "DPM++ 2M CFG++", solvers.dpmpp_2m_cfgpp, cfgpp=1),
    _ancestral("ddim_cfg++", "DDIM CFG++", solvers.euler_cfgpp, eta=0, variance_preserving=True, cfgpp=CFGPP_PER_CFG),
)

# What A1111's "Automatic" schedule is for these samplers. The others take the model's.
AUTOMATIC_SCHEDULES = {
    **dict.fromkeys(("dpm2", "dpm2_a", "dpm++2s_a", "dpm++2m", "dpm++sde", "restart"), "karras"),
    **dict.fromkeys(("dpm++2m_sde", "dpm++2m_sde_heun", "dpm++3m_sde"), "exponential"),
}

# A1111 used to name the schedule in the sampler: "DPM++ 2M Karras", or k_dpmpp_2m_ka.
_SCHEDULE_SUFFIXES = {
    "karras": "karras",
    "ka": "karras",
    "exponential": "exponential",
    "exp": "exponential",
    "sgmuniform": "sgm_uniform",
}


def _plain(name: str) -> str:
    return name.lower().replace("++", "pp").replace("_", "").replace(" ", "")


def find_sampler(name: str) -> Sampler:
    """Accepts our names and A1111's labels and aliases. Case, spaces and underscores do not matter."""
    wanted = _plain(name)
    for sampler in SAMPLERS:
        for known in map(_plain, (sampler.name, sampler.label, *sampler.aliases)):
            if wanted == known:
                return sampler
            if wanted.startswith(known) and (scheduler := _SCHEDULE_SUFFIXES.get(wanted[len(known) :])):
                return replace(sampler, scheduler=scheduler)
    raise RequestError(f"Unknown sampler {name[:60]!r}. Choose from {', '.join(known.name for known in SAMPLERS)}.")


def automatic_schedule(sampler: Sampler) -> str | None:
    """What A1111's "Automatic" schedule means for a sampler. None stands for the model's own."""
    return sampler.scheduler or AUTOMATIC_SCHEDULES.get(sampler.name)


def evaluations(sampler: Solver, sigmas: Sequence[float], axis: Axis = SIGMA) -> list[tuple[int, float]]:
    """The step and the sigma of every call that the sampler will make to the model, in order."""
    seen, step = [], 0

    def record(x: float, sigma: float) -> float:
        seen.append((step, sigma))
        return 0.0

    for _ in sampler(record, 0.0, sigmas, lambda: 0.0, axis):
        step += 1
    return seen
