"""The settings of a request that say how each pass is solved: its sampler, its schedule and its noise."""

from dataclasses import dataclass, replace

from impasto.errors import RequestError
from impasto.pipeline.checks import real, whole
from impasto.pipeline.model import Model
from impasto.pipeline.request import MAX_ETA, MAX_SEED_DELTA, SHIFTS, Request
from impasto.sampling.levels import BetaLevels, FlowLevels, NoiseLevels
from impasto.sampling.samplers import Sampler, find_sampler
from impasto.sampling.schedules import find_schedule


@dataclass(frozen=True)
class Solving:
    samplers: tuple[Sampler, ...]  # each pass's, with the request's eta
    schedulers: tuple[str, ...]
    shift: float | None  # in place of a flow model's own
    zero_terminal_snr: bool  # whether it is asked for; a model may have it anyway
    seed_delta: int  # 0 unless a sampler takes it

    @property
    def eta(self) -> float | None:
        """The request's eta, if it changes a sampler."""
        return next((each.eta for each in self.samplers if each.eta != find_sampler(each.name).eta), None)

    def noise_levels(self, model: Model, size: tuple[int, int], steps: int) -> NoiseLevels:
        levels = model.architecture.noise_levels(model.training, size, steps)
        if self.shift is not None and isinstance(levels, FlowLevels):
            return replace(levels, shift=self.shift, terminal=0.0)
        if self.zero_terminal_snr and isinstance(levels, BetaLevels):
            return replace(levels, zero_terminal_snr=True)
        return levels


def settle_solving(request: Request, model: Model) -> tuple[Solving, list[str]]:
    usual = model.architecture.defaults(model.training)
    samplers = [find_sampler(request.sampler or usual.sampler)]
    schedulers = [find_schedule(request.scheduler or samplers[0].scheduler or usual.scheduler)]
    if request.hires_scale is not None:
        own = find_sampler(request.hires_sampler) if request.hires_sampler else None
        samplers.append(own or samplers[0])
        schedulers.append(find_schedule(request.hires_scheduler or (own and own.scheduler) or schedulers[0]))
    elif request.hires_sampler or request.hires_scheduler:
        raise RequestError(
            "A hires sampler or scheduler was given without a hires scale. Add one, such as --hires-scale 2."
        )
    notes = []
    if request.eta is not None:
        eta = real("eta", request.eta, 0, MAX_ETA, default=1)
        samplers = [each if each.eta is None else replace(each, eta=eta) for each in samplers]
        if all(each.eta is None for each in samplers):
            notes.append(f"Eta has no effect on {samplers[0].name}.")
    delta = whole("noise seed delta", request.noise_seed_delta, -MAX_SEED_DELTA, MAX_SEED_DELTA, default=0)
    delta *= any(each.takes_seed_delta and each.eta != 0 for each in samplers)
    return Solving(tuple(samplers), tuple(schedulers), _shift(request, model), _zero_snr(request), delta), notes


def _shift(request: Request, model: Model) -> float | None:
    if request.shift is None:
        return None
    if model.training.prediction != "flow":
        raise RequestError(
            "A shift is only for flow models, and this is not one. Drop --shift, or add --prediction flow if the model "
            "was trained that way."
        )
    return real("shift", request.shift, *SHIFTS, default=1)


def _zero_snr(request: Request) -> bool:
    if request.zero_terminal_snr not in (None, False, True):
        raise RequestError("The setting zero_terminal_snr must be True or False.")
    return bool(request.zero_terminal_snr)
