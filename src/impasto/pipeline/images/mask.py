"""Reading the mask that says which part of a picture is repainted.

People paint a shape on a ground, and either its colour or its opacity sets it apart. Grey is a level, as it stands.
Colour and opacity are only a way to paint, so their strongest stroke counts in full.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.errors import RequestError
from impasto.pipeline.images.read import GivenPicture, read_picture
from impasto.pipeline.images.resize import same_shape

HALF = 128  # a pixel of the mask this bright has its latent cell repainted
_NOISE = 32  # levels: JPEG's errors and stray alpha stay below this
_PAINT = 64  # levels: a difference this large is meant
_SAMPLE_SIDE = 64  # pixels: the mask is compared with the picture at this size
_WAY_OUT = "Paint the parts that should change white on black, or on an empty layer."

Levels = NDArray[np.uint8]


def read_mask(given: GivenPicture, image: Image.Image) -> tuple[Image.Image, list[str]]:
    """The mask in grey at the image's size, white where the image is repainted, and notes."""
    mask = read_picture(given, "mask", colours=False)
    if not same_shape(mask.size, image.size):
        raise RequestError(
            f"The mask is {mask.width}x{mask.height} and the image {image.width}x{image.height}. "
            "Give them the same proportions."
        )
    levels, shape = _levels(mask, image)
    notes = [f"The mask's {shape} parts are repainted."] if shape else []
    return Image.fromarray(levels).resize(image.size, Image.Resampling.BILINEAR), notes


def _levels(mask: Image.Image, image: Image.Image) -> tuple[Levels, str | None]:
    """How much each pixel is repainted, and a word for those parts unless they are simply the white ones."""
    *colour, alpha = (np.asarray(band) for band in mask.split())
    bright, dark = np.maximum.reduce(colour), np.minimum.reduce(colour)
    has_alpha = np.ptp(alpha) >= _NOISE
    if alpha.max() < _NOISE // 2:
        return np.zeros_like(alpha), None
    is_coloured = bool(((bright - dark >= _PAINT) & (alpha >= min(_NOISE, alpha.max()))).any())
    if (has_alpha or is_coloured) and _is_copy(mask, image):
        if not has_alpha:
            raise RequestError(f"The mask is a copy of the image, with no part erased. {_WAY_OUT}")
        return _in_full(alpha.max() - alpha), "erased"  # as ComfyUI's mask editor saves it

    has_black = ((bright < _NOISE) & (alpha >= min(_PAINT, alpha.max()))).any()
    strokes = _stroke_opacity(bright, alpha) if has_black else 0
    if has_alpha and not strokes:
        if _border(alpha).min() >= HALF and _border(dark).mean() < HALF:
            raise RequestError(f"The mask has a hole, and programs differ on which side of it is meant. {_WAY_OUT}")
        return _in_full(alpha - alpha.min()), "opaque"
    if is_coloured and not has_black and max(np.ptp(band) for band in colour) >= _PAINT:
        return _in_full(_off_ground(colour)), "painted"
    levels = _in_full(bright, bright[alpha >= min(_NOISE, alpha.max())].max()) if is_coloured else bright
    if has_alpha:
        levels = ((levels.astype(np.uint16) * _in_full(alpha, strokes) + 127) // 255).astype(np.uint8)
    return levels, "coloured" if is_coloured else None


def _stroke_opacity(bright: Levels, alpha: Levels) -> int:
    """The opacity of the paint that is not black, or 0 if there is none.

    The soft edge of a black stroke is lighter too, where white lies unseen around it. Such an edge is neither solid
    nor the brightest of the picture.
    """
    solid = (bright >= HALF) & (alpha > 255 - _NOISE)
    brightest = bright >= max(_PAINT, int(bright.max()) - 2)
    opacity = int(alpha.max(where=brightest, initial=0))
    return opacity if opacity >= _NOISE else int(alpha.max(where=solid, initial=0))


def _off_ground(colour: list[Levels]) -> Levels:
    """How far each pixel's colour is from the ground, which is the colour along most of the border."""
    ground = (np.uint8(np.median(_border(band))) for band in colour)
    gaps = [np.maximum(band, own) - np.minimum(band, own) for band, own in zip(colour, ground, strict=True)]
    distance: Levels = np.maximum.reduce(gaps)
    if (_border(distance) < _NOISE).mean() < 2 / 3:
        raise RequestError(f"The mask has several colours, and none of them is clearly its background. {_WAY_OUT}")
    return distance


def _is_copy(mask: Image.Image, image: Image.Image) -> bool:
    """Whether what is opaque in the mask shows the image. Black, white and flat colours are alike by chance."""
    size, nearest = (_SAMPLE_SIDE, _SAMPLE_SIDE), Image.Resampling.NEAREST
    own, other = (np.asarray(each.resize(size, nearest), np.int16) for each in (mask, image))
    opaque = own[..., 3] > 255 - _NOISE
    own, other = own[opaque][:, :3], other[opaque][:, :3]
    alike = own[np.abs(own - other).max(axis=-1) < _NOISE]
    toned = alike[(alike.max(axis=-1) >= _NOISE) & (alike.min(axis=-1) <= 255 - _NOISE)]
    return len(alike) > len(own) * 0.6 and len(toned) > len(own) / 8 and bool(np.ptp(toned, axis=0).max() >= _PAINT)


def _border(levels: Levels) -> Levels:
    return np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])


def _in_full(levels: Levels, peak: int | None = None) -> Levels:
    """The levels stretched so that `peak`, by default the highest, is white."""
    table = np.rint(np.arange(256) * 255 / max(1, int(peak or levels.max()))).clip(0, 255).astype(np.uint8)
    return table[levels]
