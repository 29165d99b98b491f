"""One pass of a job: its schedule, which networks act at each call, and the loop over its steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array
from impasto.models.embeddings import timestep_embedding
from impasto.pipeline.conditioning import inpainting
from impasto.pipeline.denoiser import Conditioning, Denoiser, Steering
from impasto.pipeline.images import hires
from impasto.pipeline.images.previews import preview
from impasto.pipeline.layout import Group
from impasto.pipeline.model import Model
from impasto.pipeline.request import Settings
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import DenoiserStage
from impasto.sampling.noise import NoiseStream
from impasto.sampling.samplers import evaluations
from impasto.sampling.schedules import NoiseLevels, schedule
from impasto.sampling.solvers import Denoise

Floats = NDArray[np.float32]
Prompts = Sequence[Sequence[Conditioning]]  # as Denoiser takes them
_noise_levels = lru_cache(4)(NoiseLevels)


@dataclass
class NoiseBatch:
    """One group of images in one pass. Its first noise is made ahead, so that passes follow without a gap."""

    group: Group
    images: slice  # its place in its batch
    stream: NoiseStream
    first: Floats


class SamplingPass:
    def __init__(self, model: Model, settings: Settings, index: int) -> None:
        """Raises for any setting that is wrong, before anything is loaded."""
        self._settings, self.size = settings, settings.sizes[index]
        training = model.training
        levels = _noise_levels(
            training.beta_start,
            training.beta_end,
            training.beta_schedule,
            training.train_steps,
            training.zero_terminal_snr,
        )
        length, self.steps = settings.steps, settings.steps
        if index:
            self.steps = settings.hires_steps
            length = hires.schedule_length(self.steps, settings.request.hires_strength)
        elif settings.source:
            self.steps = settings.source.steps_run(length)
        options = {
            "xl": model.architecture.family == "sdxl",
            "discard_penultimate": settings.sampler.discard_penultimate,
        }
        self._sigmas = schedule(settings.scheduler, levels, length, **options)[-self.steps - 1 :]
        calls = evaluations(settings.sampler, self._sigmas)
        self._timesteps = [levels.timestep(sigma) for _, sigma in calls]
        self._gains = [[control.gain(step, self.steps) for step, _ in calls] for control in settings.controls]

        self.models, self.notes, self._switch = [model], list[str](), len(calls)
        if settings.refiner and index == len(settings.sizes) - 1:
            self.models.append(Model.of(settings.refiner))
            cutoff = round(training.train_steps * (1 - settings.refiner_switch))
            self._switch = next((i for i, t in enumerate(self._timesteps) if round(t, 3) < cutoff), len(calls))
            if self._switch == len(calls):
                self.notes.append("The refiner has no effect: no step comes after its switch. Lower --refiner-switch.")
            elif not self._switch:
                self.notes.append(
                    "The refiner takes every step of its pass, so the model, LoRAs and ControlNets do not act there. "
                    "Raise --refiner-switch."
                )
        self._steering: list[Steering] = []
        self._canvas: Array | None = None
        self._kept: Floats | None = None

    def take_pictures(self, runner: StageRunner, canvas: Floats | None, kept: Floats | None) -> None:
        """`canvas` is for an inpainting model; `kept` is the source's latent, for the others."""
        hints = (runner.backend.upload(control.hint(*self.size)) for control in self._settings.controls)
        self._steering = [Steering(*pair) for pair in zip(hints, self._gains, strict=True)]
        self._canvas, self._kept = None if canvas is None else runner.backend.upload(canvas), kept

    def run(
        self,
        runner: StageRunner,
        draw: NoiseBatch,
        prompts: Sequence[Prompts],
        start: Array | None,
        show: Callable[[int, Image.Image, int], None],
    ) -> Iterator[Array]:
        """The latents after each step. `prompts` are for each of `models`.

        `show` gets an image's place in the batch, its preview and the steps done.
        """
        backend, settings, sigmas = runner.backend, self._settings, self._sigmas
        if start is None:
            x = settings.sampler.initial_scale(settings.scheduler, sigmas[0]) * backend.upload(draw.first)
        else:
            x = start[draw.images] + sigmas[0] * backend.upload(draw.first)
        relay = _RefinerSwitch(
            lambda refining: self._denoiser(runner, draw.group, prompts[refining], refining),
            self._switch,
            backend.fence,
        )
        # The device always has a step queued behind the one it runs, and no more, so Ctrl-C is felt within a step.
        wait = backend.fence()
        steps = settings.sampler(relay, x, sigmas, lambda: backend.upload(channels_last(draw.stream)))
        for done, x in enumerate(steps, 1):
            before, wait = wait, backend.fence()
            before()
            if settings.preview_every and done % settings.preview_every == 0:
                stage = _stage(draw.group, relay.refining)
                for place, latent in enumerate(backend.download(relay.estimate), draw.images.start):
                    if image := preview(runner, runner.executor[stage], self.models[0], latent):
                        show(place, image, done)
            yield x

    def _denoiser(self, runner: StageRunner, group: Group, prompts: Prompts, refining: bool) -> Denoise:
        model, source = self.models[refining], self._settings.source
        timesteps = self._timesteps[self._switch :] if refining else self._timesteps[: self._switch]
        denoise = Denoiser(
            runner.backend,
            runner.ready(_stage(group, refining)),
            prompts,
            timestep_embedding(timesteps, model.architecture.unet.levels[0].channels),
            model.training.prediction,
            self._settings.cfg_scale,
            () if refining else self._steering,
            None if refining else self._canvas,
        )
        if self._kept is None or source is None or source.mask is None or model.architecture.is_inpainting:
            return denoise
        return inpainting.keeping(runner.backend, denoise, self._kept, source.mask)


class _RefinerSwitch:
    """Hands a run from the model to the refiner at call `switch`. The sampler, with its history, goes straight on."""

    def __init__(self, start: Callable[[bool], Denoise], switch: int, fence: Callable[[], Callable[[], None]]) -> None:
        self._start, self._switch, self._fence, self._made = start, switch, fence, 0
        self._denoise: Denoise | None = None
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


def _stage(group: Group, refining: bool) -> DenoiserStage:
    return group.refining.stage if refining and group.refining else group.stage


def channels_last(stream: NoiseStream) -> Floats:
    return np.ascontiguousarray(stream.next().transpose(0, 2, 3, 1))
