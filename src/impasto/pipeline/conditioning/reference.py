"""Reference pictures: their latents join the picture's tokens, with positions of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from impasto.backends.base import Array
from impasto.errors import RequestError
from impasto.families.base import Architecture
from impasto.families.common.transformer import Transformer
from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Rate, Value
from impasto.models.transformer import REFERENCE_ROTATIONS, REFERENCE_TOKENS, ROTATIONS, TOKENS
from impasto.pipeline.checks import listed
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.autoencoder import signed
from impasto.pipeline.images.read import GivenPicture, on_white, read_picture
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.png_text.syntax import REFERENCES_FIELD
from impasto.pipeline.request import Request
from impasto.pipeline.stages import Wiring


@dataclass(frozen=True)
class ReferenceWiring(Wiring):
    counts: tuple[int, ...]  # of each picture's tokens

    title = "reference pictures"

    @property
    def references(self) -> tuple[int, ...]:
        return self.counts

    def rewrite(self) -> Rewrite:
        def joining(g: Builder, tap: Tap, x: Value) -> Value:
            if tap.name == TOKENS:
                return g.join_tokens(x, g.input(REFERENCE_TOKENS, x.images, self.tokens, x.channels, rate=Rate.JOB))
            return g.table(REFERENCE_ROTATIONS, *x.shape, rate=Rate.JOB) if tap.name == ROTATIONS else x

        return joining


@dataclass(frozen=True, eq=False)
class References(Conditioner):
    architecture: Transformer[Any]
    pictures: tuple[Image.Image, ...]  # at the sizes at which the model sees them
    reading: Architecture  # with a text encoder that is shown them, where it looks at pictures

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        return [picture.size for picture in self.pictures]

    @property
    def natural_size(self) -> tuple[int, int]:
        return self.pictures[0].size

    @property
    def wiring(self) -> Wiring:
        return ReferenceWiring(tuple(self.architecture.tokens_in(picture.size) for picture in self.pictures))

    def prompting(self, architecture: Architecture) -> Architecture:
        return self.reading

    def prepare(self, context: PassContext) -> Steer:
        latents = (context.encode(signed(np.asarray(picture))) for picture in self.pictures)
        tokens = np.concatenate([self.architecture.pack(latent[None]) for latent in latents], axis=1)
        return partial(self._write, context.backend.upload(tokens), context.size)

    def png_fields(self) -> Mapping[str, object]:
        return {REFERENCES_FIELD: len(self.pictures)}

    def _write(self, tokens: Array, size: tuple[int, int], denoiser: Denoiser) -> Steering:
        for call, runner in zip(denoiser.stage.calls, denoiser.calls, strict=True):
            tables = self.architecture.reference_tables(call.tokens, size, [each.size for each in self.pictures])
            runner.write(REFERENCE_TOKENS, tokens)
            for name, table in tables.items():
                runner.write(name, denoiser.backend.upload(table))
        return Steering()


def open_references(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    return [_references(given, model)] if (given := listed(request.reference)) else []


def reference_tokens(pictures: Sequence[GivenPicture], model: Model) -> int:
    """How many tokens these reference pictures add to a job."""
    if not pictures:
        return 0
    references, plain = _references(pictures, model), model.architecture
    return references.wiring.tokens + references.prompting(plain).context_rows(0) - plain.context_rows(0)


def _references(given: Sequence[GivenPicture], model: Model) -> References:
    if not isinstance(architecture := model.architecture, Transformer):
        raise RequestError(
            f"{architecture.title} takes no reference pictures. To start from a picture, pass it with -i."
        )
    architecture.check_references(model.training, len(given))
    read = (read_picture(each, "reference picture") for each in given)
    pictures = list(read if architecture.vae.pixel_channels == 4 else map(on_white, read))
    return References(architecture, tuple(map(architecture.as_reference, pictures)), architecture.showing(pictures))
