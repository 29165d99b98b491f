"""The settings of a request that say how each pass is solved: its sampler, its schedule and its noise."""

import math
from dataclasses import dataclass, replace

from impasto.errors import RequestError
from impasto.pipeline.checks import real, switch, whole
from impasto.pipeline.model import Model
from impasto.pipeline.request import MAX_ETA, MAX_SEED_DELTA, MAX_STEPS, SHIFTS, Request
from impasto.sampling.levels import BetaLevels, FlowLevels, NoiseLevels
from impasto.sampling.samplers import Sampler, find_sampler
from impasto.sampling.schedules import find_schedule

_HIRES_REDRAW, _GENTLE_REDRAW = (0.7, 3.0), (0.4, 1.2)  # a strength, and about the sigma that it means to SD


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
            return FlowLevels(self.shift)
        if self.zero_terminal_snr and isinstance(levels, BetaLevels):
            return replace(levels, zero_terminal_snr=True)
        return levels

    def redrawing_levels(self, model: Model, size: tuple[int, int], steps: int) -> NoiseLevels:
        """The levels of a hires pass. A flow model's shift grows with the size until little of the first picture is
        left at any strength, so it stops at that of the native size, which ComfyUI and Forge use at every size.
        """
        native = (model.training.native_size,) * 2
        return self.noise_levels(model, min(size, native, key=math.prod), steps)

    def redrawing_strength(self, model: Model, size: tuple[int, int], steps: int, *, gentle: bool) -> float:
        """The default strength of hires fix or, if `gentle`, of redrawing a picture that should stay recognisable.

        A flow model gets the strength at which it starts with as much noise as SD does.
        """
        strength, sigma = _GENTLE_REDRAW if gentle else _HIRES_REDRAW
        if isinstance(levels := self.redrawing_levels(model, size, steps), FlowLevels):
            return max(min(strength, round(levels.share(sigma), 2)), min(1, steps / (MAX_STEPS - 2)), 0.01)
        return strength


def settle_solving(request: Request, model: Model) -> tuple[Solving, list[str]]:
    usual = model.architecture.defaults(model.training)
    samplers = [find_sampler(request.sampler or usual.sampler)]
    schedulers = [find_schedule(request.scheduler or samplers[0].scheduler or usual.scheduler)]
    if request.is_hires:
        own = find_sampler(request.hires_sampler) if request.hires_sampler else None
        samplers.append(own or samplers[0])
        schedulers.append(find_schedule(request.hires_scheduler or (own and own.scheduler) or schedulers[0]))
    if samplers[0].cfgpp != samplers[-1].cfgpp:
        raise RequestError(
            f"{samplers[0].name} and {samplers[-1].name} read the guidance scale differently. Choose others."
        )
    notes = []
    if request.eta is not None:
        eta = real("eta", request.eta, 0, MAX_ETA, default=1)
        samplers = [each if each.eta is None else replace(each, eta=eta) for each in samplers]
        if all(each.eta is None for each in samplers):
            notes.append(f"Eta has no effect on {samplers[0].name}.")
    delta = whole("noise seed delta", request.noise_seed_delta, -MAX_SEED_DELTA, MAX_SEED_DELTA, default=0)
    delta *= any(each.takes_seed_delta and each.eta != 0 for each in samplers)
    zero_snr = switch("zero_terminal_snr", request.zero_terminal_snr)
    return Solving(tuple(samplers), tuple(schedulers), _shift(request, model), zero_snr, delta), notes


def _shift(request: Request, model: Model) -> float | None:
    if request.shift is None:
        return None
    if model.training.prediction != "flow":
        raise RequestError(
            "A shift is only for flow models, and this is not one. Drop --shift, or add --prediction flow if the model "
            "was trained that way."
        )
    return real("shift", request.shift, *SHIFTS, default=1)
