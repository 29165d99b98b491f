"""The settings of a request that say what is drawn on: each pass's size, the picture to start from, and tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from PIL import Image

from impasto.engines.profile import MAX_SIZE
from impasto.errors import RequestError
from impasto.pipeline.checks import one_of, real, several, switch, whole
from impasto.pipeline.images.resize import RESIZE_MODES, Box, Size
from impasto.pipeline.images.source import Framing, Source, open_source, size_in_proportion
from impasto.pipeline.images.tiling import tile_count, tile_shares
from impasto.pipeline.model import Model
from impasto.pipeline.request import MAX_HIRES_SCALE, Request
from impasto.tensors.stored import Floats

MAX_BLUR = 256
MAX_TILES = 4096
MASKED_CONTENTS = ("original", "fill")
_REGION_PADDING, _REGION_BLUR = 32, 4  # A1111's
_ADD_HIRES = "a hires scale. Add one, such as --hires-scale 2"
_ADD_IMAGE = "an image. Add one with -i"
_ADD_MASK = "a mask. Add one with --mask"


@dataclass(frozen=True)
class Tiles:
    """The tiles in which the last pass redraws its picture. All sizes are in pixels, and multiples of `step`."""

    whole: Size
    side: int  # as it was asked for
    overlap: int
    step: int
    mask: Image.Image | None = None  # tiles that it does not touch are left out

    @property
    def size(self) -> Size:
        return min(self.side, self.whole[0]), min(self.side, self.whole[1])

    @property
    def covering(self) -> int:
        """How many cover the whole picture."""
        return math.prod(tile_count(side, self.side, self.overlap) for side in self.whole)

    @cached_property
    def count(self) -> int:
        return sum(1 for _ in self) if self.mask else self.covering

    def __iter__(self) -> Iterator[tuple[Box, Floats]]:
        """Each tile's place, and its share of each of its pixels."""
        step, (width, height) = self.step, self.size
        cells, tile = ((size[1] // step, size[0] // step) for size in (self.whole, self.size))
        for top, left, shares in tile_shares(cells, tile, step, self.overlap // step):
            box = (left * step, top * step, left * step + width, top * step + height)
            if not self.mask or self.mask.crop(box).getbbox():
                yield box, shares


@dataclass(frozen=True)
class Canvas:
    sizes: tuple[Size, ...]  # each pass's width and height
    enlarged: Size  # what hires fix brings the first picture to, before it is cropped to the second size
    source: Source | None = None  # for img2img and inpainting
    first_source: Source | None = None  # for hires fix: one that takes the place of the first pass
    tiles: Tiles | None = None
    notes: tuple[str, ...] = ()

    @property
    def first_picture(self) -> Image.Image | None:
        return self.first_source.picture if self.first_source else None

    @property
    def passes(self) -> range:
        """The passes that are sampled."""
        return range(bool(self.first_picture), len(self.sizes))

    @property
    def output_size(self) -> Size:
        return self.source.output_size if self.source else self.sizes[-1]

    def window(self, index: int) -> Size:
        """What the networks see at once in this pass."""
        return self.tiles.size if self.tiles and index == len(self.sizes) - 1 else self.sizes[index]


def settle_canvas(request: Request, model: Model) -> Canvas:
    _require_companions(request)
    architecture, native = model.architecture, model.training.native_size
    step = architecture.size_step
    first = (_side("width", request.width, step) or native, _side("height", request.height, step) or native)
    canvas = Canvas((first,), first)
    if request.image is not None:
        usual = 1 if request.outpaint is not None else architecture.defaults(model.training).strength
        strength = real("strength", request.strength, 0, 1, default=usual)
        framing = replace(_framing(request), alpha=architecture.vae.pixel_channels == 4)
        source = open_source(request.image, request.mask, strength, asked_size(request), step, native, framing)
        first = source.picture.size
        canvas = Canvas((first,), first, source, notes=source.notes)
    elif architecture.is_refiner:
        note = "This is a refiner, which is made to finish a picture. Give it one with -i, or use --refiner."
        canvas = replace(canvas, notes=(note,))
    if request.is_hires:
        second, enlarged = _hires_sizes(request, first, step, architecture.vae.scale)
        canvas = Canvas((first, second), enlarged, first_source=canvas.source, notes=canvas.notes)
    # A region is resampled before its mask applies, so its unmasked pixels count too.
    mask = canvas.source.mask if canvas.source and not canvas.source.region else None
    return replace(canvas, tiles=_tiles(request, canvas.sizes[-1], step, mask))


def asked_size(request: Request) -> tuple[int | None, int | None]:
    """The width and height where the request gives them, once they have been checked."""
    return request.width and int(request.width), request.height and int(request.height)


def _require_companions(request: Request) -> None:
    """Refuse a setting that means nothing without another, or nothing beside it."""
    has_image, has_mask, extends = (each is not None for each in (request.image, request.mask, request.outpaint))
    needs = (
        (request.is_hires, _ADD_HIRES, "hires_steps hires_sampler hires_scheduler hires_prompt hires_negative_prompt"),
        (has_image, "an image. Add the picture to repaint with -i", "mask"),
        (has_image, f"{_ADD_IMAGE}; hires fix has its own strength", "strength"),
        (has_image, _ADD_IMAGE, "outpaint resize_mode"),
        (has_mask, _ADD_MASK, "only_masked invert_mask masked_content"),
        (has_mask or extends, _ADD_MASK, "mask_blur"),
        (request.only_masked, "--only-masked. Add that", "mask_padding"),
        (has_image or request.is_hires, "a picture to redraw. Add one with -i, or use --hires-scale", "tile_size"),
        (request.tile_size is not None, "a tile size. Add one with --tile-size", "tile_overlap"),
    )
    for present, lacking, names in needs:
        for name in () if present else names.split():
            value = getattr(request, name)
            if bool(value) if name.startswith("hires") else value is not None and value is not False:
                raise RequestError(f"{_called(name)} was given without {lacking}.")
    if has_image and request.is_hires and (has_mask or extends or request.strength is not None):
        raise RequestError(
            "Hires fix takes the image as it is, in place of a first pass. "
            "Drop the mask, outpaint and strength, and use --hires-strength."
        )
    if extends and (has_mask or request.width or request.height):
        raise RequestError("Outpainting sets the size and the mask itself. Drop the width, height and mask.")
    if request.hires_scale is not None and (request.hires_width, request.hires_height) != (None, None):
        raise RequestError("A hires scale and a hires size were both given. Drop one of them.")


def _called(setting: str) -> str:
    return f"A {setting}" if setting in ("mask", "strength") else f"--{setting.replace('_', '-')}"


def _side(name: str, given: object, step: int) -> int | None:
    side = whole(name, given, step, MAX_SIZE, default=0)
    if spare := side % step:
        raise RequestError(
            f"The {name} {side} is not a multiple of {step}. Use {side - spare} or {side - spare + step}."
        )
    return side or None


def _hires_sizes(request: Request, first: Size, step: int, cell: int) -> tuple[Size, Size]:
    """The second pass's size, and the size in the first one's proportions that covers it."""
    asked = _side("hires width", request.hires_width, step), _side("hires height", request.hires_height, step)
    if request.hires_scale is None:
        width, height = size_in_proportion(first, *asked, step)
    else:
        scale = real("hires scale", request.hires_scale, 1, MAX_HIRES_SCALE, default=2)
        width, height = (int(side * scale) // step * step for side in first)
    covering = (width, height)
    if None not in asked:
        own = size_in_proportion(first, None, height, cell)[0], size_in_proportion(first, width, None, cell)[1]
        covering = max(width, own[0]), max(height, own[1])
    if max(covering) > MAX_SIZE:
        size = "{}x{}".format(*covering)
        raise RequestError(f"Hires fix would make {size}; a side is at most {MAX_SIZE}. Lower the scale.")
    return (width, height), covering


def _framing(request: Request) -> Framing:
    only_masked, margins, blur = switch("only_masked", request.only_masked), None, request.mask_blur
    if request.outpaint is not None:
        given = several("outpaint", request.outpaint, ("LEFT", "TOP", "RIGHT", "BOTTOM"))
        left, top, right, bottom = (whole("outpaint margin", each, 0, MAX_SIZE, default=0) for each in given)
        if not any(margins := (left, top, right, bottom)):
            raise RequestError("The outpaint adds nothing. Give a side some pixels, as in --outpaint 0,0,256,0.")
    blurs = several("mask blur", blur, "XY") if isinstance(blur, list | tuple) else (blur, blur)
    across, down = (whole("mask blur", each, 0, MAX_BLUR, default=_REGION_BLUR * only_masked) for each in blurs)
    padding = whole("mask padding", request.mask_padding, 0, MAX_SIZE, default=_REGION_PADDING)
    return Framing(
        resize_mode=one_of("resize mode", request.resize_mode, RESIZE_MODES),
        inverted=switch("invert_mask", request.invert_mask),
        blur=(across, down),
        fill=one_of("masked content", request.masked_content, MASKED_CONTENTS) == "fill",
        padding=padding if only_masked else None,
        margins=margins,
        tiled=request.tile_size is not None,
    )


def _tiles(request: Request, size: Size, step: int, mask: Image.Image | None) -> Tiles | None:
    if (side := _side("tile size", request.tile_size, step)) is None:
        return None
    overlap = whole("tile overlap", request.tile_overlap, 0, side // 2, default=side // 8)
    tiles = Tiles(size, side, min(overlap + -overlap % step, side // 2 // step * step), step, mask)
    if tiles.covering > MAX_TILES:
        raise RequestError(f"That makes {tiles.covering:,} tiles, and the most is {MAX_TILES:,}. Raise --tile-size.")
    return tiles
