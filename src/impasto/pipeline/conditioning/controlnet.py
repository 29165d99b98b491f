"""ControlNets: the picture that one is given, its place beside the UNet, and the steps at which it runs."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.hashing import controlnet_hash
from impasto.checkpoints.loading import open_controlnet
from impasto.errors import RequestError
from impasto.families.base import Architecture
from impasto.graph.builder import Rewrite
from impasto.graph.values import Rate, Value
from impasto.models.canny import canny
from impasto.models.config import ControlNetConfig
from impasto.models.controlnet import adding_residuals, controlnet, gain_name, hint_encoder
from impasto.pipeline.checks import check_location, real
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.read import on_white, read_picture
from impasto.pipeline.images.source import Source
from impasto.pipeline.png_text.syntax import plain, title
from impasto.pipeline.request import Control, Request
from impasto.pipeline.stages import DenoiserStage, Wiring, substituted
from impasto.runtime.stage import Part, PartId, RoutineId
from impasto.tensors.stored import Floats, Tensors

MAX_CONTROLS = 8
MAX_WEIGHT = 10
_CANNY = re.compile(r"canny(?::(\d{1,4}):(\d{1,4}))?")
_USUAL_THRESHOLDS = (100, 200)
_SHAPE_TOLERANCE = 0.02
_HINT = "hint"  # the part that encodes the picture


@dataclass(frozen=True)
class ControlWiring(Wiring):
    number: int  # among the job's ControlNets, from 0
    config: ControlNetConfig

    title = "a ControlNet"

    @property
    def network(self) -> str:
        return f"controlnet {self.number + 1}"

    @property
    def networks(self) -> Sequence[str]:
        return (self.network,)

    def rewrite(self) -> Rewrite:
        return adding_residuals(self.number)

    def call_parts(self, stage: DenoiserStage, call: int, ports: Mapping[str, Value]) -> Iterable[Part]:
        images, height, width, tokens, paired = stage.shape(call)
        graph = controlnet(self.config, images, height, width, tokens, paired=paired, control=self.number)
        linked = substituted(graph, {value: ports[name] for name, value in graph.outputs.items()})
        return [stage.call_part(self.network, call, linked)]

    def setup_parts(self, stage: DenoiserStage) -> Iterable[Part]:
        return [Part(stage.slot(self.network), hint_encoder(self.config, 1, stage.height, stage.width), _HINT)]


class ControlSteering(Steering):
    def __init__(self, wiring: ControlWiring, picture: Array, gains: Sequence[float], denoiser: Denoiser) -> None:
        """`picture` is [1, height, width, 3] in 0..1. `gains` are each step's; at 0 the network is not run."""
        self._backend, (planned, self._program) = denoiser.backend, denoiser.bound
        self._gains, self._gain = [gains[each.step] for each in denoiser.evaluations], math.nan
        self._gain_port = denoiser.calls[0].inputs[gain_name(wiring.number)]
        self._runners = [denoiser.runner(wiring.network, call) for call in range(len(denoiser.calls))]

        routine = RoutineId(PartId(wiring.network, _HINT), Rate.JOB)
        self._program.write(planned.inputs[routine]["pixels"], picture)
        self._program.run(routine)
        hint = self._program.read(planned.graphs[routine].outputs["hint"])
        for runner in self._runners:
            runner.write("hint", hint)
        if not self._gains[0]:  # the UNet multiplies by 0 whatever the arena holds, which may be NaN
            zero = self._backend.upload(np.zeros(1, np.float32))
            for residual in self._runners[0].outputs.values():
                self._program.write(residual, zero)

    def before(self, call: int, latent: Array, made: int) -> None:
        if (gain := self._gains[made]) != self._gain:
            self._gain = gain
            self._program.write(self._gain_port, self._backend.upload(np.full((1, 1), gain, np.float32)))
        if gain:
            self._runners[call].run(latent, made)


@dataclass(frozen=True, eq=False)
class ControlNet(Conditioner):
    number: int
    addon: Addon[ControlNetConfig]
    digest: str | None
    picture: Image.Image  # RGB, as it was given
    weight: float
    start: float
    end: float
    thresholds: tuple[int, int] | None  # Canny's, if it runs

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        return {self.wiring.network: self.addon.tensors}

    @property
    def wiring(self) -> ControlWiring:
        return ControlWiring(self.number, self.addon.config)

    @property
    def suspect(self) -> str:
        return f"the ControlNet {self.addon.name}"

    def prepare(self, context: PassContext) -> Steer:
        gains = [self.gain(step, context.steps) for step in range(context.steps)]
        return partial(ControlSteering, self.wiring, context.backend.upload(self.hint(*context.size)), gains)

    def hint(self, width: int, height: int) -> Floats:
        """The picture as [1, height, width, 3] in 0..1. Edges are found at this size, so they stay one pixel wide."""
        pixels = np.asarray(ImageOps.fit(self.picture, (width, height), Image.Resampling.LANCZOS))
        if self.thresholds:
            pixels = canny(pixels, *self.thresholds)[..., None].repeat(3, axis=-1)
        return (pixels[..., ::-1] if self.addon.config.bgr else pixels)[None].astype(np.float32) / np.float32(255)

    def gain(self, step: int, steps: int) -> float:
        """A ControlNet runs in the steps that lie wholly inside its range, as in diffusers."""
        return 0.0 if step / steps < self.start or (step + 1) / steps > self.end else self.weight

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        name, (width, height), notes = self.addon.name, self.picture.size, []
        if abs(width * size[1] / (height * size[0]) - 1) > _SHAPE_TOLERANCE:
            notes.append(
                f"The picture for {name} is {width}x{height}, so it is cropped to the shape of {size[0]}x{size[1]}."
            )
        if self.weight and not any(self.gain(step, count) for count in steps for step in range(count)):
            notes.append(f"{name} has no effect: no whole step lies between {self.start:g} and {self.end:g}.")
        return notes

    def png_fields(self) -> Mapping[str, object]:
        """One unit, as A1111's ControlNet extension writes it."""
        low, high = self.thresholds or (None, None)
        unit = {
            "Module": "canny" if self.thresholds else "none",
            "Model": title(plain(self.addon.name), self.digest),
            "Weight": self.weight,
            "Resize Mode": "Crop and Resize",
            "Threshold A": low,
            "Threshold B": high,
            "Guidance Start": self.start,
            "Guidance End": self.end,
            "Pixel Perfect": True,
            "Control Mode": "Balanced",
        }
        text = ", ".join(f"{key}: {value}" for key, value in unit.items() if value is not None)
        return {f"ControlNet {self.number}": text}


def open_controlnets(
    request: Request, architecture: Architecture, source: Source | None, files: FileCache
) -> list[Conditioner]:
    given: object = request.control
    controls = [given] if isinstance(given, Control) else [] if given is None else given
    if not isinstance(controls, list | tuple) or not all(isinstance(control, Control) for control in controls):
        raise RequestError(f"The control must be an impasto.Control or a list of them, not {reprlib.repr(given)}.")
    if len(controls) > MAX_CONTROLS:
        raise RequestError(f"{len(controls)} ControlNets were given, and the most is {MAX_CONTROLS}.")
    return [_open(number, control, architecture, source, files) for number, control in enumerate(controls)]


def _open(
    number: int, control: Control, architecture: Architecture, source: Source | None, files: FileCache
) -> ControlNet:
    check_location("ControlNet", control.model)
    weight = real("control weight", control.weight, 0, MAX_WEIGHT, default=1)
    start = real("control start", control.start, 0, 1, default=0)
    end = real("control end", control.end, 0, 1, default=1)
    if start >= end:
        raise RequestError(f"A ControlNet's start, {start:g}, must be below its end, {end:g}.")
    thresholds = _thresholds(control.preprocessor)
    addon = files.open(open_controlnet, control.model, architecture)
    picture = on_white(read_picture(control.image, "control picture"))
    if source:  # a control picture is usually made from the image, so it loses the same edges
        picture = source.trimmed_alike(picture)
    return ControlNet(number, addon, controlnet_hash(addon.path), picture, weight, start, end, thresholds)


def _thresholds(preprocessor: object) -> tuple[int, int] | None:
    name = str(preprocessor).lower()
    if name == "none":
        return None
    if not (match := _CANNY.fullmatch(name)):
        raise RequestError(f"Unknown preprocessor {name[:60]!r}. Choose none, canny, or canny:LOW:HIGH.")
    return (int(match[1]), int(match[2])) if match[1] else _USUAL_THRESHOLDS
