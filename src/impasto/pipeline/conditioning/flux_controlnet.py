"""FLUX.1's ControlNets, which are shown a picture's latent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Addon
from impasto.families.base import Architecture
from impasto.families.flux.base import Flux
from impasto.families.flux.controlnet import FLUX_TASKS
from impasto.graph.builder import Rewrite
from impasto.graph.values import Value
from impasto.models.flux import FluxConfig
from impasto.models.flux_controlnet import (
    CONTROL_ROTATIONS,
    MODE_TABLE,
    FluxControlConfig,
    adding_block_residuals,
    flux_controlnet,
)
from impasto.models.transformer import PATCH
from impasto.pipeline.conditioning.base import PassContext
from impasto.pipeline.conditioning.control_unit import ControlUnit
from impasto.pipeline.conditioning.controlnet import PLAIN_RULE, ControlNetwork, ControlSteering, control_network
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.images.autoencoder import signed
from impasto.pipeline.request import Control
from impasto.pipeline.stages import DenoiserStage, Wiring, substituted
from impasto.runtime.stage import Part


@dataclass(frozen=True)
class FluxControlWiring(Wiring):
    number: int  # among the job's controls, from 0
    config: FluxControlConfig
    model: FluxConfig

    title = "a ControlNet"

    @property
    def networks(self) -> Sequence[str]:
        return (control_network(self.number),)

    def rewrite(self) -> Rewrite:
        return adding_block_residuals(self.number, self.config.blocks, self.model)

    def call_parts(self, stage: DenoiserStage, call: int, ports: Mapping[str, Value]) -> Iterable[Part]:
        images, height, width, text_tokens, paired, f16, _ = stage.shape(call)
        tokens = (height // PATCH) * (width // PATCH)
        graph = flux_controlnet(self.config, images, tokens, text_tokens, paired=paired, f16=f16, control=self.number)
        # With more blocks than the model has runs of them, the last residuals are never added.
        graph = substituted(graph, {value: ports.get(name, value) for name, value in graph.outputs.items()})
        return [stage.call_part(self.networks[0], call, graph)]


@dataclass(frozen=True, eq=False)
class FluxControlNet(ControlNetwork):
    architecture: Flux

    @property
    def wiring(self) -> Wiring:
        return FluxControlWiring(self.unit.number, self.addon.config, self.architecture.config)

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        return [size]

    def prepare(self, context: PassContext) -> Steer:
        latent = context.encode(signed(context.cut(self.unit.pixels(context.whole))))
        inputs = {"hint": self.architecture.pack(latent[None]), "one": np.ones(1, np.float32)}
        if self.task:
            inputs["task"] = self.addon.tensors[MODE_TABLE].read()[FLUX_TASKS.index(self.task)].astype(np.float32)
        uploaded = {name: context.backend.upload(array) for name, array in inputs.items()}
        return partial(self._start, uploaded, self.unit.influence.gains(context.steps), context.size)

    def _start(
        self, inputs: Mapping[str, Array], gains: Sequence[float], size: tuple[int, int], denoiser: Denoiser
    ) -> Steering:
        steering = ControlSteering(self.unit.number, gains, PLAIN_RULE, denoiser)
        for call, runner in zip(denoiser.stage.calls, steering.runners, strict=True):
            rotations = denoiser.backend.upload(self.architecture.rotations(call.tokens + bool(self.task), size))
            for name, array in {**inputs, CONTROL_ROTATIONS: rotations}.items():
                runner.write(name, array)
        return steering


def open_flux_controlnet(
    unit: ControlUnit, control: Control, addon: Addon[FluxControlConfig], architecture: Architecture
) -> FluxControlNet:
    assert isinstance(architecture, Flux)
    unit.require_plain(addon.name, control.type)
    tasks = {name: index for index, name in enumerate(FLUX_TASKS[: addon.config.tasks])}
    return FluxControlNet(unit, addon, unit.task(addon.name, control.type, tasks) if tasks else None, architecture)
