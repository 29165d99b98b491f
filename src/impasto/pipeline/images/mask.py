"""Reading the mask that says which part of a picture is repainted."""

import numpy as np
from PIL import Image

from impasto.errors import RequestError
from impasto.pipeline.images.read import GivenPicture, read_picture

HALF = 128  # a pixel of the mask this bright has its latent cell repainted
_SHAPE_TOLERANCE = 0.02


def read_mask(given: GivenPicture, size: tuple[int, int]) -> tuple[Image.Image, list[str]]:
    """The mask in grey at this size, white where the picture is repainted, and notes."""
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
