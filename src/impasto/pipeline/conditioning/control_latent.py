"""FLUX.1's Canny and Depth, as LoRAs or as whole models. Their first layer also reads a picture's latent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from impasto._files import user_path
from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.hashing import controlnet_hash
from impasto.checkpoints.lora.apply import LoraUse
from impasto.checkpoints.lora.control import control_columns
from impasto.errors import RequestError
from impasto.families.base import Architecture
from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Rate, Value
from impasto.models.transformer import EMBEDDED
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.conditioning.control_unit import ControlUnit
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.images.autoencoder import signed
from impasto.pipeline.request import Control, Request
from impasto.pipeline.stages import Wiring
from impasto.tensors.stored import Floats


@dataclass(frozen=True)
class ControlLoraWiring(Wiring):
    port: str

    title = "a control LoRA"

    def rewrite(self) -> Rewrite:
        def adding(g: Builder, tap: Tap, x: Value) -> Value:
            return g.add(x, g.input(self.port, *x.shape, rate=Rate.JOB)) if tap.name == EMBEDDED else x

        return adding


@dataclass(frozen=True, eq=False)
class _ControlLatent(Conditioner):
    unit: ControlUnit
    architecture: Architecture
    name: str
    path: Path

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        return [size]

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        return self.unit.notes(self.name, size, steps)

    def png_fields(self) -> Mapping[str, object]:
        return self.unit.png_fields(self.name, controlnet_hash(self.path))

    def tokens(self, context: PassContext) -> Floats:
        pixels = context.cut(self.unit.pixels(context.whole))
        return np.asarray(self.architecture.pack(context.encode(signed(pixels))[None]))


class ControlModel(_ControlLatent):
    """The picture of a model that was trained with one. It fills the channels after the noisy latent's."""

    def prepare(self, context: PassContext) -> Steer:
        return partial(self._write, context.backend.upload(self.tokens(context)))

    def _write(self, tokens: Array, denoiser: Denoiser) -> Steering:
        denoiser.bound.program.port(denoiser.calls[0].inputs["latent"])[..., -tokens.shape[-1] :] = tokens
        return Steering()


@dataclass(frozen=True, eq=False)
class ControlLora(_ControlLatent):
    """The picture's share of the first layer's result is the same at every step, so it is worked out once and added.

    The denoiser's weights then keep their shapes, and the rest of the file is merged like any other LoRA.
    """

    columns: Floats  # those that it adds to the first matrix

    @property
    def loras(self) -> Sequence[LoraUse]:
        return [LoraUse(self.path, self.unit.influence.weight, self.unit.influence.weight, has_picture=True)]

    @property
    def guidance(self) -> float | None:
        return self.architecture.control_guidance(self.name)

    @property
    def wiring(self) -> ControlLoraWiring:
        return ControlLoraWiring(f"control_{self.unit.number}")

    @property
    def suspect(self) -> str:
        return f"the control LoRA {self.name}"

    def prepare(self, context: PassContext) -> Steer:
        return partial(self._write, self.unit.influence.weight * self.tokens(context) @ self.columns.T)

    def _write(self, embedded: Floats, denoiser: Denoiser) -> Steering:
        added = sum(wiring.tokens for wiring in denoiser.stage.wirings)  # reference pictures get nothing
        padded = denoiser.backend.upload(np.pad(embedded, ((0, 0), (0, added), (0, 0))))
        for runner in denoiser.calls:
            runner.write(self.wiring.port, padded)
        return Steering()


def open_control_latent(unit: ControlUnit, control: Control, checkpoint: Checkpoint | None) -> Conditioner:
    if checkpoint is None:
        raise RequestError("A control LoRA is checked against a model's files. Pass a checkpoint with -m.")
    architecture, influence, path = checkpoint.architecture, unit.influence, user_path(control.model).absolute()
    if (influence.start, influence.end, unit.mode) != (0, 1, "balanced") or control.type not in (None, "plain"):
        raise RequestError(
            f"{architecture.title}'s control LoRAs are part of its weights, so they act at every step and in one way. "
            "Drop the control's start, end, mode and type."
        )
    if not architecture.needs_control:
        return ControlLora(unit, architecture, path.stem, path, control_columns(path, checkpoint))
    if path.resolve() != checkpoint.path.resolve():
        raise _needs_picture(checkpoint)
    if influence.weight != 1:
        raise RequestError(f"{checkpoint.name} was trained with its control picture, which has no weight. Drop it.")
    return ControlModel(unit, architecture, checkpoint.name, path)


def require_control(request: Request, checkpoint: Checkpoint) -> None:
    if checkpoint.architecture.needs_control and not request.control:
        raise _needs_picture(checkpoint)


def _needs_picture(checkpoint: Checkpoint) -> RequestError:
    return RequestError(
        f"{checkpoint.name} follows a control picture, and is its own control model. "
        f"Pass the picture with --control {checkpoint.name} IMAGE."
    )
