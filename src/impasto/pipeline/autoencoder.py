"""Latents to pixels and back. What comes out is finite, or it does not come out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, as_pixels
from impasto.errors import NumericError
from impasto.pipeline.executor import Bound
from impasto.pipeline.setup import Setup
from impasto.pipeline.stages import VaeStage
from impasto.pipeline.tiling import Floats, in_tiles

ResultT = TypeVar("ResultT", bound=NDArray[Any])


class Autoencoder:
    def __init__(self, setup: Setup, ready: Callable[[VaeStage], Bound], note: Callable[[str], None]) -> None:
        self._setup, self._ready, self._note = setup, ready, note
        self._backend, self._scale = setup.backend, setup.model.architecture.vae.scale
        self._overflows = False

    def decode(self, stage: VaeStage, latent: Floats) -> NDArray[np.uint8]:
        """[h, w, 4] -> [height, width, 3]."""
        scaled = latent / np.float32(self._setup.model.training.latent_scale)

        def attempt(bound: Bound) -> NDArray[np.uint8] | None:
            if latent.shape[:2] == (stage.height, stage.width):
                return self._backend.download_pixels(self._run(bound, scaled))
            return as_pixels(self._in_tiles(bound, stage, scaled, 1, self._scale))

        return self._finite(stage, attempt)

    def encode(self, stage: VaeStage, pixels: NDArray[np.uint8]) -> Floats:
        """The mean of the latent's distribution, so that a seed fixes the picture."""

        def attempt(bound: Bound) -> Floats | None:
            moments = self._in_tiles(bound, stage, pixels.astype(np.float32) / 127.5 - 1, self._scale, 1)
            mean = moments[..., : moments.shape[-1] // 2] * np.float32(self._setup.model.training.latent_scale)
            return mean if np.isfinite(mean).all() else None

        return self._finite(stage, attempt)

    def _run(self, bound: Bound, image: Floats) -> Array:
        graph = bound.planned.graphs["main"]
        (source,), (result,) = bound.planned.inputs["main"].values(), graph.outputs.values()
        bound.program.write(source, self._backend.upload(image[None]))
        bound.program.run("main")
        return bound.program.read(result)[0]

    def _in_tiles(self, bound: Bound, stage: VaeStage, image: Floats, unit: int, out_unit: int) -> Floats:
        size = (stage.height, stage.width)
        return in_tiles(lambda tile: self._backend.download(self._run(bound, tile)), image, size, unit, out_unit)

    def _finite(self, stage: VaeStage, attempt: Callable[[Bound], ResultT | None]) -> ResultT:
        wide = replace(stage, precision=self._setup.wide_range(stage.precision))
        if not self._overflows and wide != stage:
            if (result := attempt(self._ready(stage))) is not None:
                return result
            self._overflows = True
            self._note(f"This VAE overflows float16, so it runs in {wide.precision}.")
        if (result := attempt(self._ready(wide))) is None:
            raise NumericError(
                f"The VAE produced NaN or infinity in {wide.precision}, so there is no picture. "
                "Its weights are probably damaged: pass another with --vae."
            )
        return result
