"""The picture that a job starts from, brought to the job's size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from impasto.engines.profile import MAX_SIZE
from impasto.errors import RequestError
from impasto.pipeline.images.mask import HALF, read_mask
from impasto.pipeline.images.read import GivenPicture, on_white, read_picture

_MOST_STRENGTH = 0.999
_LARGE = 4  # times the area that the model was trained on

Size = tuple[int, int]


@dataclass(frozen=True)
class Source:
    picture: Image.Image  # RGB
    mask: Image.Image | None  # grey, white where it is repainted
    strength: float
    notes: tuple[str, ...]
    own_size: Size | None  # of the picture as it was given, if it is only trimmed or padded, and not scaled

    def steps_run(self, steps: int) -> int:
        """How many of a schedule's last steps are run, as in A1111."""
        return int(min(self.strength, _MOST_STRENGTH) * steps) + 1

    def trimmed_alike(self, other: Image.Image) -> Image.Image:
        """Another picture of the same size as this one was, with the same edges trimmed or padded."""
        return _reframed(other, self.picture.size) if other.size == self.own_size else other

    def unpadded(self, result: Image.Image) -> Image.Image:
        size = tuple(map(min, self.own_size or result.size, result.size))
        return result if size == result.size else result.crop((0, 0, size[0], size[1]))


def open_source(
    image: GivenPicture,
    mask: GivenPicture | None,
    strength: float,
    asked: tuple[int | None, int | None],
    step: int,
    native: int,
) -> Source:
    """`asked` are the width and height, where they were given. The others follow from the picture's."""
    original = on_white(read_picture(image, "image"))
    size, notes = size_in_proportion(original.size, *asked, step), []
    if retouched := mask is not None and asked == (None, None):  # every pixel outside the mask has to come back
        size = (original.width + -original.width % step, original.height + -original.height % step)
    if max(size) > MAX_SIZE:
        raise RequestError(
            f"The image would make {size[0]}x{size[1]}; a side is at most {MAX_SIZE}. Give a smaller width or height."
        )
    # Cutting a few pixels off leaves the others as they are, which resampling would not.
    trimmed = retouched or all(0 <= own - side < step for own, side in zip(original.size, size, strict=True))
    if size != original.size and not retouched:
        how = "trimmed" if trimmed else "scaled and cropped"
        notes.append(f"The image is {how} from {original.width}x{original.height} to {size[0]}x{size[1]}.")
    if asked == (None, None) and size[0] * size[1] > _LARGE * native**2:
        notes.append(f"The model is made for about {native}x{native}. A smaller width or height is much faster.")

    def fitted(picture: Image.Image, method: Image.Resampling) -> Image.Image:
        return _reframed(picture, size) if trimmed else ImageOps.fit(picture, size, method)

    repainted = None
    if mask is not None:
        whole, said = read_mask(mask, original)
        repainted, notes = fitted(whole, Image.Resampling.BILINEAR), notes + said
        if np.asarray(repainted).max() < HALF:
            raise RequestError("The mask marks nothing to repaint. Paint the parts that should change white.")
    picture = fitted(original, Image.Resampling.LANCZOS)
    return Source(picture, repainted, strength, tuple(notes), original.size if trimmed else None)


def _reframed(picture: Image.Image, size: Size) -> Image.Image:
    """The picture with its last row and column repeated up to a larger size, or its middle at a smaller one."""
    if size[0] > picture.width or size[1] > picture.height:
        margins = [(0, size[1] - picture.height), (0, size[0] - picture.width), (0, 0)]
        pixels = np.asarray(picture)
        return Image.fromarray(np.pad(pixels, margins[: pixels.ndim], "edge"))
    left, top = (picture.width - size[0]) // 2, (picture.height - size[1]) // 2
    return picture.crop((left, top, left + size[0], top + size[1]))


def size_in_proportion(own: Size, width: int | None, height: int | None, step: int) -> Size:
    """The sides that are given, and the others in a picture's proportions."""
    given, of = (width, own[0]) if width else (height, own[1]) if height else (1, 1)
    across, down = (max(step, side * given // of // step * step) for side in own)
    return width or across, height or down
