"""Latents to pixels and back."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array
from impasto.families.base import VAE
from impasto.families.latents import LatentFormat
from impasto.models.tiny_vae import soft_clamp
from impasto.pipeline.model import Model
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import VaeStage
from impasto.runtime.executor import Bound
from impasto.tensors.stored import Floats

_VAE = ("VAE", "pass another with --vae")
_TAESD = ("TAESD file", "download it again, or leave out --taesd")


def signed(pixels: NDArray[np.uint8]) -> Floats:
    """Pixels as the encoder takes them, in -1..1."""
    return pixels.astype(np.float32) / np.float32(127.5) - 1


class Autoencoder:
    def __init__(self, runner: StageRunner, model: Model) -> None:
        self._runner, self._backend, self._model = runner, runner.backend, model

    @cached_property
    def _format(self) -> LatentFormat:
        architecture = self._model.architecture
        return architecture.latent_format(self._model.training).with_vae(architecture.vae, self._model.tensors[VAE])

    def decoder_inputs(self, stage: VaeStage, latents: Array) -> Array:
        """What `decode` takes, for each of these latents. Only TAESD's wait for the device."""
        if stage.tiny:
            return self._backend.upload(soft_clamp(self._backend.download(latents)))
        with np.errstate(invalid="ignore", over="ignore"):  # infinity and NaN are looked for in results
            return self._format.to_vae(latents, self._backend.upload)

    def decode(self, stage: VaeStage, given: Array) -> NDArray[np.uint8]:
        """The pixels [height, width, 3 or 4] for one of the `decoder_inputs`."""

        def attempt(bound: Bound) -> NDArray[np.uint8] | None:
            pixels = self._runner.call(bound, given)
            return self._backend.download_pixels(2.0 * pixels - 1.0 if stage.tiny else pixels)

        return self._runner.finite(stage, attempt, *(_TAESD if stage.tiny else _VAE))

    def encode(self, stage: VaeStage, pixels: Floats) -> Floats:
        """The mean of the latent's distribution, so that a seed fixes the picture. Colours alone are opaque."""
        if pixels.shape[-1] < stage.architecture.vae.pixel_channels:
            pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)), constant_values=1)

        def attempt(bound: Bound) -> Floats | None:
            moments = self._backend.download(self._runner.call(bound, self._backend.upload(pixels)))
            mean = self._format.from_vae(moments[..., : moments.shape[-1] // 2])
            return mean if np.isfinite(mean).all() else None

        return self._runner.finite(stage, attempt, *_VAE)
