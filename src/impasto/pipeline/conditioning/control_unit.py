"""One `Control` of a request, checked: its picture and settings, whichever kind of model is to read them."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from impasto.checkpoints.control_type import find_control_type, spelled_type
from impasto.errors import RequestError
from impasto.models.canny import canny
from impasto.pipeline.checks import check_location, switch
from impasto.pipeline.conditioning.gains import Influence
from impasto.pipeline.images.read import on_white, read_picture
from impasto.pipeline.images.resize import same_shape
from impasto.pipeline.images.source import Source
from impasto.pipeline.png_text.syntax import plain, title
from impasto.pipeline.request import Control, Request

MAX_CONTROLS = 8
# Each mode's name in A1111.
MODES = {"balanced": "Balanced", "prompt": "My prompt is more important", "controlnet": "ControlNet is more important"}
_CANNY = re.compile(r"canny(?::(\d{1,4}):(\d{1,4}))?")
_USUAL_THRESHOLDS = (100, 200)


@dataclass(frozen=True, eq=False)
class ControlUnit:
    number: int  # among the request's, from 0
    picture: Image.Image  # as it was given
    influence: Influence
    thresholds: tuple[int, int] | None  # Canny's, if it runs
    mode: str
    crop_to_mask: bool = True
    _fitted: dict[tuple[int, int], NDArray[np.uint8]] = field(default_factory=dict)  # every tile asks for the whole

    def pixels(self, size: tuple[int, int]) -> NDArray[np.uint8]:
        """The picture as [height, width, 3]. Edges are found at this size, so they stay one pixel wide."""
        if size not in self._fitted:
            pixels = np.asarray(ImageOps.fit(on_white(self.picture), size, Image.Resampling.LANCZOS))
            self._fitted[size] = canny(pixels, *self.thresholds)[..., None].repeat(3, -1) if self.thresholds else pixels
        return self._fitted[size]

    def notes(self, name: str, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        (width, height), notes = self.picture.size, self.influence.notes(name, steps)
        if same_shape(self.picture.size, size):
            return notes
        shape = f"{size[0]}x{size[1]}"
        return [f"The picture for {name} is {width}x{height}, so it is cropped to the shape of {shape}.", *notes]

    def task(self, name: str, given: object, tasks: Mapping[str, int]) -> str:
        """The kind of hint, among those of a union ControlNet. `given` is the control's type."""
        kind = "plain" if given is None else spelled_type(given)
        kind = "canny" if kind == "plain" and self.thresholds else "inpaint" if kind.startswith("inpaint") else kind
        if kind not in tasks:
            raise RequestError(
                f"{name} is a union ControlNet, which has to be told what its picture shows. "
                f"Pass --control-type with one of: {', '.join(tasks)}."
            )
        return kind

    def require_plain(self, name: str, given: object) -> None:
        """Refuse the modes and types that only a UNet's ControlNet has. `given` is the control's type."""
        kind = find_control_type(given or "plain")
        if own := f"mode {self.mode}" if self.mode != "balanced" else f"type {kind}" if kind != "plain" else None:
            raise RequestError(f"The control {own} is for the ControlNets of UNets, and {name} is not one. Drop it.")

    def png_fields(self, name: str, digest: str | None, kind: str | None = None) -> Mapping[str, object]:
        """One unit, as A1111's ControlNet extension writes it."""
        low, high = self.thresholds or (None, None)
        unit = {
            "Module": "canny" if self.thresholds else "none",
            "Model": title(plain(name), digest),
            "Weight": self.influence.weight,
            "Resize Mode": "Crop and Resize",
            "Threshold A": low,
            "Threshold B": high,
            "Guidance Start": self.influence.start,
            "Guidance End": self.influence.end,
            "Pixel Perfect": True,
            "Control Mode": MODES[self.mode],
            "Control Type": kind,
            "Inpaint Crop Input Image": None if self.crop_to_mask else False,
        }
        text = ", ".join(f"{key}: {value}" for key, value in unit.items() if value is not None)
        return {f"ControlNet {self.number}": text}


def controls_of(request: Request) -> list[Control]:
    given: object = request.control
    controls = [given] if isinstance(given, Control) else [] if given is None else given
    if not isinstance(controls, list | tuple) or not all(isinstance(control, Control) for control in controls):
        raise RequestError(f"The control must be an impasto.Control or a list of them, not {reprlib.repr(given)}.")
    if len(controls) > MAX_CONTROLS:
        raise RequestError(f"{len(controls)} ControlNets were given, and the most is {MAX_CONTROLS}.")
    for control in controls:
        check_location("ControlNet", control.model)
    return list(controls)


def open_unit(number: int, control: Control, source: Source | None) -> ControlUnit:
    influence = Influence.of(control, "control", "A ControlNet")
    thresholds = _thresholds(control.preprocessor)
    if (mode := str(control.mode).lower()) not in MODES:
        raise RequestError(f"Unknown control mode {mode[:60]!r}. Choose from {', '.join(MODES)}.")
    picture = read_picture(control.image, "control picture")
    follows = switch("crop_to_mask", control.crop_to_mask) or not (source and source.region)
    if source and follows:  # a control picture is usually made from the image, so it loses the same edges
        picture = source.framed_alike(picture)
    return ControlUnit(number, picture, influence, thresholds, mode, follows)


def _thresholds(preprocessor: object) -> tuple[int, int] | None:
    name = str(preprocessor).lower()
    if name == "none":
        return None
    if not (match := _CANNY.fullmatch(name)):
        raise RequestError(f"Unknown preprocessor {name[:60]!r}. Choose none, canny, or canny:LOW:HIGH.")
    return (int(match[1]), int(match[2])) if match[1] else _USUAL_THRESHOLDS
