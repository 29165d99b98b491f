"""Running an ESRGAN network over a picture of any size, in tiles."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from impasto.graph.values import Precision, without_8_bits
from impasto.models.config import UpscalerConfig
from impasto.models.upscaler import upscaler_input, upscaler_output
from impasto.pipeline.events import Progress
from impasto.pipeline.images.tiling import in_tiles, tile_count
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import AuxNetwork, UpscalerStage
from impasto.runtime.executor import Bound
from impasto.tensors.stored import Floats

LARGEST_TILE = 288  # pixels: two by two cover 512x512, in about the memory of its decode
_OVERLAP, _MARGIN = 32, 8  # pixels
_MOST_ROUNDS = 3

Size = tuple[int, int]


def upscaler_stages(
    upscaler: AuxNetwork[UpscalerConfig],
    precision: Precision,
    size: Size,
    target: Size,
    spill_above: int | None = None,
    margin: int = 0,
) -> list[UpscalerStage]:
    """A stage for each round: the network is run again on its own result until that is large enough, as in A1111.

    Tiles are the smallest that cover the picture with as few as the largest would. Their size is part of the picture,
    so it never depends on the memory. `margin` is added around the picture.
    """
    scale, cell = upscaler.config.scale, upscaler.config.unshuffle

    def side(pixels: int) -> int:
        count = tile_count(pixels, LARGEST_TILE, _OVERLAP)
        return cell * math.ceil((_OVERLAP + (pixels - _OVERLAP) / count) / cell)

    rounds = next((n for n in range(1, _MOST_ROUNDS) if scale == 1 or scale**n * size[0] >= target[0]), _MOST_ROUNDS)
    sides = ([side(scale**n * (own + 2 * margin)) for own in size] for n in range(rounds))
    return [UpscalerStage(without_8_bits(precision), h, w, upscaler, spill_above=spill_above) for w, h in sides]


def enlarged_pixels(stages: Sequence[UpscalerStage], size: Size) -> int:
    return math.prod(size) * math.prod(stage.upscaler.config.scale**2 for stage in stages)


def enlarge(runner: StageRunner, stage: UpscalerStage, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Enlarge pixels by one round. They are [height, width, 3]."""
    config, (height, width) = stage.upscaler.config, pixels.shape[:2]
    cell = config.unshuffle  # the network folds squares of this side into channels, so tiles start on their grid
    padded = np.pad(pixels, ((0, -height % cell), (0, -width % cell), (0, 0)), "reflect").astype(np.float32)
    padded /= 255
    tile, overlap = (stage.height // cell, stage.width // cell), _OVERLAP // cell
    total = math.prod(tile_count(side // cell, own, overlap) for side, own in zip(padded.shape, tile, strict=False))

    def attempt(bound: Bound) -> NDArray[np.uint8] | None:
        done = iter(range(total))

        def run(part: Floats) -> Floats:
            runner.on_event(Progress("Upscaling", next(done), total))
            given = runner.backend.upload(upscaler_input(config, part[None])[0])
            enlarged = runner.backend.download(runner.call(bound, given))
            return np.asarray(upscaler_output(config, part[None], enlarged[None])[0])

        with np.errstate(invalid="ignore"):
            whole = in_tiles(run, padded, tile, cell, cell * config.scale, overlap=overlap, margin=_MARGIN // cell)
        runner.on_event(Progress("Upscaling", total, total))
        if not np.isfinite(whole).all():
            return None
        whole *= 255
        whole.clip(0, 255, out=whole).round(out=whole)
        return whole[: height * config.scale, : width * config.scale].astype(np.uint8)

    return runner.finite(stage, attempt, "upscaler", "download it again")
