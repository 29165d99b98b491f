"""Requests that share their settings, from prompts to pictures."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import NumericError
from impasto.families.base import DENOISER, text_role
from impasto.families.text import Encoding
from impasto.pipeline.denoiser import Prompts, Schedule
from impasto.pipeline.devices import wide_range
from impasto.pipeline.events import OnEvent, PassReport, Picture, Preview, Progress
from impasto.pipeline.guidance import Side
from impasto.pipeline.images import hires
from impasto.pipeline.images.autoencoder import Autoencoder, signed
from impasto.pipeline.images.upscale import enlarge
from impasto.pipeline.layout import Layout
from impasto.pipeline.loras import NamedLora
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.prepare import PreparedRequest
from impasto.pipeline.prompting import Encodings
from impasto.pipeline.sampling_pass import NoiseBatch, SamplingPass
from impasto.pipeline.settings import REFINER, Settings
from impasto.pipeline.stage_runner import StageRunner
from impasto.sampling.noise import NoiseStream
from impasto.tensors.stored import Floats

_Encoded = dict[Side, list[list[Encoding]]]  # for each entry of a side, each text encoder's result


class ImageSpec(NamedTuple):
    """One image of a job."""

    request: PreparedRequest
    seed: int
    on_event: OnEvent  # for its previews and its picture


class Job:
    def __init__(
        self,
        setup: ModelOnDevice,
        runner: StageRunner,
        encodings: Encodings,
        settings: Settings,
        layout: Layout,
        passes: Sequence[SamplingPass],
    ) -> None:
        self._setup, self._runner, self._encodings = setup, runner, encodings
        self._settings, self._layout, self._passes = settings, layout, passes
        self._backend, self._on_event, self._vae = setup.backend, runner.on_event, Autoencoder(runner, setup.model)
        self._seconds, self._steps_done = [0.0] * len(passes), [0] * len(passes)
        self._loras: Sequence[NamedLora] = ()
        # For each request and pass: each side's schedule, for each of the pass's models.
        self._schedules: dict[tuple[PreparedRequest, int], list[list[Schedule]]] = {}

    def run(self, specs: Sequence[ImageSpec], parameters: Callable[[ImageSpec], str]) -> list[PassReport]:
        """Make the pictures, and report each as an event."""
        layout, self._loras = self._layout, specs[0].request.named_loras
        if not layout.savings.release:
            self._runner.prepare(*layout.stages)
        batches = [
            specs[end - size : end] for size, end in zip(layout.batches, accumulate(layout.batches), strict=True)
        ]
        # Noise takes milliseconds, so it is drawn while the device runs the text encoders, or decodes the batch before.
        with ThreadPoolExecutor(1) as aside:
            coming = aside.submit(self._draw_noise, batches[0])
            self._condition(list(dict.fromkeys(spec.request for spec in specs)))
            encoded = self._prepare_passes()
            for batch, following in zip(batches, [*batches[1:], None], strict=True):
                noises = coming.result()
                start = None if encoded is None else self._backend.upload(np.stack([encoded] * len(batch)))
                latents = self._sample(0, batch, noises[0], start)
                if len(self._passes) == 2:
                    latents = self._sample(1, batch, noises[1], self._enlarge(latents))
                if following:
                    coming = aside.submit(self._draw_noise, following)
                self._deliver(batch, latents, parameters)
        engines = (each.choices[0].engine for each in layout.passes)
        return [
            PassReport(*each.size, engine.name if engine else None, seconds)
            for each, engine, seconds in zip(self._passes, engines, self._seconds, strict=True)
        ]

    def _condition(self, requests: Sequence[PreparedRequest]) -> None:
        named = zip(self._passes[-1].models, ("{}", REFINER), strict=False)
        encoded = [self._encode(model, naming, requests) for model, naming in named]
        for index, each in enumerate(self._passes):
            for request in requests:
                self._schedules[request, index] = [
                    [self._schedule(model, encodings, side, index) for side in request.sides]
                    for model, encodings in zip(each.models, encoded, strict=False)
                ]

    def _schedule(self, model: Model, encodings: _Encoded, side: Side, index: int) -> Schedule:
        size, guidance = self._passes[index].size, self._settings.embedded_scale
        architecture, tensors = model.architecture, self._runner.executor.tensors[DENOISER]
        conditionings = {
            entry: {
                **architecture.conditioning(encodings[side][entry], size, guidance, negative=side.negative),
                **architecture.table_inputs(tensors, encodings[side][entry], size),
            }
            for entry in set(side.schedule[index])
        }
        return [conditionings[entry] for entry in side.schedule[index]]

    def _encode(self, model: Model, naming: str, requests: Sequence[PreparedRequest]) -> _Encoded:
        """An encoder does all its work in one go, so that it can be released before the next is loaded."""
        results: _Encoded = {side: [[] for _ in side.entries] for request in requests for side in request.sides}
        stages = {(stage.network, stage.length): stage for stage in self._layout.text}
        encoders = self._settings.prompting(model.architecture).encoders(self._settings.clip_skip)
        for index, encoder in enumerate(encoders):
            for side, entries in results.items():
                stage = stages[naming.format(text_role(index)), encoder.length(side.rows)]
                for prompt, encodings in zip(side.entries, entries, strict=True):
                    if side.blank and model.training.zero_empty_negative:
                        encoding = encoder.zeros(prompt.rows)
                    else:
                        encoding = self._encodings.of(self._runner, stage, prompt)
                        self._check_finite("text encoder", encoding.hidden, encoding.pooled)
                    encodings.append(encoding)
        return results

    def _prepare_passes(self) -> Floats | None:
        """Get each pass's conditioners ready, and return the latent that the job starts from."""
        source, start = self._settings.source, None
        for each in self._passes:
            start = self._encode_picture(signed(np.asarray(source.picture))) if source else None
            each.prepare(self._backend, start, self._encode_picture)
        return start

    def _encode_picture(self, pixels: Floats) -> Floats:
        self._on_event(Progress("Encoding", 0, 1))
        latent = self._vae.encode(self._layout.encoders[pixels.shape[1], pixels.shape[0]], pixels)
        self._on_event(Progress("Encoding", 1, 1))
        return latent

    def _draw_noise(self, batch: Sequence[ImageSpec]) -> list[list[NoiseBatch]]:
        """The first noise of each group, in each pass."""
        architecture, noises = self._setup.model.architecture, []
        channels = architecture.vae.latent_channels
        for each in self._layout.passes:
            own, first = [], 0
            for group in each.groups[len(batch)]:
                images = slice(first, first := first + group.stage.images)
                seeds, shape = [one.seed for one in batch[images]], (channels, group.stage.height, group.stage.width)
                stream = NoiseStream(seeds, shape, self._settings.request.rng)
                own.append(NoiseBatch(group, images, stream, architecture.arrange_noise(stream.next())))
            noises.append(own)
        return noises

    def _sample(
        self, index: int, batch: Sequence[ImageSpec], noises: Sequence[NoiseBatch], start: Array | None
    ) -> Floats:
        each, groups = self._passes[index], self._layout.passes[index].groups

        def show(place: int, image: Image.Image, done: int) -> None:
            batch[place].on_event(Preview(image, batch[place].seed, done, each.steps))

        self._runner.prepare(*self._layout.sampling)
        began, results = time.perf_counter(), []
        task = "Sampling {}x{}".format(*each.size)
        total = each.steps * sum(len(groups[size]) for size in self._layout.batches)
        self._on_event(Progress(task, self._steps_done[index], total))
        for noise in noises:
            requests = [spec.request for spec in batch[noise.images]]
            images = (self._schedules[one, index] for one in (requests if len(set(requests)) > 1 else requests[:1]))
            weights, has_negative = requests[0].weights, requests[0].sides[-1].negative
            prompts = [Prompts(weights, schedules, has_negative) for schedules in zip(*images, strict=True)]
            for x in each.run(self._runner, noise, prompts, start, show):  # noqa: B007
                self._steps_done[index] += 1
                self._on_event(Progress(task, self._steps_done[index], total))
            results.append(self._backend.download(x))
            self._check_finite(self._setup.model.architecture.denoiser_title, results[-1])
        self._seconds[index] += time.perf_counter() - began
        return np.concatenate(results)

    def _enlarge(self, latents: Floats) -> Array:
        layout, sizes, upscaler = self._layout, self._settings.sizes, self._settings.request.hires_upscaler
        if layout.first_decoder is None:
            width, height = (side // self._setup.model.architecture.vae.scale for side in sizes[1])
            return hires.enlarge_latents(self._backend, self._backend.upload(latents), height, width, str(upscaler))
        pictures = [self._vae.decode(layout.first_decoder, latent) for latent in latents]
        for stage in layout.upscalers:
            pictures = [_with_alpha(enlarge(self._runner, stage, pixels[..., :3]), pixels) for pixels in pictures]
        fitted = (np.asarray(Image.fromarray(each).resize(sizes[1], hires.pixel_filter(upscaler))) for each in pictures)
        encoder = layout.encoders[sizes[1]]
        return self._backend.upload(np.stack([self._vae.encode(encoder, signed(each)) for each in fitted]))

    def _deliver(self, batch: Sequence[ImageSpec], latents: Floats, parameters: Callable[[ImageSpec], str]) -> None:
        for done, (latent, spec) in enumerate(zip(latents, batch, strict=True)):
            self._on_event(Progress("Decoding", done, len(batch)))
            image = Image.fromarray(self._vae.decode(self._layout.decoder, latent))
            for conditioner in self._settings.conditioners:
                image = conditioner.finish(image)
            image.info["parameters"] = text = parameters(spec)
            spec.on_event(Picture(image, spec.seed, text))
        self._on_event(Progress("Decoding", len(batch), len(batch)))

    def _check_finite(self, network: str, *results: Floats) -> None:
        if all(np.isfinite(result).all() for result in results):
            return
        advice = "Its weights are probably damaged, so download the model again"
        if {"f16", "fp8"} & {self._setup.precision, self._layout.sampling[0].precision}:
            advice = f"Pass --precision {wide_range(self._backend, 'f16')}; if that does not help, the file is damaged"
        denoises = network == self._setup.model.architecture.denoiser_title
        suspects = [f"the LoRA {lora.name}" for lora in self._loras]
        suspects += [each.suspect for each in self._settings.conditioners if each.suspect and denoises]
        if suspects:
            named = " or ".join(list(dict.fromkeys(suspects))[:4])
            advice = f"Try without {named}, which may be damaged or too strong. Otherwise: {advice}"
        raise NumericError(f"The {network} produced NaN or infinity, so there is no picture. {advice}.")


def _with_alpha(enlarged: NDArray[np.uint8], original: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """An upscaler sees only colours, so any alpha of the original is resampled."""
    if original.shape[-1] == 3:
        return enlarged
    return np.dstack([enlarged, np.asarray(Image.fromarray(original[..., 3]).resize(enlarged.shape[1::-1]))])
