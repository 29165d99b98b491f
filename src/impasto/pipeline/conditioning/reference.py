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
from impasto.families.common.transformer import Transformer
from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Rate, Value
from impasto.models.transformer import ROTATIONS, TOKENS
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

_TOKENS_INPUT, _ROTATIONS_INPUT = "reference_tokens", "reference_rotations"


@dataclass(frozen=True)
class ReferenceWiring(Wiring):
    count: int  # of the tokens of all the pictures

    title = "reference pictures"

    @property
    def tokens(self) -> int:
        return self.count

    def rewrite(self) -> Rewrite:
        def joining(g: Builder, tap: Tap, x: Value) -> Value:
            if tap.name == TOKENS:
                return g.join_tokens(x, g.input(_TOKENS_INPUT, x.images, self.count, x.channels, rate=Rate.JOB))
            return g.table(_ROTATIONS_INPUT, *x.shape, rate=Rate.JOB) if tap.name == ROTATIONS else x

        return joining


@dataclass(frozen=True, eq=False)
class References(Conditioner):
    architecture: Transformer[Any]
    pictures: tuple[Image.Image, ...]  # at the sizes at which the model sees them

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        return [picture.size for picture in self.pictures]

    @property
    def natural_size(self) -> tuple[int, int]:
        return self.pictures[0].size

    @property
    def wiring(self) -> Wiring:
        return ReferenceWiring(sum(self.architecture.tokens_in(picture.size) for picture in self.pictures))

    def prepare(self, context: PassContext) -> Steer:
        latents = (context.encode(signed(np.asarray(picture))) for picture in self.pictures)
        tokens = np.concatenate([self.architecture.pack(latent[None]) for latent in latents], axis=1)
        return partial(self._write, context.backend.upload(tokens), context.size)

    def png_fields(self) -> Mapping[str, object]:
        return {REFERENCES_FIELD: len(self.pictures)}

    def _write(self, tokens: Array, size: tuple[int, int], denoiser: Denoiser) -> Steering:
        for call, runner in zip(denoiser.stage.calls, denoiser.calls, strict=True):
            table = self.architecture.rotations(call.tokens, size, *(picture.size for picture in self.pictures))
            runner.write(_TOKENS_INPUT, tokens)
            runner.write(_ROTATIONS_INPUT, denoiser.backend.upload(table))
        return Steering()


def open_references(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    return [_references(given, model)] if (given := listed(request.reference)) else []


def reference_tokens(pictures: Sequence[GivenPicture], model: Model) -> int:
    """How many tokens these reference pictures add to a job."""
    return _references(pictures, model).wiring.tokens if pictures else 0


def _references(given: Sequence[GivenPicture], model: Model) -> References:
    if not isinstance(architecture := model.architecture, Transformer):
        raise RequestError(
            f"{architecture.title} takes no reference pictures. To start from a picture, pass it with -i."
        )
    architecture.check_references(model.training, len(given))
    pictures = (architecture.as_reference(on_white(read_picture(each, "reference picture"))) for each in given)
    return References(architecture, tuple(pictures))
