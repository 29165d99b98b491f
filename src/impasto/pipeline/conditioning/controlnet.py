"""ControlNets: the picture that one is given, its place beside the UNet, and the steps at which it runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.control_type import MASKED_VALUES, ControlType, control_type_of, find_control_type
from impasto.checkpoints.hashing import controlnet_hash
from impasto.checkpoints.loading import open_controlnet
from impasto.families.base import Architecture
from impasto.graph.builder import Rewrite
from impasto.graph.values import Rate, Value
from impasto.models.config import ControlNetConfig
from impasto.models.controlnet import adding_residuals, controlnet, gain_name, hint_encoder, residual_name
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.conditioning.control_unit import ControlUnit, controls_of, open_unit
from impasto.pipeline.denoiser import Denoiser, Role, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.mask import HALF
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Control, Request
from impasto.pipeline.stages import DenoiserStage, Wiring, substituted
from impasto.runtime.stage import Part, PartId, RoutineId
from impasto.tensors.stored import Floats, Tensors

_SOFTENING, _LAST_RESIDUAL = 0.825, 12  # A1111 weakens each residual by this for every place before SD 1's last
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
        images, height, width, tokens, paired, *_ = stage.shape(call)
        graph = controlnet(self.config, images, height, width, tokens, paired=paired, control=self.number)
        linked = substituted(graph, {value: ports[name] for name, value in graph.outputs.items()})
        return [stage.call_part(self.network, call, linked)]

    def setup_parts(self, stage: DenoiserStage) -> Iterable[Part]:
        return [Part(stage.slot(self.network), hint_encoder(self.config, 1, stage.height, stage.width), _HINT)]


class ResidualRule(NamedTuple):
    """What happens to the residuals between the ControlNet and the UNet."""

    pooled: bool  # each is replaced by its mean over the picture
    softened: bool  # those of the finer levels are weaker
    spares_negative: bool


class ControlSteering(Steering):
    def __init__(
        self, wiring: ControlWiring, picture: Array, gains: Sequence[float], rule: ResidualRule, denoiser: Denoiser
    ) -> None:
        """`picture` is the hint, [1, height, width, 3]. `gains` are each step's; at 0 the network is not run."""
        self._backend, (planned, self._program) = denoiser.backend, denoiser.bound
        self._gains, self._gain = [gains[each.step] for each in denoiser.evaluations], math.nan
        self._gain_port = denoiser.calls[0].inputs[gain_name(wiring.number)]
        self._runners = [denoiser.runner(wiring.network, call) for call in range(len(denoiser.calls))]
        self._rule, roles = rule, [list(denoiser.roles(call)) for call in range(len(denoiser.calls))]
        self._spared = [rule.spares_negative and own == [Role.NEGATIVE] for own in roles]
        self._negatives = slice(1, None, len(roles[0])) if Role.NEGATIVE in roles[0] else None  # in a shared call
        outputs = self._runners[0].outputs
        self._residuals = [outputs[residual_name(wiring.number, index)] for index in range(len(outputs))]

        routine = RoutineId(PartId(wiring.network, _HINT), Rate.JOB)
        self._program.write(planned.inputs[routine]["pixels"], picture)
        self._program.run(routine)
        hint = self._program.read(planned.graphs[routine].outputs["hint"])
        for runner in self._runners:
            runner.write("hint", hint)
        if not self._gains[0]:  # the UNet multiplies by 0 whatever the arena holds, which may be NaN
            zero = self._backend.upload(np.zeros(1, np.float32))
            for residual in self._residuals:
                self._program.write(residual, zero)

    def before(self, call: int, latent: Array, made: int) -> None:
        if (gain := 0.0 if self._spared[call] else self._gains[made]) != self._gain:
            self._gain = gain
            self._program.write(self._gain_port, self._backend.upload(np.full((1, 1), gain, np.float32)))
        if gain:
            self._runners[call].run(latent, made)
            self._apply_rule()

    def _apply_rule(self) -> None:
        for index, residual in enumerate(self._residuals):
            if self._rule.pooled:
                self._program.write(residual, self._program.read(residual).mean(axis=(1, 2), keepdims=True))
            if self._rule.softened:
                self._program.write(residual, _SOFTENING ** (_LAST_RESIDUAL - index) * self._program.read(residual))
            if self._rule.spares_negative and self._negatives:
                self._program.port(residual)[self._negatives] = 0


@dataclass(frozen=True, eq=False)
class ControlNet(Conditioner):
    unit: ControlUnit
    addon: Addon[ControlNetConfig]
    digest: str | None
    type: ControlType
    hole: Image.Image | None  # grey, white where an inpainting ControlNet is not shown the picture

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        return {self.wiring.network: self.addon.tensors}

    @property
    def wiring(self) -> ControlWiring:
        return ControlWiring(self.unit.number, self.addon.config)

    @property
    def suspect(self) -> str:
        return f"the ControlNet {self.addon.name}"

    def prepare(self, context: PassContext) -> Steer:
        gains = [self.gain(step, context.steps) for step in range(context.steps)]
        pooled = self.type == "shuffle"
        rule = ResidualRule(pooled, self.unit.mode != "balanced", pooled or self.unit.mode == "controlnet")
        return partial(ControlSteering, self.wiring, context.backend.upload(self.hint(context)), gains, rule)

    def hint(self, context: PassContext) -> Floats:
        """The picture as [1, height, width, 3] in 0..1."""
        pixels = context.cut(self.unit.pixels(context.whole))
        hint = (pixels[..., ::-1] if self.addon.config.bgr else pixels).astype(np.float32) / np.float32(255)
        if self.hole:
            hole = ImageOps.fit(self.hole, context.whole, Image.Resampling.BILINEAR)
            hint[context.cut(np.asarray(hole)) >= HALF] = MASKED_VALUES[self.type]
        return hint[None]

    def gain(self, step: int, steps: int) -> float:
        """A ControlNet runs in the steps that lie wholly inside its range, as in diffusers."""
        return 0.0 if step / steps < self.unit.start or (step + 1) / steps > self.unit.end else self.unit.weight

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        name, unit = self.addon.name, self.unit
        notes = unit.notes(name, size)
        if unit.weight and not any(self.gain(step, count) for count in steps for step in range(count)):
            notes.append(f"{name} has no effect: no whole step lies between {unit.start:g} and {unit.end:g}.")
        return notes

    def png_fields(self) -> Mapping[str, object]:
        return self.unit.png_fields(self.addon.name, self.digest, None if self.type == "plain" else self.type)


def open_controlnets(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    if (architecture := model.architecture).control_input:  # its controls are LoRAs
        return []
    return [_open(number, each, architecture, source, files) for number, each in enumerate(controls_of(request))]


def _open(
    number: int, control: Control, architecture: Architecture, source: Source | None, files: FileCache
) -> ControlNet:
    addon = files.open(open_controlnet, control.model, architecture)
    unit = open_unit(number, control, source)
    kind = files.open(control_type_of, addon.path) if control.type is None else find_control_type(control.type)
    hole = _hole(unit.picture, source) if kind in MASKED_VALUES else None
    return ControlNet(unit, addon, controlnet_hash(addon.path), kind, hole)


def _hole(picture: Image.Image, source: Source | None) -> Image.Image:
    """What an inpainting ControlNet is to fill: the job's mask or, without one, what is transparent in its picture."""
    return source.mask if source and source.mask else ImageOps.invert(picture.convert("RGBA").getchannel("A"))
