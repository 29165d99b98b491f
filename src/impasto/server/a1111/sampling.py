"""The fields of an A1111 request that say how its passes are sampled."""

from typing import Any

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.errors import RequestError
from impasto.families.base import Defaults
from impasto.sampling.samplers import Sampler, automatic_schedule, find_sampler
from impasto.sampling.schedules import find_schedule
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.options import A1111Options
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.model_index import ModelIndex

_A1111_STEPS = 50
# A1111 passes each of these fields only to some samplers. Impasto has only their neutral values.
_TUNED = {
    "s_churn": (0, ("euler", "heun", "dpm2")),
    "s_noise": (1, ("dpm2_a", "dpm++2s_a", "dpm++sde", "dpm++2m_sde", "dpm++2m_sde_heun", "dpm++3m_sde")),
}


def sampling_settings(
    body: Generation, options: A1111Options, checkpoint: Checkpoint, model_index: ModelIndex
) -> dict[str, Any]:
    """The request's keywords. What the body leaves out is A1111's default, unless the model needs its own."""
    usual, given = checkpoint.architecture.defaults(checkpoint.training), body.model_fields_set
    if body.A1111_DEFAULTS and usual == Defaults():
        usual = usual._replace(steps=_A1111_STEPS)
    name = body.sampler_name or (body.sampler_index if "sampler_index" in given else "")
    sampler = _sampler(body, name or usual.sampler, "sampler_name")
    settings = {
        **body.own_settings(model_index),
        "steps": body.given("steps", usual.steps),
        "cfg_scale": body.given("cfg_scale", None if sampler.cfgpp else usual.cfg_scale),  # CFG++ has its own range
        "seamless": body.given("seamless", body.given("tiling", options.tiling)),
        "sampler": sampler.name,
        "scheduler": _schedule(body.scheduler, sampler if name else None, checkpoint),
        "zero_terminal_snr": options.zero_terminal_snr,
        "noise_seed_delta": options.seed_delta,
    }
    if body.variation_strength is None and body.seed_enable_extras and body.subseed_strength:
        own_seed = body.given("variation_seed", body.subseed)
        settings |= {"variation_seed": own_seed, "variation_strength": body.subseed_strength}
    # Forge's clients send distilled_cfg_scale whatever the model, and Forge ignores it where it does not apply.
    if usual.guidance is not None and body.guidance is None:
        settings["guidance"] = body.given("distilled_cfg_scale", usual.guidance)
    samplers = [sampler]
    if body.is_hires:
        if body.hr_sampler_name not in ("", "Use same sampler"):
            samplers.append(_sampler(body, body.hr_sampler_name, "hr_sampler_name"))
            settings["hires_sampler"] = samplers[1].name
        own = body.scheduler if body.hr_scheduler in ("", "Use same scheduler") else body.hr_scheduler
        if samplers[1:] or own != body.scheduler:
            settings["hires_scheduler"] = _schedule(own, samplers[-1], checkpoint) or usual.scheduler
    if noisy := next((each for each in samplers if each.eta is not None), None):
        eta = body.given("eta", options.eta_ddim if noisy.name.startswith("ddim") else options.eta_ancestral)
        settings["eta"] = None if eta == noisy.eta else eta
    return settings


def _sampler(body: Generation, name: str, field: str) -> Sampler:
    try:
        sampler = find_sampler(name)
    except RequestError as error:
        raise RefusedError(404, str(error), field=field) from None
    for tuned, (neutral, samplers) in _TUNED.items():
        if sampler.name in samplers and (value := getattr(body, tuned)) != neutral:
            raise unsupported(tuned, value, f"Leave it out, or send {neutral}.")
    return sampler


def _schedule(name: str, sampler: Sampler | None, checkpoint: Checkpoint) -> str | None:
    """None leaves the schedule to the model. A1111's automatic choices do not suit flow models, which it lacks."""
    if name.lower() not in ("", "automatic"):
        return find_schedule(name)
    if sampler is None:
        return None
    return sampler.scheduler if checkpoint.training.prediction == "flow" else automatic_schedule(sampler)
