"""ControlNets: the picture that one is given, its place beside the UNet, and the steps at which it runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.control_type import MASKED_VALUES, ControlType, control_type_of, find_control_type
from impasto.checkpoints.hashing import controlnet_hash
from impasto.families.base import DENOISER
from impasto.families.sd.controlnet import UNION_TASKS, on_unet
from impasto.graph.builder import Rewrite
from impasto.graph.values import Rate, Value
from impasto.models.config import ControlNetConfig
from impasto.models.controlnet import TASK_TABLE, adding_residuals, controlnet, gain_name, hint_encoder, residual_name
from impasto.models.embeddings import timestep_embedding
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.conditioning.control_unit import ControlUnit
from impasto.pipeline.conditioning.gains import GainSteering
from impasto.pipeline.denoiser import Denoiser, Role, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.mask import HALF
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Control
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
        return control_network(self.number)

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


PLAIN_RULE = ResidualRule(pooled=False, softened=False, spares_negative=False)


class ControlSteering(GainSteering):
    """Runs a ControlNet before each call of the denoiser. At a gain of 0 it is not run."""

    def __init__(self, number: int, gains: Sequence[float], rule: ResidualRule, denoiser: Denoiser) -> None:
        super().__init__(gain_name(number), gains, denoiser)
        self.runners = [denoiser.runner(control_network(number), call) for call in range(len(denoiser.calls))]
        self._rule, roles = rule, [list(denoiser.roles(call)) for call in range(len(denoiser.calls))]
        self._spared = [rule.spares_negative and own == [Role.NEGATIVE] for own in roles]
        self._negatives = slice(1, None, len(roles[0])) if Role.NEGATIVE in roles[0] else None  # in a shared call
        outputs = self.runners[0].outputs
        self._residuals = [outputs[residual_name(number, index)] for index in range(len(outputs))]
        if not self._gains[0]:  # the denoiser multiplies by 0 whatever the arena holds, which may be NaN
            zero = self._backend.upload(np.zeros(1, np.float32))
            for residual in self._residuals:
                self._program.write(residual, zero)

    def gain(self, call: int, made: int) -> float:
        return 0.0 if self._spared[call] else self._gains[made]

    def before(self, call: int, latent: Array, made: int) -> None:
        super().before(call, latent, made)
        if self.gain(call, made):
            self.runners[call].run(latent, made)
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
class ControlNetwork(Conditioner):
    """A control that is a network of its own."""

    unit: ControlUnit
    addon: Addon[Any]
    task: str | None  # the kind of hint, for a union ControlNet

    @property
    def network(self) -> str:
        return control_network(self.unit.number)

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        return {self.network: self.addon.tensors}

    @property
    def suspect(self) -> str:
        return f"the ControlNet {self.addon.name}"

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        return self.unit.notes(self.addon.name, size, steps)

    def png_fields(self) -> Mapping[str, object]:
        return self.unit.png_fields(self.addon.name, controlnet_hash(self.addon.path), self.task)


@dataclass(frozen=True, eq=False)
class ControlNet(ControlNetwork):
    type: ControlType
    hole: Image.Image | None  # grey, white where an inpainting ControlNet is not shown the picture

    @property
    def wiring(self) -> ControlWiring:
        return ControlWiring(self.unit.number, self.addon.config)

    def prepare(self, context: PassContext) -> Steer:
        config, pooled = self.addon.config, self.type == "shuffle"
        rule = ResidualRule(pooled, self.unit.mode != "balanced", pooled or self.unit.mode == "controlnet")
        inputs = {"pixels": self.hint(context)}
        if self.task:
            index = UNION_TASKS[self.task]
            inputs["task"] = self.addon.tensors[TASK_TABLE].read()[index].astype(np.float32)
            inputs["tasks"] = timestep_embedding([n == index for n in range(config.tasks)], config.task_width).ravel()
        uploaded = {name: context.backend.upload(array) for name, array in inputs.items()}
        return partial(self._start, uploaded, self.unit.influence.gains(context.steps), rule)

    def hint(self, context: PassContext) -> Floats:
        """The picture as [1, height, width, 3] in 0..1."""
        pixels = context.cut(self.unit.pixels(context.whole))
        hint = (pixels[..., ::-1] if self.addon.config.bgr else pixels).astype(np.float32) / np.float32(255)
        if self.hole:
            hole = ImageOps.fit(self.hole, context.whole, Image.Resampling.BILINEAR)
            hint[context.cut(np.asarray(hole)) >= HALF] = MASKED_VALUES[self.type]
        return hint[None]

    def png_fields(self) -> Mapping[str, object]:
        kind = self.task or (None if self.type == "plain" else self.type)
        return self.unit.png_fields(self.addon.name, controlnet_hash(self.addon.path), kind)

    def _start(
        self, inputs: Mapping[str, Array], gains: Sequence[float], rule: ResidualRule, denoiser: Denoiser
    ) -> Steering:
        """The hint is embedded once, for all steps."""
        steering, (planned, program) = ControlSteering(self.unit.number, gains, rule, denoiser), denoiser.bound
        routine = RoutineId(PartId(self.network, _HINT), Rate.JOB)
        for name, port in planned.inputs[routine].items():
            program.write(port, inputs[name])
        program.run(routine)
        given = {**inputs, "hint": program.read(planned.graphs[routine].outputs["hint"])}
        for runner in steering.runners:
            for name, array in given.items():
                runner.write(name, array)
        return steering


def control_network(number: int) -> str:
    return f"controlnet {number + 1}"


def unet_controlnet(
    unit: ControlUnit,
    control: Control,
    addon: Addon[ControlNetConfig],
    model: Model,
    source: Source | None,
    files: FileCache,
) -> ControlNet:
    task, kind = (
        None,
        files.open(control_type_of, addon.path) if control.type is None else find_control_type(control.type),
    )
    if count := addon.config.tasks:
        task = unit.task(addon.name, control.type, {name: at for name, at in UNION_TASKS.items() if at < count})
        kind = "inpaint-black" if task == "inpaint" else "plain"
    if addon.patches_unet:  # without a checkpoint, its size is reckoned from the graph
        unet = model.tensors.get(DENOISER)
        addon = replace(addon, tensors=on_unet(addon.config, addon.tensors, unet) if unet else {})
    return ControlNet(unit, addon, task, kind, _hole(unit.picture, source) if kind in MASKED_VALUES else None)


def _hole(picture: Image.Image, source: Source | None) -> Image.Image:
    """What an inpainting ControlNet is to fill: the job's mask or, without one, what is transparent in its picture."""
    return source.mask if source and source.mask else ImageOps.invert(picture.convert("RGBA").getchannel("A"))
