"""One request, from prompts to pictures."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import NumericError
from impasto.models.embeddings import timestep_embedding
from impasto.pipeline import hires, inpainting
from impasto.pipeline.autoencoder import Autoencoder
from impasto.pipeline.denoiser import Conditioning, Denoiser
from impasto.pipeline.events import Note, OnEvent, PassReport, Picture, Progress
from impasto.pipeline.executor import Bound, Executor
from impasto.pipeline.fitting import Fit
from impasto.pipeline.layout import Group
from impasto.pipeline.prompting import Encoding, condition, encode
from impasto.pipeline.request import Settings
from impasto.pipeline.setup import Setup
from impasto.pipeline.stages import Stage
from impasto.sampling.noise import NoiseStream
from impasto.sampling.samplers import evaluated_sigmas
from impasto.sampling.schedules import NoiseLevels, schedule
from impasto.sampling.solvers import Denoise
from impasto.text.prompts import Chunk

Floats = NDArray[np.float32]
_noise_levels = lru_cache(4)(NoiseLevels)


@dataclass
class _Draw:
    """One group's place in its batch, and its noise. The first draw is made ahead, so passes follow without a gap."""

    group: Group
    images: slice
    stream: NoiseStream
    first: Array


class Job:
    def __init__(self, setup: Setup, executor: Executor, settings: Settings, fit: Fit, on_event: OnEvent) -> None:
        """Raises for any setting that is wrong, before anything is loaded."""
        self._setup, self._executor, self._settings, self._on_event = setup, executor, settings, on_event
        self._backend, self._layout, self._room = setup.backend, fit.layout, fit.room
        self._seconds = [0.0] * len(settings.sizes)
        self._steps_done = [0] * len(settings.sizes)

        training, architecture = setup.model.training, setup.model.architecture
        levels = _noise_levels(
            training.beta_start,
            training.beta_end,
            training.beta_schedule,
            training.train_steps,
            training.zero_terminal_snr,
        )
        options = {"xl": architecture.family == "sdxl", "discard_penultimate": settings.sampler.discard_penultimate}
        self._sigmas = [schedule(settings.scheduler, levels, settings.steps, **options)]
        if settings.source:
            self._sigmas[0] = self._sigmas[0][-settings.source.steps_run(settings.steps) - 1 :]
        if len(settings.sizes) == 2:
            length = hires.schedule_length(settings.hires_steps, settings.request.hires_strength)
            self._sigmas.append(schedule(settings.scheduler, levels, length, **options)[-settings.hires_steps - 1 :])
        timesteps = (
            [levels.timestep(s) for s in evaluated_sigmas(settings.sampler, sigmas)] for sigmas in self._sigmas
        )
        self._times = [timestep_embedding(values, architecture.unet.levels[0].channels) for values in timesteps]

    def run(self, prompts: Sequence[Sequence[Chunk]], parameters: Callable[[int], str]) -> list[PassReport]:
        """Reports each picture as an event. `parameters` gives the text for a seed."""
        layout, settings = self._layout, self._settings
        if not layout.economy.release:
            self._prepare(layout.stages)
        config, encodings = self._setup.model.architecture.unet, self._encode(prompts)
        sides = [[condition(config, side, *size, settings.cfg_scale) for side in encodings] for size in settings.sizes]

        vae = Autoencoder(self._setup, self._ready, lambda text: self._on_event(Note(text)))
        source, encoded = settings.source, None
        if source and layout.encoder:
            self._on_event(Progress("Encoding", 0, 1))
            encoded = vae.encode(layout.encoder, np.asarray(source.picture))
            self._on_event(Progress("Encoding", 1, 1))
        seed = settings.seed
        for batch in layout.batches:
            seeds = range(seed, seed := seed + batch)
            draws = [self._draws(index, seeds) for index in range(len(layout.passes))]
            start = None if encoded is None else self._backend.upload(np.stack([encoded] * batch))
            latents = self._sample(0, draws[0], sides[0], start, encoded)
            if len(layout.passes) == 2:
                latents = self._sample(1, draws[1], sides[1], self._enlarge(latents, vae))
            for done, (latent, own) in enumerate(zip(latents, seeds, strict=True)):
                self._on_event(Progress("Decoding", done, batch))
                image = Image.fromarray(vae.decode(layout.decoder, latent))
                image = source.restore(image) if source else image
                image.info["parameters"] = text = parameters(own)
                self._on_event(Picture(image, own, text))
            self._on_event(Progress("Decoding", batch, batch))
        engines = (each.choices[0].engine for each in layout.passes)
        return [
            PassReport(*size, engine.name if engine else None, seconds)
            for size, engine, seconds in zip(settings.sizes, engines, self._seconds, strict=True)
        ]

    def _prepare(self, stages: Sequence[Stage]) -> None:
        loaded = []

        def on_bind(stage: Stage) -> None:
            loaded.append(stage)
            self._on_event(Progress("Preparing", stages.index(stage), len(stages)))

        self._executor.prepare(stages, self._room, on_bind)
        if loaded:
            self._on_event(Progress("Preparing", len(stages), len(stages)))
        for text in self._backend.take_notes():
            self._on_event(Note(text))

    def _ready(self, stage: Stage) -> Bound:
        self._prepare([stage])
        return self._executor[stage]

    def _encode(self, prompts: Sequence[Sequence[Chunk]]) -> list[list[Encoding]]:
        """For each prompt, each encoder's result."""
        model = self._setup.model
        assert model.checkpoint is not None
        encoders = zip(self._layout.text, model.architecture.text_encoders, model.checkpoint.text_encoders, strict=True)
        by_encoder = [
            encode(self._backend, self._ready(stage), config, tensors, prompts) for stage, config, tensors in encoders
        ]
        sides = [list(side) for side in zip(*by_encoder, strict=True)]
        for encoding in (encoding for side in sides for encoding in side):
            self._check_finite("text encoder", encoding.hidden, encoding.pooled)
        if (
            len(sides) == 2
            and model.training.zero_empty_negative
            and not self._settings.request.negative_prompt.strip()
        ):
            sides[1] = [encoding.zeroed() for encoding in sides[1]]
        return sides

    def _draws(self, index: int, seeds: range) -> list[_Draw]:
        draws, first = [], 0
        for group in self._layout.passes[index].groups[len(seeds)]:
            stage = group.stage
            images = slice(first, first := first + stage.images)
            shape = (self._setup.model.architecture.vae.latent_channels, stage.height, stage.width)
            stream = NoiseStream(seeds[images], shape, self._settings.request.rng)
            draws.append(_Draw(group, images, stream, self._backend.upload(_channels_last(stream))))
        return draws

    def _sample(
        self,
        index: int,
        draws: list[_Draw],
        sides: list[Conditioning],
        start: Array | None,
        encoded: Floats | None = None,
    ) -> Floats:
        backend, settings, sigmas = self._backend, self._settings, self._sigmas[index]
        self._prepare(self._layout.sampling)
        began, results = time.perf_counter(), []
        each = self._layout.passes[index]
        task = f"Sampling {each.width}x{each.height}"
        total = (len(sigmas) - 1) * sum(len(each.groups[batch]) for batch in self._layout.batches)
        self._on_event(Progress(task, self._steps_done[index], total))
        for draw in draws:
            prediction = self._setup.model.training.prediction
            denoise: Denoise = Denoiser(
                backend, self._executor[draw.group.stage], sides, self._times[index], prediction, settings.cfg_scale
            )
            if encoded is not None and settings.source and settings.source.mask is not None:
                denoise = inpainting.keeping(backend, denoise, encoded, settings.source.mask)
            if start is None:
                x = settings.sampler.initial_scale(settings.scheduler, sigmas[0]) * draw.first
            else:
                x = start[draw.images] + sigmas[0] * draw.first
            # The device always has a step queued behind the one it runs, and no more, so Ctrl-C is felt within a step.
            wait = backend.fence()
            steps = settings.sampler(denoise, x, sigmas, lambda own=draw.stream: backend.upload(_channels_last(own)))  # type: ignore[misc]
            for x in steps:  # noqa: B007
                before, wait = wait, backend.fence()
                before()
                self._steps_done[index] += 1
                self._on_event(Progress(task, self._steps_done[index], total))
            results.append(backend.download(x))
            self._check_finite("UNet", results[-1])
        self._seconds[index] += time.perf_counter() - began
        return np.concatenate(results)

    def _enlarge(self, latents: Floats, vae: Autoencoder) -> Array:
        width, height = self._settings.sizes[1]
        if not self._layout.round_trip:
            scale = self._setup.model.architecture.vae.scale
            return hires.enlarge_latents(self._backend, self._backend.upload(latents), height // scale, width // scale)
        decoder, encoder = self._layout.round_trip
        pictures = [Image.fromarray(vae.decode(decoder, latent)) for latent in latents]
        larger = (picture.resize((width, height), Image.Resampling.LANCZOS) for picture in pictures)
        return self._backend.upload(np.stack([vae.encode(encoder, np.asarray(picture)) for picture in larger]))

    def _check_finite(self, network: str, *results: Floats) -> None:
        if all(np.isfinite(result).all() for result in results):
            return
        advice = "Its weights are probably damaged, so download the model again"
        if {"f16", "fp8"} & {self._setup.precision, self._layout.sampling[0].precision}:
            advice = f"Pass --precision {self._setup.wide_range('f16')}; if that does not help, the file is damaged"
        raise NumericError(f"The {network} produced NaN or infinity, so there is no picture. {advice}.")


def _channels_last(stream: NoiseStream) -> Floats:
    return np.ascontiguousarray(stream.next().transpose(0, 2, 3, 1))
