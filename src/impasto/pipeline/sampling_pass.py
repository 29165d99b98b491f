"""One pass of a job: its schedule, which networks act at each call, and the loop over its steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from PIL import Image

from impasto.backends.base import Array
from impasto.pipeline.conditioning.base import PassContext
from impasto.pipeline.denoiser import Denoiser, Evaluation, Prompts, Steer
from impasto.pipeline.images import hires
from impasto.pipeline.images.previews import preview
from impasto.pipeline.layout import Group
from impasto.pipeline.model import Model
from impasto.pipeline.request import MAX_STEPS
from impasto.pipeline.settings import Settings
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import DenoiserStage, Prelude, PreludeStage, Wiring
from impasto.sampling.levels import NoiseLevels
from impasto.sampling.noise import NoiseStream
from impasto.sampling.samplers import Sampler, evaluations
from impasto.sampling.schedules import schedule
from impasto.tensors.stored import Floats


@dataclass
class NoiseBatch:
    """One group of images in one pass. Its first noise is made ahead, so that passes follow without a gap."""

    group: Group
    images: slice  # its place in its batch
    stream: NoiseStream
    first: Array  # on the device, unless tiles are yet to be cut from it


class SamplingPass:
    def __init__(self, model: Model, settings: Settings, index: int) -> None:
        """Plan the pass. This raises for any setting that is wrong, before anything is loaded."""
        self._settings, self.index, self.size = settings, index, settings.canvas.window(index)
        length, self.steps = settings.steps, settings.steps
        if index:
            self.steps = settings.hires_steps
            length = hires.schedule_length(self.steps, settings.hires_strength)
            if model.training.prediction == "flow" and settings.hires_strength < 1:
                length = max(length, self.steps + 1)  # the first step would lose the picture, as in `_flow_steps`
        elif settings.source and model.training.prediction == "flow":
            length, self.steps = _flow_steps(length, settings.source.strength)
        elif settings.source:
            self.steps = settings.source.steps_run(length)
        solving = settings.solving
        self._sampler, self._scheduler = solving.samplers[index], solving.schedulers[index]
        levels_of = solving.redrawing_levels if index else solving.noise_levels
        levels = levels_of(model, self.size, length)
        self._sigmas, planned, usual = _timetable(self._sampler, self._scheduler, levels, length, self.steps)
        calls = self._evaluations = list(usual)
        self._axis = levels.axis

        self.models, self.notes, self._switch = [model], list[str](), len(calls)
        if settings.refiner and index == len(settings.sizes) - 1:
            self.models.append(Model.of(settings.refiner))
            cutoff = round(levels.train_steps * (1 - settings.refiner_switch))
            self._switch = next((i for i, call in enumerate(calls) if round(call.timestep, 3) < cutoff), len(calls))
            if (own := levels_of(self.models[1], self.size, length)).axis != levels.axis:
                calls[self._switch :] = (Evaluation(at, own.timestep(sigma)) for at, sigma in planned[self._switch :])
            if self._switch == len(calls):
                self.notes.append("The refiner has no effect: no step comes after its switch. Lower --refiner-switch.")
            elif not self._switch:
                self.notes.append(
                    "The refiner takes every step of its pass, so the model, LoRAs and ControlNets do not act there. "
                    "Raise --refiner-switch."
                )
        self._steers: list[tuple[Wiring | None, Steer]] = []

    def prepare(
        self,
        runner: StageRunner,
        preludes: Mapping[Prelude, PreludeStage],
        source_latent: Floats | None,
        encode: Callable[[Floats], Floats],
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        """Get the job's conditioners ready for this pass, or for its tile that starts at this left and top."""

        def run(prelude: Prelude, inputs: Mapping[str, Floats]) -> dict[str, Floats]:
            return runner.run(preludes[prelude], inputs)

        whole = self._settings.sizes[self.index]
        if self.index:  # a second pass of other proportions is a part of the enlarged first picture
            kept, whole = whole, self._settings.canvas.enlarged
            left, top, _, _ = hires.middle(whole, kept, self.models[0].architecture.vae.scale)
            corner = corner[0] + left, corner[1] + top
        context = PassContext(runner.backend, self.size, self.steps, source_latent, encode, run, whole, corner)
        self._steers = [(each.wiring, each.prepare(context)) for each in self._settings.conditioners]

    def run(
        self,
        runner: StageRunner,
        noise: NoiseBatch,
        prompts: Sequence[Prompts],
        start: Array | None,
        show: Callable[[int, Image.Image, int], None],
    ) -> Iterator[Array]:
        """The latents after each step. `prompts` are for each of `models`.

        `show` gets an image's place in the batch, its preview and the steps done.
        """
        backend, settings, sigmas = runner.backend, self._settings, self._sigmas
        if start is None:
            x = self._sampler.initial_scale(self._scheduler, sigmas[0]) * noise.first
        else:
            x = start[noise.images] + sigmas[0] * noise.first
        if settings.solving.seed_delta and self._sampler.takes_seed_delta:
            noise.stream.restart(settings.solving.seed_delta)
        denoise = _RefinerSwitch(
            lambda refining: self._denoiser(runner, noise.group, prompts[refining], refining),
            self._switch,
            backend.fence,
        )
        # The device always has a step queued behind the one it runs, and no more, so Ctrl-C is felt within a step.
        wait, arrange = backend.fence(), self.models[0].architecture.arrange_noise
        steps = self._sampler(
            denoise, x, sigmas, lambda: arrange(noise.stream.next_on(backend)), self._axis, denoise.pull
        )
        for done, x in enumerate(steps, 1):
            before, wait = wait, backend.fence()
            runner.run_deferred()
            before()
            if settings.preview_every and done % settings.preview_every == 0:
                stage = _stage(noise.group, denoise.refining)
                for place, latent in enumerate(backend.download(denoise.estimate), noise.images.start):
                    if image := preview(runner, stage, self.models[0], latent):
                        show(place, image, done)
            yield x

    def _denoiser(self, runner: StageRunner, group: Group, prompts: Prompts, refining: bool) -> Denoiser:
        stage = _stage(group, refining)
        return Denoiser(
            runner.backend,
            stage,
            runner.ready(stage),
            prompts.after(self._switch) if refining else prompts,
            self._evaluations[self._switch :] if refining else self._evaluations[: self._switch],
            self.models[refining].training.prediction,
            [steer for wiring, steer in self._steers if wiring is None or wiring in stage.wirings],
        )


@lru_cache(16)
def _timetable(
    sampler: Sampler, scheduler: str, levels: NoiseLevels, length: int, steps: int
) -> tuple[Sequence[float], Sequence[tuple[int, float]], Sequence[Evaluation]]:
    """The sigmas of a schedule's last steps, and each call that the sampler makes: by its sigma and by its timestep."""
    sigmas = schedule(scheduler, levels, length, discard_penultimate=sampler.discard_penultimate)[-steps - 1 :]
    planned = evaluations(sampler, sigmas, levels.axis)
    ends = [levels.timestep(sigma) if sigma else 0.0 for sigma in sigmas[1:]]
    return sigmas, planned, [Evaluation(step, levels.timestep(sigma), ends[step]) for step, sigma in planned]


class _RefinerSwitch:
    """Hands a run from the model to the refiner at call `switch`. The sampler, with its history, goes straight on."""

    def __init__(self, start: Callable[[bool], Denoiser], switch: int, fence: Callable[[], Callable[[], None]]) -> None:
        self._start, self._switch, self._fence, self._made = start, switch, fence, 0
        self._denoise: Denoiser | None = None
        self.refining = False
        self.estimate: Array = None  # the latest

    def __call__(self, x: Array, sigma: float) -> Array:
        if self._made == self._switch:
            self._fence()()
            self._denoise, self.refining = None, True  # dropped first, since the refiner may need its memory
        self._denoise = self._denoise or self._start(self.refining)
        self._made += 1
        self.estimate = self._denoise(x, sigma)
        return self.estimate

    def pull(self) -> Array:
        assert self._denoise is not None
        return self._denoise.pull()


def _flow_steps(steps: int, strength: float) -> tuple[int, int]:
    """The length of a flow model's schedule for img2img, and how many of its last steps are run, as in diffusers.

    The first step starts from pure noise, which would lose the picture, so only a strength of 1 runs it. Less than
    one step's share gets a finer schedule, since the last of four shifted steps can start at three quarters noise.
    """
    if strength == 1:
        return steps, steps
    length = max(steps, 2, int(1 / max(strength, 1 / MAX_STEPS)))
    return length, min(max(math.ceil(round(length * strength, 9)), 1), length - 1)


def _stage(group: Group, refining: bool) -> DenoiserStage:
    return group.refining.stage if refining and group.refining else group.stage
