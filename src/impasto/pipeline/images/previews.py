"""A look at a picture while it is being sampled."""

from dataclasses import replace

from PIL import Image

from impasto.backends.base import as_pixels
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.models.tiny_vae import soft_clamp
from impasto.pipeline.model import Model
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import DenoiserStage
from impasto.runtime.stage import PartId
from impasto.tensors.stored import Floats

# A least-squares fit to the demo's own pictures; see `LatentFormat.colours`.
_DEMO_COLOURS = ((1.332, 0.028, 0.057), (0.004, 1.294, -0.037), (0.032, -0.003, 1.330), (-0.023, -0.002, 0.056),
                 (-0.001, 0.008, -0.030))  # fmt: skip


def preview(runner: StageRunner, stage: DenoiserStage, model: Model, latent: Floats) -> Image.Image | None:
    """The latent through TAESD if the stage has it, or else as a pixel for each cell. None if it is not finite."""
    if stage.previewer:
        given = runner.backend.upload(soft_clamp(latent))
        decoded = runner.call(runner.executor[stage], given, PartId(stage.previewer.network))
        pixels = runner.backend.download_pixels(2.0 * decoded - 1.0)
    else:
        latent_format = model.architecture.latent_format(model.training)
        if model.checkpoint and model.checkpoint.path == DEMO_FOLDER:
            latent_format = replace(latent_format, colours=_DEMO_COLOURS)
        pixels = as_pixels(latent_format.rough_colours(latent))
    return None if pixels is None else Image.fromarray(pixels)
