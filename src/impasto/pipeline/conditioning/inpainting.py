"""Repainting part of a picture, with an ordinary model or with one that is trained for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from impasto.backends.base import Array
from impasto.families.base import Architecture
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.autoencoder import signed
from impasto.pipeline.images.mask import HALF
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.tensors.stored import Floats


class InpaintingSteering(Steering):
    """An inpainting model is shown what to keep. With any other, what is kept is put back into every estimate."""

    def __init__(self, canvas: Array | None, blend: tuple[Array, Array] | None, denoiser: Denoiser) -> None:
        self._blend = blend
        if denoiser.stage.architecture.is_inpainting:  # asked of the stage, since a refiner never is one
            assert canvas is not None
            self._blend = None
            denoiser.bound.program.port(denoiser.calls[0].inputs["latent"])[..., -canvas.shape[-1] :] = canvas

    def constrain(self, estimate: Array) -> Array:
        if self._blend is None:
            return estimate
        repainted, kept = self._blend
        return repainted * estimate + kept


@dataclass(frozen=True, eq=False)
class Inpainting(Conditioner):
    """With no mask or picture all is repainted, which is how A1111 draws from text with an inpainting model."""

    source: Source | None
    architecture: Architecture

    @property
    def picture(self) -> Image.Image | None:
        return self.source.picture if self.source else None

    @property
    def mask(self) -> Image.Image | None:
        return self.source.mask if self.source else None

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        return [size] * self.architecture.is_inpainting

    @property
    def batch_key(self) -> Hashable | None:
        return None if self.picture else "inpainting"

    def prepare(self, context: PassContext) -> Steer:
        canvas = context.backend.upload(self._canvas(context)) if self.architecture.is_inpainting else None
        return partial(InpaintingSteering, canvas, self._blend(context))

    def finish(self, image: Image.Image) -> Image.Image:
        return self.source.retouched(image) if self.source else image

    def _canvas(self, context: PassContext) -> Floats:
        """What an inpainting model takes after the latent: the mask, and the picture encoded with grey under it."""
        shape = context.size[::-1]
        pixels = signed(context.cut(np.asarray(self.picture))) if self.picture else np.zeros((*shape, 3), np.float32)
        repainted = context.cut(np.asarray(self.mask)) >= HALF if self.mask else np.ones(shape, bool)
        latent = context.encode(np.where(repainted[..., None], np.float32(0), pixels))
        return self.architecture.inpainting_input(latent, repainted)

    def _blend(self, context: PassContext) -> tuple[Array, Array] | None:
        """Each latent element's share of the estimate, and what is added from the picture's own latent."""
        if self.mask is None or (latent := context.source_latent) is None:
            return None
        (height, width), mask = latent.shape[:2], context.cut(np.asarray(self.mask))
        cells = mask.reshape(height, len(mask) // height, width, -1).max(axis=(1, 3)) >= HALF
        shares = np.repeat(cells[None, ..., None], latent.shape[-1], axis=-1).astype(np.float32)
        return context.backend.upload(shares), context.backend.upload((1 - shares) * latent)


def open_inpainting(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    wanted = model.architecture.is_inpainting or (source and source.mask)
    return [Inpainting(None if request.is_hires else source, model.architecture)] if wanted else []
