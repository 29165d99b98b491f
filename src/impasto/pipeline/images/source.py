"""The picture that a job starts from, brought to the job's size."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageOps

from impasto.engines.profile import MAX_SIZE
from impasto.errors import RequestError
from impasto.pipeline.images.fill import filled
from impasto.pipeline.images.mask import HALF, read_mask
from impasto.pipeline.images.read import GivenPicture, on_white, read_picture
from impasto.pipeline.images.resize import (
    Box,
    MaskedRegion,
    ResizeMode,
    Size,
    extended,
    feathered,
    nothing_marked,
    region_around,
    resized,
    same_shape,
)

_MOST_STRENGTH = 0.999
_LARGE = 4  # times the area that the model was trained on
_SCALED = {"crop": "scaled and cropped", "stretch": "stretched", "extend": "scaled and extended"}


@dataclass(frozen=True)
class Framing:
    """How a picture and its mask become what the job sees."""

    resize_mode: ResizeMode = "crop"
    inverted: bool = False
    blur: tuple[int, int] = (0, 0)
    fill: bool = False  # whether the colours around the mask replace what lies under it
    padding: int | None = None  # if set, the job sees only the mask and this much around it
    margins: Box | None = None  # for outpainting: what is added on each side, and painted
    tiled: bool = False
    alpha: bool = False  # whether the model draws transparency


@dataclass(frozen=True)
class Source:
    picture: Image.Image  # RGB, or RGBA for a model that draws transparency
    mask: Image.Image | None  # grey, white where it is repainted
    strength: float
    notes: tuple[str, ...]
    own_size: Size | None  # of the picture with its margins, if it is only trimmed or padded, and not scaled
    given_size: Size  # of the picture as it was given
    framing: Framing = Framing()
    region: MaskedRegion | None = None

    @property
    def output_size(self) -> Size:
        if self.region:
            return self.region.whole.size
        width, height = map(min, self.own_size or self.picture.size, self.picture.size)
        return width, height

    def steps_run(self, steps: int) -> int:
        """How many of a schedule's last steps are run, as in A1111."""
        return int(min(self.strength, _MOST_STRENGTH) * steps) + 1

    def framed_alike(self, other: Image.Image) -> Image.Image:
        """Another picture of the same scene, cut to the same region, stretched alike, or with the same edges."""
        if self.region:
            cut = resized(other, self.region.whole.size, "crop").crop(self.region.box)
            return resized(cut, self.picture.size, "stretch")
        if other.size != self.own_size and same_shape(other.size, self.given_size):
            if self.framing.margins:
                other = extended(resized(other, self.given_size, "stretch"), self.framing.margins)
            elif not self.own_size and self.framing.resize_mode != "crop":
                return resized(other, self._covered(other.size), self.framing.resize_mode)
        return _reframed(other, self.picture.size) if other.size == self.own_size else other

    def _covered(self, size: Size) -> Size:
        """The job's size, enlarged as far as a picture of this size has the detail for it, which hires fix needs."""
        scale = max(1, min(own / side for own, side in zip(size, self.picture.size, strict=True)))
        return round(scale * self.picture.width), round(scale * self.picture.height)

    def retouched(self, result: Image.Image) -> Image.Image:
        """The finished picture. The VAE changes every pixel a little, so those outside the mask are the source's."""
        if self.region:
            return self.region.apply(result)
        if self.mask is None:
            return result
        return Image.composite(result, self.picture.convert(result.mode), self.mask).crop((0, 0, *self.output_size))


def open_source(
    image: GivenPicture,
    mask: GivenPicture | None,
    strength: float,
    asked: tuple[int | None, int | None],
    step: int,
    native: int,
    framing: Framing = Framing(),
) -> Source:
    """`asked` are the width and height, where they were given. The others follow from the picture's."""
    original, marked, notes = _marked(given := read_picture(image, "image"), mask, framing)
    region, own_size, mode = None, None, framing.resize_mode
    if marked and framing.padding is not None:
        size = _region_size(original, marked, framing.padding, asked, step, native)
        region, mode = region_around(original, marked, framing.padding, size), "stretch"
        original, marked = original.crop(region.box), region.mask
    elif marked and asked == (None, None):  # every pixel outside the mask has to come back
        size, own_size = (
            (original.width + -original.width % step, original.height + -original.height % step),
            original.size,
        )
    else:
        size = size_in_proportion(original.size, *asked, step)
        # Cutting a few pixels off leaves the others as they are, which resampling would not.
        if mode == "crop" and all(0 <= own - side < step for own, side in zip(original.size, size, strict=True)):
            own_size = original.size
        if size != original.size:
            how = "trimmed" if own_size else _SCALED[mode]
            notes.insert(0, f"The image is {how} from {original.width}x{original.height} to {size[0]}x{size[1]}.")
    _check_size(size)
    if asked == (None, None) and size[0] * size[1] > _LARGE * native**2 and not (framing.tiled or framing.margins):
        notes.append(f"The model is made for about {native}x{native}. A smaller width or height is much faster.")

    def fitted(picture: Image.Image, method: Image.Resampling) -> Image.Image:
        return _reframed(picture, size) if own_size else resized(picture, size, mode, method)

    picture, marked = fitted(original, Image.Resampling.LANCZOS), marked and fitted(marked, Image.Resampling.BILINEAR)
    if marked and np.asarray(marked).max() < HALF:
        raise nothing_marked()
    picture = filled(picture, marked) if marked and framing.fill else picture
    return Source(picture, marked, strength, tuple(notes), own_size, given.size, framing, region)


def _marked(
    given: Image.Image, mask: GivenPicture | None, framing: Framing
) -> tuple[Image.Image, Image.Image | None, list[str]]:
    """The picture with any margins, its finished mask at that size, and notes."""
    picture, marked, notes = on_white(given), None, list[str]()
    if mask is not None:
        marked, notes = read_mask(mask, picture)
        if framing.inverted:
            marked, notes = ImageOps.invert(marked), [note.replace("repainted", "kept") for note in notes]
    if framing.alpha and _keeps_transparency(given, marked):
        picture = given
    if framing.margins:
        _check_size(_with_margins(picture.size, framing.margins))
        marked = ImageOps.expand(Image.new("L", picture.size), framing.margins, "white")
        picture = filled(extended(picture, framing.margins), marked)
    return picture, marked and feathered(marked, framing.blur), notes


def _keeps_transparency(picture: Image.Image, mask: Image.Image | None) -> bool:
    """Transparency that lies only under the mask is a hole to fill, as a mask editor leaves it."""
    alpha = picture.getchannel("A")
    return bool(ImageOps.invert(ImageChops.add(alpha, mask) if mask else alpha).getbbox())


def _region_size(
    picture: Image.Image, mask: Image.Image, padding: int, asked: tuple[int | None, int | None], step: int, native: int
) -> Size:
    """By default a region is drawn at the model's own area. It is square unless the picture's edges forbid that."""
    own = region_around(picture, mask, padding, (1, 1)).mask.size
    if asked != (None, None):
        return size_in_proportion(own, *asked, step)
    width, height = (max(step, round(side * native / math.sqrt(math.prod(own)) / step) * step) for side in own)
    return width, height


def _with_margins(size: Size, margins: Box) -> Size:
    return size[0] + margins[0] + margins[2], size[1] + margins[1] + margins[3]


def _check_size(size: Size) -> None:
    if max(size) > MAX_SIZE:
        raise RequestError(
            f"The image would make {size[0]}x{size[1]}; a side is at most {MAX_SIZE}. Give a smaller width or height."
        )


def _reframed(picture: Image.Image, size: Size) -> Image.Image:
    """The picture with its last row and column repeated up to a larger size, or its middle at a smaller one."""
    if size[0] > picture.width or size[1] > picture.height:
        return extended(picture, (0, 0, size[0] - picture.width, size[1] - picture.height))
    left, top = (picture.width - size[0]) // 2, (picture.height - size[1]) // 2
    return picture.crop((left, top, left + size[0], top + size[1]))


def size_in_proportion(own: Size, width: int | None, height: int | None, step: int) -> Size:
    """The sides that are given, and the others in a picture's proportions."""
    given, of = (width, own[0]) if width else (height, own[1]) if height else (1, 1)
    across, down = (max(step, side * given // of // step * step) for side in own)
    return width or across, height or down
