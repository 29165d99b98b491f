"""Orders that share their settings, from prompts to pictures."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import NumericError
from impasto.pipeline.conditioning import inpainting
from impasto.pipeline.denoiser import Conditioning
from impasto.pipeline.events import OnEvent, PassReport, Picture, Preview, Progress
from impasto.pipeline.images import hires
from impasto.pipeline.images.autoencoder import Autoencoder, signed
from impasto.pipeline.images.upscale import enlarge
from impasto.pipeline.layout import Layout
from impasto.pipeline.loras import NamedLora
from impasto.pipeline.model import Model, ModelOnDevice, wide_range
from impasto.pipeline.prepare import PreparedRequest
from impasto.pipeline.prompting import Encoding, Encodings, condition
from impasto.pipeline.request import Settings
from impasto.pipeline.sampling_pass import NoiseBatch, SamplingPass, channels_last
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import TextStage
from impasto.sampling.noise import NoiseStream

Floats = NDArray[np.float32]


class ImageSpec(NamedTuple):
    """One image."""

    order: PreparedRequest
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
        self._conditionings: dict[
            tuple[PreparedRequest, int], list[list[Conditioning]]
        ] = {}  # by pass: for each of its models

    def run(self, subjects: Sequence[ImageSpec], parameters: Callable[[ImageSpec], str]) -> list[PassReport]:
        """Reports each picture as an event."""
        layout, self._loras = self._layout, subjects[0].order.named_loras
        if not layout.economy.release:
            self._runner.prepare(*layout.stages)
        batches = [
            subjects[end - size : end] for size, end in zip(layout.batches, accumulate(layout.batches), strict=True)
        ]
        # Noise takes milliseconds, so it is drawn while the device runs the text encoders, or decodes the batch before.
        with ThreadPoolExecutor(1) as aside:
            coming = aside.submit(self._draws, batches[0])
            self._condition(list(dict.fromkeys(subject.order for subject in subjects)))
            encoded = self._take_pictures()
            for batch, following in zip(batches, [*batches[1:], None], strict=True):
                draws = coming.result()
                start = None if encoded is None else self._backend.upload(np.stack([encoded] * len(batch)))
                latents = self._sample(0, batch, draws[0], start)
                if len(self._passes) == 2:
                    latents = self._sample(1, batch, draws[1], self._enlarge(latents))
                if following:
                    coming = aside.submit(self._draws, following)
                self._deliver(batch, latents, parameters)
        engines = (each.choices[0].engine for each in layout.passes)
        return [
            PassReport(*each.size, engine.name if engine else None, seconds)
            for each, engine, seconds in zip(self._passes, engines, self._seconds, strict=True)
        ]

    def _condition(self, orders: Sequence[PreparedRequest]) -> None:
        encoders = zip(self._passes[-1].models, (self._layout.text, self._layout.refiner_text), strict=False)
        encoded = [self._encode(model, stages, orders) for model, stages in encoders]
        for index, each in enumerate(self._passes):
            for order in orders:
                self._conditionings[order, index] = [
                    condition(model.architecture.unet, sides[order], *each.size, self._settings.cfg_scale)
                    for model, sides in zip(each.models, encoded, strict=False)
                ]

    def _encode(
        self, model: Model, stages: Sequence[TextStage], orders: Sequence[PreparedRequest]
    ) -> dict[PreparedRequest, list[list[Encoding]]]:
        """For each order's prompt and negative, each encoder's result. An encoder does all its work in one go."""
        results: dict[PreparedRequest, list[list[Encoding]]] = {order: [[] for _ in order.sides] for order in orders}
        for stage in stages:
            for order in orders:
                blank = model.training.zero_empty_negative and not order.settings.request.negative_prompt.strip()
                for side, chunks in enumerate(order.sides):
                    if side and blank:
                        encoding = Encoding.zeros(stage.config(model.architecture), len(chunks))
                    else:
                        encoding = self._encodings.of(self._runner, stage, chunks)
                        self._check_finite("text encoder", encoding.hidden, encoding.pooled)
                    results[order][side].append(encoding)
        return results

    def _take_pictures(self) -> Floats | None:
        """Gives each pass the pictures that it is conditioned on. Returns the latent that the job starts from."""
        source, inpaints, encoded = self._settings.source, self._setup.model.architecture.is_inpainting, None
        for index, each in enumerate(self._passes):
            canvas = None
            if source or inpaints:
                self._on_event(Progress("Encoding", 0, 1))
                encode = partial(self._vae.encode, self._layout.encoders[index])
                pixels = signed(np.asarray(source.picture)) if source else np.zeros((*each.size[::-1], 3), np.float32)
                encoded = encode(pixels) if source else None
                canvas = inpainting.canvas(encode, pixels, source.mask if source else None) if inpaints else None
                self._on_event(Progress("Encoding", 1, 1))
            each.take_pictures(self._runner, canvas, encoded)
        return encoded

    def _draws(self, batch: Sequence[ImageSpec]) -> list[list[NoiseBatch]]:
        """For each pass, its groups'."""
        channels, draws = self._setup.model.architecture.vae.latent_channels, []
        for each in self._layout.passes:
            own, first = [], 0
            for group in each.groups[len(batch)]:
                images = slice(first, first := first + group.stage.images)
                seeds, shape = [one.seed for one in batch[images]], (channels, group.stage.height, group.stage.width)
                stream = NoiseStream(seeds, shape, self._settings.request.rng)
                own.append(NoiseBatch(group, images, stream, channels_last(stream)))
            draws.append(own)
        return draws

    def _sample(
        self, index: int, batch: Sequence[ImageSpec], draws: Sequence[NoiseBatch], start: Array | None
    ) -> Floats:
        each, groups = self._passes[index], self._layout.passes[index].groups

        def show(place: int, image: Image.Image, done: int) -> None:
            batch[place].on_event(Preview(image, batch[place].seed, done, each.steps))

        self._runner.prepare(*self._layout.sampling)
        began, results = time.perf_counter(), []
        task = "Sampling {}x{}".format(*each.size)
        total = each.steps * sum(len(groups[size]) for size in self._layout.batches)
        self._on_event(Progress(task, self._steps_done[index], total))
        for draw in draws:
            orders = [subject.order for subject in batch[draw.images]]
            rows = (self._conditionings[order, index] for order in (orders if len(set(orders)) > 1 else orders[:1]))
            for x in each.run(self._runner, draw, list(zip(*rows, strict=True)), start, show):  # noqa: B007
                self._steps_done[index] += 1
                self._on_event(Progress(task, self._steps_done[index], total))
            results.append(self._backend.download(x))
            self._check_finite("UNet", results[-1])
        self._seconds[index] += time.perf_counter() - began
        return np.concatenate(results)

    def _enlarge(self, latents: Floats) -> Array:
        layout, sizes = self._layout, self._settings.sizes
        if layout.first_decoder is None:
            width, height = (side // self._setup.model.architecture.vae.scale for side in sizes[1])
            return hires.enlarge_latents(self._backend, self._backend.upload(latents), height, width)
        pictures = [self._vae.decode(layout.first_decoder, latent) for latent in latents]
        for stage in layout.upscalers:
            pictures = [enlarge(self._runner, stage, pixels) for pixels in pictures]
        fitted = (np.asarray(Image.fromarray(each).resize(sizes[1], Image.Resampling.LANCZOS)) for each in pictures)
        return self._backend.upload(np.stack([self._vae.encode(layout.encoders[1], signed(each)) for each in fitted]))

    def _deliver(self, batch: Sequence[ImageSpec], latents: Floats, parameters: Callable[[ImageSpec], str]) -> None:
        source = self._settings.source
        for done, (latent, subject) in enumerate(zip(latents, batch, strict=True)):
            self._on_event(Progress("Decoding", done, len(batch)))
            image = Image.fromarray(self._vae.decode(self._layout.decoder, latent))
            image = source.restore(image) if source else image
            image.info["parameters"] = text = parameters(subject)
            subject.on_event(Picture(image, subject.seed, text))
        self._on_event(Progress("Decoding", len(batch), len(batch)))

    def _check_finite(self, network: str, *results: Floats) -> None:
        if all(np.isfinite(result).all() for result in results):
            return
        advice = "Its weights are probably damaged, so download the model again"
        if {"f16", "fp8"} & {self._setup.precision, self._layout.sampling[0].precision}:
            advice = f"Pass --precision {wide_range(self._backend, 'f16')}; if that does not help, the file is damaged"
        suspects = [f"the LoRA {lora.name}" for lora in self._loras]
        suspects += [f"the ControlNet {control.addon.name}" for control in self._settings.controls if network == "UNet"]
        if suspects:
            named = " or ".join(list(dict.fromkeys(suspects))[:4])
            advice = f"Try without {named}, which may be damaged or too strong. Otherwise: {advice}"
        raise NumericError(f"The {network} produced NaN or infinity, so there is no picture. {advice}.")
