"""A1111's ways of bringing a picture and its mask to a job's size, and of putting the result back."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from impasto.errors import RequestError

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right and bottom
ResizeMode = Literal["crop", "stretch", "extend"]
RESIZE_MODES: tuple[ResizeMode, ...] = get_args(ResizeMode)
_LANCZOS = Image.Resampling.LANCZOS
_SHAPE_TOLERANCE = 0.02


@dataclass(frozen=True)
class MaskedRegion:
    """The part of a larger picture that a job repaints."""

    whole: Image.Image
    box: Box
    mask: Image.Image  # the mask within the box

    def apply(self, result: Image.Image) -> Image.Image:
        patched = self.whole.convert(result.mode)
        patched.paste(result.resize(self.mask.size, _LANCZOS), self.box, self.mask)
        return patched


def same_shape(size: Size, other: Size) -> bool:
    """Whether one could be the other, scaled and rounded."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= _SHAPE_TOLERANCE


def resized(picture: Image.Image, size: Size, mode: ResizeMode, method: Image.Resampling = _LANCZOS) -> Image.Image:
    if mode == "stretch":
        return picture.resize(size, method)
    if mode == "crop":
        return ImageOps.fit(picture, size, method)
    scale = min(size[0] / picture.width, size[1] / picture.height)
    inner = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))), method)
    across, down = size[0] - inner.width, size[1] - inner.height
    return extended(inner, (across // 2, down // 2, across - across // 2, down - down // 2))


def extended(picture: Image.Image, margins: Box) -> Image.Image:
    """The picture with its outermost pixels repeated over these margins."""
    (left, top, right, bottom), pixels = margins, np.asarray(picture)
    return Image.fromarray(np.pad(pixels, [(top, bottom), (left, right), (0, 0)][: pixels.ndim], "edge"))


def feathered(mask: Image.Image, blur: tuple[int, int]) -> Image.Image:
    """Blur the mask's edge outward, so that all that was marked is still replaced."""
    if not any(blur):
        return mask
    return ImageChops.lighter(
        mask, mask.filter(ImageFilter.GaussianBlur(blur)).point(lambda level: min(255, 2 * level))
    )


def region_around(whole: Image.Image, mask: Image.Image, padding: int, size: Size) -> MaskedRegion:
    """The marked area and its padding, grown to the proportions of `size` as far as the picture allows."""
    if (marked := mask.getbbox()) is None:
        raise nothing_marked()
    spans = [(max(0, marked[axis] - padding), min(whole.size[axis], marked[axis + 2] + padding)) for axis in (0, 1)]
    scale = max((end - start) / side for (start, end), side in zip(spans, size, strict=True))
    corners = []
    for (start, end), side, room in zip(spans, size, whole.size, strict=True):
        length = min(room, max(end - start, round(side * scale)))
        first = min(max(0, (start + end - length) // 2), room - length)
        corners.append((first, first + length))
    box = (corners[0][0], corners[1][0], corners[0][1], corners[1][1])
    return MaskedRegion(whole, box, mask.crop(box))


def nothing_marked() -> RequestError:
    return RequestError("The mask marks nothing to repaint. Paint the parts that should change white.")
