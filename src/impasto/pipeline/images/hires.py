"""Hires fix's rules, as A1111 has them."""

import numpy as np

from impasto.backends.base import Array, Backend
from impasto.errors import RequestError
from impasto.pipeline.request import MAX_STEPS

_MOST_STRENGTH = 0.999


def schedule_length(steps: int, strength: float) -> int:
    """The second pass runs the last `steps` of a schedule this long."""
    length = int(steps / min(strength, _MOST_STRENGTH))
    if length > MAX_STEPS:
        raise RequestError(
            f"{steps} hires steps at strength {strength:g} need a schedule of {length} steps, and the most is "
            f"{MAX_STEPS}. Raise the strength or lower --hires-steps."
        )
    return length


def enlarge_latents(backend: Backend, latents: Array, height: int, width: int) -> Array:
    """Resize [images, h, w, c] bilinearly, with cells as areas, like torch's interpolate without align_corners."""
    for axis, size in ((2, width), (1, height)):  # the second and larger pass moves whole lines
        old, before = latents.shape[axis], (slice(None),) * axis
        centres = np.clip((np.arange(size) + 0.5) * old / size - 0.5, 0, old - 1)
        below = centres.astype(np.intp)
        lower, upper = (latents[(*before, cells)] for cells in (below, np.minimum(below + 1, old - 1)))
        shares = (centres - below).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        latents = lower + (upper - lower) * backend.upload(shares)
    return latents
