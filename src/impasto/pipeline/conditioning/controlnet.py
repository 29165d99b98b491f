"""ControlNets: what a user asks of one, the picture that it is given, and the steps at which it runs."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from impasto._files import Location
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.hashing import controlnet_hash
from impasto.checkpoints.loading import open_controlnet
from impasto.errors import RequestError
from impasto.models.canny import canny
from impasto.models.config import Architecture, ControlNetConfig
from impasto.pipeline.checks import check_location, real
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.read import GivenPicture, on_white, read_picture

MAX_CONTROLS = 8
MAX_WEIGHT = 10
_CANNY = re.compile(r"canny(?::(\d{1,4}):(\d{1,4}))?")
_USUAL_THRESHOLDS = (100, 200)
_SHAPE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Control:
    """A ControlNet and its picture. It acts from `start` to `end`, as shares of each pass's steps."""

    model: Location
    image: GivenPicture
    _: KW_ONLY
    weight: float = 1.0
    start: float = 0.0
    end: float = 1.0
    preprocessor: str | None = None  # "canny", or with thresholds "canny:100:200"


@dataclass(frozen=True)
class OpenControl:
    addon: Addon[ControlNetConfig]
    digest: str | None
    picture: Image.Image  # RGB, as it was given
    weight: float
    start: float
    end: float
    thresholds: tuple[int, int] | None  # Canny's, if it runs

    def hint(self, width: int, height: int) -> NDArray[np.float32]:
        """[1, height, width, 3] in 0..1. Edges are found at the pass's own size, so they stay one pixel wide."""
        pixels = np.asarray(ImageOps.fit(self.picture, (width, height), Image.Resampling.LANCZOS))
        if self.thresholds:
            pixels = canny(pixels, *self.thresholds)[..., None].repeat(3, axis=-1)
        return (pixels[..., ::-1] if self.addon.config.bgr else pixels)[None].astype(np.float32) / np.float32(255)

    def gain(self, step: int, steps: int) -> float:
        """It runs in the steps that lie wholly inside its range, as in diffusers."""
        return 0.0 if step / steps < self.start or (step + 1) / steps > self.end else self.weight

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        """`steps` are each pass's."""
        name, (width, height), notes = self.addon.name, self.picture.size, []
        if abs(width * size[1] / (height * size[0]) - 1) > _SHAPE_TOLERANCE:
            notes.append(
                f"The picture for {name} is {width}x{height}, so it is cropped to the shape of {size[0]}x{size[1]}."
            )
        if self.weight and not any(self.gain(step, count) for count in steps for step in range(count)):
            notes.append(f"{name} has no effect: no whole step lies between {self.start:g} and {self.end:g}.")
        return notes


def open_controls(given: object, architecture: Architecture, shelf: FileCache) -> tuple[OpenControl, ...]:
    controls = [given] if isinstance(given, Control) else [] if given is None else given
    if not isinstance(controls, list | tuple) or not all(isinstance(control, Control) for control in controls):
        raise RequestError(f"The control must be an impasto.Control or a list of them, not {reprlib.repr(given)}.")
    if len(controls) > MAX_CONTROLS:
        raise RequestError(f"{len(controls)} ControlNets were given, and the most is {MAX_CONTROLS}.")
    return tuple(_open(control, architecture, shelf) for control in controls)


def _open(control: Control, architecture: Architecture, shelf: FileCache) -> OpenControl:
    check_location("ControlNet", control.model)
    weight = real("control weight", control.weight, 0, MAX_WEIGHT, default=1)
    start, end = (
        real("control start", control.start, 0, 1, default=0),
        real("control end", control.end, 0, 1, default=1),
    )
    if start >= end:
        raise RequestError(f"A ControlNet's start, {start:g}, must be below its end, {end:g}.")
    thresholds = _thresholds(control.preprocessor)
    addon = shelf.open(open_controlnet, control.model, architecture)
    picture = on_white(read_picture(control.image, "control picture"))
    return OpenControl(addon, controlnet_hash(addon.path), picture, weight, start, end, thresholds)


def _thresholds(preprocessor: object) -> tuple[int, int] | None:
    name = str(preprocessor).lower()
    if name == "none":
        return None
    if not (match := _CANNY.fullmatch(name)):
        raise RequestError(f"Unknown preprocessor {name[:60]!r}. Choose none, canny, or canny:LOW:HIGH.")
    return (int(match[1]), int(match[2])) if match[1] else _USUAL_THRESHOLDS
