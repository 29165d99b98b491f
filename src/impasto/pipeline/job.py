"""Requests that share their settings, from prompts to pictures."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, groupby, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import NumericError
from impasto.families.base import DENOISER, text_role
from impasto.families.text import Encoding
from impasto.graph.values import ByteType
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
from impasto.sampling.noise import MAX_SEED, NoiseStream, Variation
from impasto.tensors.stored import Floats, Tensors

_Encoded = dict[Side, list[list[Encoding]]]  # for each entry of a side, each text encoder's result
_TILE_SEED_STEP = 0x9E3779B9  # far from the seeds of a job's other images
_Pixels = NDArray[np.uint8]
_Start = Any  # what a pass starts from: its latents on the device, one picture's pixels if it has tiles, or None


class ImageSpec(NamedTuple):
    """One image of a job."""

    request: PreparedRequest
    seed: int
    variation: Variation | None
    on_event: OnEvent  # for its previews and its picture


class Job:
    def __init__(
        self,
        setup: ModelOnDevice,
        runner: StageRunner,
        encodings: Encodings,
        settings: Settings,
        layout: Layout,
        weights: Mapping[SamplingPass, Mapping[str, Tensors]],
        parameters: Callable[[ImageSpec, frozenset[ByteType]], str],
        is_hashed: Callable[[], bool],
    ) -> None:
        """`weights` has the passes in order, each with the checkpoint's tensors under its LoRAs.

        `parameters` gives a picture's text, and has to wait unless `is_hashed`. It is told the `stored_byte_types`.
        """
        passes, self._weights = list(weights), weights
        self._setup, self._runner, self._encodings = setup, runner, encodings
        self._settings, self._layout, self._passes = settings, layout, passes
        self._backend, self._on_event, self._vae = setup.backend, runner.on_event, Autoencoder(runner, setup.model)
        self._laid_out = dict(zip(passes, layout.passes, strict=True))
        self._seconds, self._steps_done = dict.fromkeys(passes, 0.0), dict.fromkeys(passes, 0)
        self._stored_types: frozenset[ByteType] = frozenset()  # of the passes so far, whose LoRAs may differ
        self._loras: Sequence[NamedLora] = ()
        self._parameters, self._is_hashed = lru_cache(max(layout.batches))(parameters), is_hashed
        # For each request and pass: each side's schedule, for each of the pass's models.
        self._schedules: dict[tuple[PreparedRequest, SamplingPass], list[list[Schedule]]] = {}

    def run(self, specs: Sequence[ImageSpec]) -> list[PassReport]:
        """Make the pictures, and report each as an event."""
        layout, self._loras = self._layout, specs[0].request.all_named_loras
        if not layout.savings.release:
            self._runner.prepare(*layout.stages)
        batches = [
            specs[end - size : end] for size, end in zip(layout.batches, accumulate(layout.batches), strict=True)
        ]
        # Noise can take the host milliseconds, so it waits for the first text encoder, or the batch before's decoder.
        coming = self._runner.defer(partial(self._draw_noise, batches[0]))
        self._condition(list(dict.fromkeys(spec.request for spec in specs)))
        start = self._prepare_passes()
        for batch, following in zip(batches, [*batches[1:], None], strict=True):
            pictures = self._draw(batch, coming(), start)
            if following:
                coming = self._runner.defer(partial(self._draw_noise, following))
            self._deliver(batch, pictures)
        engines = (each.choices[0].engine for each in layout.passes)
        return [
            PassReport(*self._settings.sizes[each.index], engine.name if engine else None, self._seconds[each])
            for each, engine in zip(self._passes, engines, strict=True)
        ]

    def _draw(self, batch: Sequence[ImageSpec], noises: Sequence[list[NoiseBatch]], start: _Start) -> Iterator[_Pixels]:
        """Sample a batch. Its pictures are decoded as they are taken, unless they are made in tiles."""
        if len(self._passes) == 2:
            start = self._enlarge(np.concatenate(self._sample(self._passes[0], batch, noises[0], None)))
        elif start is not None and not self._settings.canvas.tiles:
            start = start[[0] * len(batch)]
        if self._settings.canvas.tiles:
            return iter([self._draw_tiles(batch, noises[-1][0], start)])
        groups = self._sample(self._passes[-1], batch, noises[-1], start)
        return (self._vae.decode(self._layout.decoder, given) for group in groups for given in group)

    def _draw_tiles(self, batch: Sequence[ImageSpec], noise: NoiseBatch, pixels: _Pixels) -> _Pixels:
        """Redraw one picture. The tiles are cut from one noise too, so that they agree where they overlap."""
        each, scale, blended = self._passes[-1], self._setup.model.architecture.vae.scale, None
        encode = partial(self._encode_picture, reported=False)  # the steps' progress runs on from tile to tile
        for number, ((left, top, right, bottom), shares) in enumerate(self._settings.canvas.tiles or ()):
            latent = encode(signed(pixels[top:bottom, left:right]))
            each.prepare(self._runner, self._layout.preludes, latent, encode, (left, top))
            first = noise.first[:, top // scale : bottom // scale, left // scale : right // scale]
            # With one seed, the noise that a sampler adds on its way would give every tile the same pattern.
            seed = (batch[0].seed + number * _TILE_SEED_STEP) % (MAX_SEED + 1)
            (stream := self._noise_stream([batch[0]._replace(seed=seed)], each.size)).next()
            own = NoiseBatch(noise.group, noise.images, stream, self._backend.upload(first))
            [[given]] = self._sample(each, batch, [own], self._backend.upload(latent[None]))
            tile = self._vae.decode(self._layout.decoder, given)
            blended = np.zeros((*pixels.shape[:2], tile.shape[-1]), np.float32) if blended is None else blended
            blended[top:bottom, left:right] += tile * shares
        assert blended is not None
        return np.rint(blended, out=blended).astype(np.uint8)

    def _condition(self, requests: Sequence[PreparedRequest]) -> None:
        """Passes with the same LoRAs have their prompts encoded together."""
        for _, group in groupby(self._passes, lambda each: id(self._weights[each])):
            last = (passes := list(group))[-1]
            self._runner.executor.switch({role: own for role, own in self._weights[last].items() if role != DENOISER})
            sides = [side for request in requests for each in passes for side in request.sides_in(each.index)]
            named = zip(last.models, ("{}", REFINER), strict=False)
            encoded = [self._encode(model, naming, sides) for model, naming in named]
            for each, request in product(passes, requests):
                self._schedules[request, each] = [
                    [self._schedule(model, encodings, side, each) for side in request.sides_in(each.index)]
                    for model, encodings in zip(each.models, encoded, strict=False)
                ]

    def _schedule(self, model: Model, encodings: _Encoded, side: Side, each: SamplingPass) -> Schedule:
        size, index, guidance = each.size, each.index, self._settings.embedded_scale
        architecture, tensors = model.architecture, self._weights[each][DENOISER]
        conditionings = {
            entry: {
                **architecture.conditioning(encodings[side][entry], size, guidance, negative=side.negative),
                **architecture.table_inputs(tensors, encodings[side][entry], size),
            }
            for entry in set(side.schedule[index])
        }
        return [conditionings[entry] for entry in side.schedule[index]]

    def _encode(self, model: Model, naming: str, sides: Sequence[Side]) -> _Encoded:
        """An encoder does all its work in one go, so that it can be released before the next is loaded."""
        results: _Encoded = {side: [[] for _ in side.entries] for side in sides}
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
                        self._runner.defer(partial(self._check_encoding, encoding))
                    encodings.append(encoding)
        return results

    def _prepare_passes(self) -> _Start:
        """Get each pass's conditioners ready, and return what every image starts from. Tiles get theirs later."""
        canvas, latent = self._settings.canvas, None
        if canvas.source and not canvas.tiles:
            latent = self._encode_picture(signed(np.asarray(canvas.source.picture)))
        for each in self._passes[: -1 if canvas.tiles else None]:
            each.prepare(self._runner, self._layout.preludes, latent, self._encode_picture)
        if canvas.first_picture and self._settings.via_pixels:
            return self._enlarge_pixels([np.asarray(canvas.first_picture)])
        if canvas.first_picture:
            return self._enlarge(self._encode_picture(signed(np.asarray(canvas.first_picture)))[None])
        if canvas.source:
            return np.asarray(canvas.source.picture) if latent is None else self._backend.upload(latent[None])
        return None

    def _encode_picture(self, pixels: Floats, *, reported: bool = True) -> Floats:
        report = self._on_event if reported else lambda event: None
        report(Progress("Encoding", 0, 1))
        latent = self._vae.encode(self._layout.encoders[pixels.shape[1], pixels.shape[0]], pixels)
        report(Progress("Encoding", 1, 1))
        return latent

    def _draw_noise(self, batch: Sequence[ImageSpec]) -> list[list[NoiseBatch]]:
        """The first noise of each group, in each pass."""
        arrange, noises = self._setup.model.architecture.arrange_noise, []
        for each, laid_out in self._laid_out.items():
            own, first = [], 0
            for group in laid_out.groups[len(batch)]:
                images = slice(first, first := first + group.stage.images)
                stream = self._noise_stream(batch[images], self._settings.sizes[each.index])
                own.append(NoiseBatch(group, images, stream, arrange(self._first_noise(each, batch[images], stream))))
            noises.append(own)
        return noises

    def _first_noise(self, each: SamplingPass, images: Sequence[ImageSpec], stream: NoiseStream) -> Array:
        """The host draws the noise that it has to vary, and keeps that of a picture which is too large to be whole."""
        tiled = self._settings.canvas.tiles and each is self._passes[-1]
        if not tiled and not any(spec.variation for spec in images):
            return stream.next_on(self._backend)
        for noise, spec in zip(drawn := stream.next(), images, strict=True):
            if spec.variation:
                noise[...] = spec.variation.applied(noise, self._settings.request.rng)
        return drawn if tiled else self._backend.upload(drawn)

    def _noise_stream(self, images: Sequence[ImageSpec], size: tuple[int, int]) -> NoiseStream:
        vae = self._setup.model.architecture.vae
        shape = (vae.latent_channels, size[1] // vae.scale, size[0] // vae.scale)
        return NoiseStream([spec.seed for spec in images], shape, self._settings.request.rng)

    def _sample(
        self, each: SamplingPass, batch: Sequence[ImageSpec], noises: Sequence[NoiseBatch], start: Array | None
    ) -> list[Array]:
        """Each group's latents: on the host, or after the last pass on the device, as the decoder takes them."""

        def show(place: int, image: Image.Image, done: int) -> None:
            batch[place].on_event(Preview(image, batch[place].seed, done, each.steps))

        self._runner.executor.switch({DENOISER: self._weights[each][DENOISER]})
        self._runner.prepare(*self._layout.sampling)
        began, results, groups = time.perf_counter(), [], self._laid_out[each].groups
        task = "Sampling {}x{}".format(*self._settings.sizes[each.index])
        tiles = self._settings.canvas.tiles if (last := each is self._passes[-1]) else None
        total = each.steps * sum(len(groups[size]) for size in self._layout.batches) * (tiles.count if tiles else 1)
        self._on_event(Progress(task, self._steps_done[each], total))
        for noise in noises:
            requests = [spec.request for spec in batch[noise.images]]
            images = (self._schedules[one, each] for one in (requests if len(set(requests)) > 1 else requests[:1]))
            sides = requests[0].sides_in(each.index)
            weights, roles = [side.weight for side in sides], [side.role for side in sides]
            prompts = [Prompts(weights, own, roles, self._settings.cfg_rescale) for own in zip(*images, strict=True)]
            for x in each.run(self._runner, noise, prompts, start, show):  # noqa: B007
                self._steps_done[each] += 1
                self._on_event(Progress(task, self._steps_done[each], total))
            self._stored_types |= self._setup.stored_byte_types(map(self._runner.executor.plan, self._layout.sampling))
            results.append(self._hand_on(batch[noise.images], x) if last else self._backend.download(x))
            if not self._backend.is_finite(x):
                raise self._not_finite(self._setup.model.architecture.denoiser_title)
        self._seconds[each] += time.perf_counter() - began
        return results

    def _hand_on(self, images: Sequence[ImageSpec], latents: Array) -> Array:
        """While the device takes the last step, the host writes the pictures' text and queues the decoder's inputs."""
        for spec in images if self._is_hashed() else ():
            self._parameters(spec, self._stored_types)
        return self._vae.decoder_inputs(self._layout.decoder, latents)

    def _enlarge(self, latents: Floats) -> _Start:
        if decoder := self._layout.first_decoder:
            inputs = self._vae.decoder_inputs(decoder, self._backend.upload(latents))
            return self._enlarge_pixels([self._vae.decode(decoder, given) for given in inputs])
        canvas, scale = self._settings.canvas, self._setup.model.architecture.vae.scale
        (width, height), upscaler = (side // scale for side in canvas.enlarged), self._settings.request.hires_upscaler
        enlarged = hires.enlarge_latents(
            self._backend, self._backend.upload(latents), height, width, str(upscaler), wraps=self._settings.seamless
        )
        left, top, right, bottom = (side // scale for side in hires.middle(canvas.enlarged, canvas.sizes[1], scale))
        return enlarged[:, top:bottom, left:right]

    def _enlarge_pixels(self, pictures: Sequence[_Pixels]) -> _Start:
        canvas, method = self._settings.canvas, hires.pixel_filter(self._settings.request.hires_upscaler)
        margin = hires.WRAP_MARGIN * self._settings.seamless
        pictures = [np.pad(each, ((margin, margin), (margin, margin), (0, 0)), "wrap") for each in pictures]
        for stage in self._layout.upscalers:
            margin *= stage.upscaler.config.scale
            pictures = [_with_alpha(enlarge(self._runner, stage, pixels[..., :3]), pixels) for pixels in pictures]
        box = hires.middle(canvas.enlarged, canvas.sizes[1], self._setup.model.architecture.vae.scale)
        own = (margin, margin, pictures[0].shape[1] - margin, pictures[0].shape[0] - margin)
        fitted = (np.asarray(Image.fromarray(each).resize(canvas.enlarged, method, own).crop(box)) for each in pictures)
        if canvas.tiles:
            return next(fitted)
        encoder = self._layout.encoders[canvas.sizes[1]]
        return self._backend.upload(np.stack([self._vae.encode(encoder, signed(each)) for each in fitted]))

    def _deliver(self, batch: Sequence[ImageSpec], pictures: Iterator[_Pixels]) -> None:
        for done, spec in enumerate(batch):
            self._on_event(Progress("Decoding", done, len(batch)))
            image = Image.fromarray(next(pictures))
            image = image.copy() if image.readonly else image  # with alpha it would hold on to a card's pinned memory
            for conditioner in self._settings.conditioners:
                image = conditioner.finish(image)
            image.info["parameters"] = text = self._parameters(spec, self._stored_types)
            spec.on_event(Picture(image, spec.seed, text))
        self._on_event(Progress("Decoding", len(batch), len(batch)))

    def _check_encoding(self, encoding: Encoding) -> None:
        if not (np.isfinite(encoding.hidden).all() and np.isfinite(encoding.pooled).all()):
            raise self._not_finite("text encoder")

    def _not_finite(self, network: str) -> NumericError:
        advice = "Its weights are probably damaged, so download the model again"
        if "f16" in {self._setup.working_precision, self._layout.sampling[0].precision}:
            advice = f"Pass --precision {wide_range(self._backend, 'f16')}; if that does not help, the file is damaged"
        denoises = network == self._setup.model.architecture.denoiser_title
        suspects = [f"the LoRA {lora.name}" for lora in self._loras]
        suspects += [each.suspect for each in self._settings.conditioners if each.suspect and denoises]
        if suspects:
            named = " or ".join(list(dict.fromkeys(suspects))[:4])
            advice = f"Try without {named}, which may be damaged or too strong. Otherwise: {advice}"
        return NumericError(f"The {network} produced NaN or infinity, so there is no picture. {advice}.")


def _with_alpha(enlarged: NDArray[np.uint8], original: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """An upscaler sees only colours, so any alpha of the original is resampled."""
    if original.shape[-1] == 3:
        return enlarged
    return np.dstack([enlarged, np.asarray(Image.fromarray(original[..., 3]).resize(enlarged.shape[1::-1]))])
