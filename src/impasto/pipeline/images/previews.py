"""A look at a picture while it is being sampled."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import as_pixels
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.models.tiny_vae import soft_clamp
from impasto.pipeline.model import Model
from impasto.pipeline.stage_runner import StageRunner
from impasto.runtime.executor import Bound

# What each of a latent's four channels adds to red, green and blue, then the colour of zero. The figures for Stable
# Diffusion are those that ComfyUI publishes; the demo's are a least-squares fit to its own pictures.
_SD = ((0.3512, 0.2297, 0.3227), (0.3250, 0.4974, 0.2350), (-0.2829, 0.1762, 0.2721), (-0.2120, -0.2616, -0.7177),
       (0.0, 0.0, 0.0))  # fmt: skip
_SDXL = ((0.3651, 0.4232, 0.4341), (-0.2533, -0.0042, 0.1068), (0.1076, 0.1111, -0.0362), (-0.3165, -0.2492, -0.2188),
         (0.1084, -0.0175, -0.0011))  # fmt: skip
_DEMO = ((1.332, 0.028, 0.057), (0.004, 1.294, -0.037), (0.032, -0.003, 1.330), (-0.023, -0.002, 0.056),
         (-0.001, 0.008, -0.030))  # fmt: skip


def preview(runner: StageRunner, bound: Bound, model: Model, latent: NDArray[np.float32]) -> Image.Image | None:
    """Through TAESD if the stage has it; else a pixel for each latent cell. None if it is not finite."""
    if "preview" in bound.planned.graphs:
        pixels = runner.backend.download_pixels(2.0 * runner.call(bound, soft_clamp(latent), "preview") - 1.0)
    else:
        demo = model.checkpoint is not None and model.checkpoint.path == DEMO_FOLDER
        colours = np.array(_DEMO if demo else _SDXL if model.architecture.family == "sdxl" else _SD, np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            pixels = as_pixels(np.einsum("hwc,cr->hwr", latent[..., :4], colours[:4]) + colours[4])
    return None if pixels is None else Image.fromarray(pixels)
