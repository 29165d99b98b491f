"""Hires fix's rules, as A1111 has them."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Array, Backend
from impasto.errors import RequestError
from impasto.pipeline.images.resize import Box, Size
from impasto.pipeline.request import MAX_STEPS
from impasto.tensors.stored import Floats

_MOST_STRENGTH = 0.999
WRAP_MARGIN = 16  # the pixels from its opposite edges around a seamless picture while it is enlarged


def schedule_length(steps: int, strength: float) -> int:
    """The second pass runs the last `steps` of a schedule this long."""
    length = int(steps / min(strength, _MOST_STRENGTH))
    if length > MAX_STEPS:
        raise RequestError(
            f"{steps} hires steps at strength {strength:g} need a schedule of {length} steps, and the most is "
            f"{MAX_STEPS}. Raise the strength or lower --hires-steps."
        )
    return length


def pixel_filter(upscaler: object) -> Image.Resampling:
    """How the decoded picture, or what an upscaling network made of it, is brought to the second pass's size."""
    return Image.Resampling.NEAREST if str(upscaler).lower() == "nearest" else Image.Resampling.LANCZOS


def middle(enlarged: Size, size: Size, cell: int) -> Box:
    """The part of the enlarged picture that a second pass of other proportions keeps. It starts on a latent cell."""
    left, top = ((side - own) // cell // 2 * cell for side, own in zip(enlarged, size, strict=True))
    return left, top, left + size[0], top + size[1]


def enlarge_latents(
    backend: Backend, latents: Array, height: int, width: int, upscaler: str = "latent", *, wraps: bool = False
) -> Array:
    """Enlarge [images, h, w, c] as torch's interpolate does in that one of A1111's latent modes.

    If it `wraps`, the cells beyond an edge are those of the opposite one.
    """
    for axis, size in ((2, width), (1, height)):  # the second and larger pass moves whole lines
        cells, weights = _taps(upscaler.lower(), latents.shape[axis], size, wraps)
        before, shape = (slice(None),) * axis, (-1, *[1] * (3 - axis))
        first, *rest = (
            latents[(*before, own)] * backend.upload(weight.reshape(shape))
            for own, weight in zip(cells, weights, strict=True)
        )
        latents = sum(rest, first)
    return latents


def _taps(upscaler: str, old: int, new: int, wraps: bool) -> tuple[NDArray[np.intp], Floats]:
    """The old cells that make each new one, and their weights. Both are [taps, new]."""
    if "nearest" in upscaler:  # in float32, so that ties fall as in torch
        places = (np.arange(new, dtype=np.float32) + np.float32(0.5 * ("exact" in upscaler))) * np.float32(old / new)
        return np.minimum(places.astype(np.intp), old - 1)[None], np.ones((1, new), np.float32)
    reach, antialiased = 2 if "bicubic" in upscaler else 1, "antialiased" in upscaler
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    cells = np.floor(centres).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(cells - centres)
    # In enlarging, antialiasing only means Pillow's kernel, and leaving out the cells beyond the edge.
    a = -0.5 if antialiased else -0.75
    cubic = np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    weights = (cubic if reach == 2 else 1 - d) * ((cells >= 0) & (cells < old) if antialiased and not wraps else 1)
    return cells % old if wraps else np.clip(cells, 0, old - 1), (weights / weights.sum(axis=0)).astype(np.float32)
