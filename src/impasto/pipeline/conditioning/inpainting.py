"""Repainting part of a picture, with an ordinary model or with one that is trained for it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Backend
from impasto.errors import RequestError
from impasto.pipeline.images.read import GivenPicture, read_picture
from impasto.sampling.solvers import Denoise

HALF = 128  # a pixel of the mask this bright has its latent cell repainted
_SHAPE_TOLERANCE = 0.02


def read_mask(given: GivenPicture, size: tuple[int, int]) -> tuple[Image.Image, list[str]]:
    """In grey, white where the picture of this size is repainted; and notes."""
    picture = read_picture(given, "mask")
    if abs(picture.width * size[1] / (picture.height * size[0]) - 1) > _SHAPE_TOLERANCE:
        raise RequestError(
            f"The mask is {picture.width}x{picture.height} and the image {size[0]}x{size[1]}. "
            "Give them the same proportions."
        )
    alpha = picture.getchannel("A")
    if np.asarray(alpha).min() < HALF:  # programs differ on which side of the alpha is meant; this is A1111's
        mask, notes = alpha, ["The mask has transparency, so its opaque parts are repainted, whatever their colour."]
    else:
        mask, notes = picture.convert("L"), []
    return mask.resize(size, Image.Resampling.BILINEAR), notes


def canvas(
    encode: Callable[[NDArray[np.float32]], NDArray[np.float32]], pixels: NDArray[np.float32], mask: Image.Image | None
) -> NDArray[np.float32]:
    """What an inpainting model takes after the latent: the mask, then the picture encoded with grey where the mask
    is white. `pixels` are in -1..1. With no mask all is repainted, which is how A1111 draws from text with one."""
    repainted = np.ones(pixels.shape[:2], bool) if mask is None else np.asarray(mask) >= HALF
    latent = encode(np.where(repainted[..., None], np.float32(0), pixels))
    scale = len(pixels) // len(latent)
    return np.concatenate([repainted[::scale, ::scale, None], latent], axis=-1, dtype=np.float32)


def keeping(backend: Backend, denoise: Denoise, latent: NDArray[np.float32], mask: Image.Image) -> Denoise:
    """Puts `latent`, [h, w, c], back into every estimate where the mask is dark. Any sampler then follows it there."""
    height, width = latent.shape[:2]
    cells = np.asarray(mask).reshape(height, mask.height // height, width, -1).max(axis=(1, 3)) >= HALF
    shares = np.repeat(cells[None, ..., None], latent.shape[-1], axis=-1).astype(np.float32)
    repainted, kept = backend.upload(shares), backend.upload((1 - shares) * latent)
    return lambda x, sigma: repainted * denoise(x, sigma) + kept
