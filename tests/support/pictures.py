"""Say what a picture of flat shapes on a plain background shows, from its pixels alone."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

UNKNOWN = "unknown"

_COLOURS = {
    "red": (240, 15, 15),
    "orange": (255, 150, 0),
    "yellow": (255, 245, 15),
    "green": (15, 150, 30),
    "blue": (15, 45, 245),
    "purple": (135, 20, 150),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
_COLOUR_TOLERANCE = 75  # distances are in RGB, 0..255
_CONTRAST = 50  # under half the distance between the two nearest colours
_SMALLEST = 0.004  # of the picture's area; less is a speck
_LEAST_OVERLAP = 0.8


class Description(NamedTuple):
    background: str
    shapes: list[tuple[str, str]]  # (colour, shape), from left to right


def describe(image):
    """`image` is a Pillow image or an array [height, width, 3] in 0..255. What fits no name is "unknown"."""
    pixels = ndimage.gaussian_filter(np.asarray(image, np.float32)[..., :3], (0.7, 0.7, 0))
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    contrast = np.linalg.norm(pixels - background, axis=-1)
    labels, _ = ndimage.label(ndimage.binary_opening(contrast > _CONTRAST))
    found = []
    for number, box in enumerate(ndimage.find_objects(labels), 1):
        region = labels[box] == number
        if region.sum() < _SMALLEST * labels.size:
            continue
        depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
        colour = np.median(pixels[box][depth >= depth.max() / 3], axis=0)
        # A soft edge lies where the colour is half way to the background's.
        body = region & (np.linalg.norm(pixels[box] - colour, axis=-1) < contrast[box])
        found.append((box[1].start + box[1].stop, _colour_name(colour), _shape_name(body)))
    return Description(_colour_name(background), [(colour, shape) for _, colour, shape in sorted(found)])


def _colour_name(rgb):
    distance, name = min((np.linalg.norm(rgb - reference), name) for name, reference in _COLOURS.items())
    return name if distance < _COLOUR_TOLERANCE else UNKNOWN


def _shape_name(mask):
    """The upright shape that overlaps the mask best once they have the same centre and area."""
    if not mask.any():
        return UNKNOWN
    mask = np.pad(mask, max(mask.shape) // 2)
    y, x = np.indices(mask.shape) - np.reshape(ndimage.center_of_mass(mask), (2, 1, 1))
    radius, angle = np.hypot(x, y), np.arctan2(x, -y)

    def overlap(outline):
        reach = radius / outline
        ideal = reach <= np.partition(reach.ravel(), mask.sum())[mask.sum()]
        return (ideal & mask).sum() / (ideal | mask).sum()

    outlines = {
        "circle": 1.0,
        "square": _outline(angle - np.pi / 4, 4, np.cos(np.pi / 4)),
        "triangle": _outline(angle, 3, np.cos(np.pi / 3)),
        "star": _outline(angle, 5, 0.48),
    }
    best, name = max((overlap(outline), name) for name, outline in outlines.items())
    return name if best >= _LEAST_OVERLAP else UNKNOWN


def _outline(angle, points, waist):
    """The radius at each angle of a figure with `points` corners at radius 1, and radius `waist` half way between."""
    half = np.pi / points
    turn = np.abs((angle + half) % (2 * half) - half)
    return waist * np.sin(half) / (np.sin(turn) + waist * np.sin(half - turn))
