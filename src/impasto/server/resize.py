"""A1111's ways of bringing a picture and its mask to a job's size, and of putting the result back."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from impasto.errors import RequestError

Size = tuple[int, int]
Box = tuple[int, int, int, int]
_LANCZOS = Image.Resampling.LANCZOS


class Resize(IntEnum):
    STRETCH = 0
    CROP = 1
    EXTEND = 2  # the edge's pixels are repeated


@dataclass(frozen=True)
class InpaintRegion:
    """The part of a larger picture that a job repaints, for A1111's "Only masked"."""

    whole: Image.Image
    box: Box
    mask: Image.Image  # the mask within the box

    def apply(self, result: Image.Image) -> Image.Image:
        patched = self.whole.copy()
        patched.paste(result.resize(self.mask.size, _LANCZOS), self.box, self.mask)
        return patched


def resized(picture: Image.Image, size: Size, how: Resize) -> Image.Image:
    if how is Resize.STRETCH:
        return picture.resize(size, _LANCZOS)
    if how is Resize.CROP:
        return ImageOps.fit(picture, size, _LANCZOS)
    scale = min(size[0] / picture.width, size[1] / picture.height)
    inner = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))), _LANCZOS)
    pixels, spare = np.asarray(inner), (size[1] - inner.height, size[0] - inner.width)
    margins = [(each // 2, each - each // 2) for each in spare] + [(0, 0)] * (pixels.ndim - 2)
    return Image.fromarray(np.pad(pixels, margins, "edge"))


def feathered(mask: Image.Image, blur: tuple[int, int]) -> Image.Image:
    """Blur the mask's edge outward, so that all that was marked is still replaced."""
    if not any(blur):
        return mask
    return mask.filter(ImageFilter.GaussianBlur(blur)).point(lambda level: min(255, 2 * level))


def region_around(whole: Image.Image, mask: Image.Image, padding: int, size: Size) -> InpaintRegion:
    """The marked area and its padding, grown to the proportions of `size` as far as the picture allows."""
    if (marked := mask.getbbox()) is None:
        raise RequestError("The mask marks nothing to repaint. Paint the parts that should change white.")
    spans = [(max(0, marked[axis] - padding), min(whole.size[axis], marked[axis + 2] + padding)) for axis in (0, 1)]
    scale = max((end - start) / side for (start, end), side in zip(spans, size, strict=True))
    corners = []
    for (start, end), side, room in zip(spans, size, whole.size, strict=True):
        length = min(room, max(end - start, round(side * scale)))
        first = min(max(0, (start + end - length) // 2), room - length)
        corners.append((first, first + length))
    box = (corners[0][0], corners[1][0], corners[0][1], corners[1][1])
    return InpaintRegion(whole, box, mask.crop(box))
