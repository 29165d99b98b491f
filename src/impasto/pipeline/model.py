"""An architecture on a device at a precision: all that planning, building and explaining need. It holds no weights."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import get_args

from impasto._files import Location
from impasto._shell import command_line
from impasto.backends.base import Backend, ConvMode
from impasto.checkpoints.checkpoint import Checkpoint, Training
from impasto.checkpoints.loading import DEMO_FOLDER, open_checkpoint
from impasto.engines.engine import Target, architecture_key
from impasto.engines.profile import Profile
from impasto.errors import DeviceError, RequestError
from impasto.graph.values import Precision
from impasto.graph.weight import BlockType
from impasto.models.config import ARCHITECTURES, Architecture
from impasto.pipeline.devices import open_backend
from impasto.pipeline.stages import Planner
from impasto.runtime.executor import Executor
from impasto.tensors.stored import Tensors

_EXAMPLES = {"device": "cuda:0", "precision": "f16", "conv": "winograd", "type": "q8_0"}
_SPELLINGS = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}
_NATIVE_SIZES = {"sd15": 512, "sd21": 768, "sdxl": 1024}


def without_fp8(precision: Precision) -> Precision:
    """For every network but a UNet: they have little to gain."""
    return "f16" if precision == "fp8" else precision


def wide_range(backend: Backend, precision: Precision) -> Precision:
    if precision != "f16":
        return precision
    return "bf16" if "bf16" in backend.precisions else "f32"


@dataclass(frozen=True)
class Model:
    """A checkpoint, or only the name of an architecture."""

    architecture: Architecture
    training: Training
    checkpoint: Checkpoint | None = None

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Model":
        return Model(checkpoint.architecture, checkpoint.training, checkpoint)

    @staticmethod
    def named(model: Location | None) -> "Model":
        if isinstance(model, str) and model in ARCHITECTURES and not os.path.lexists(model):
            return Model(ARCHITECTURES[model], Training(native_size=_NATIVE_SIZES[model]))
        return Model.of(open_checkpoint(model, need_vae=False))

    @property
    def tensors(self) -> dict[str, Tensors] | None:
        """By network."""
        if self.checkpoint is None:
            return None
        encoders = {f"text encoder {n}": tensors for n, tensors in enumerate(self.checkpoint.text_encoders, 1)}
        return {"unet": self.checkpoint.unet, "vae": self.checkpoint.vae, **encoders}


@dataclass(frozen=True)
class DeviceOptions:
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    conv: ConvMode = "auto"
    type: BlockType | None = None  # what weights are quantised to as they are loaded

    def __post_init__(self) -> None:
        """Names are read in any case, and a precision also as torch and diffusers spell it."""
        for field, example in _EXAMPLES.items():
            if isinstance(name := getattr(self, field), str):
                object.__setattr__(self, field, _SPELLINGS.get(name.lower(), name.lower()))
            elif name is not None or field != "type":
                raise RequestError(f'The {field} must be text, such as "{example}", not {reprlib.repr(name)}.')
        if self.threads is not None and (isinstance(self.threads, bool) or not isinstance(self.threads, Integral)):
            raise RequestError(f"The threads must be a whole number, not {reprlib.repr(self.threads)}.")

    def open(self) -> Backend:
        if self.type not in (None, *(types := get_args(BlockType))):
            other = ", or pass it to --precision" if self.type in get_args(Precision) else ""
            raise RequestError(f"Unknown type {str(self.type)[:60]!r}. Choose from: {', '.join(types)}{other}.")
        if self.precision not in (names := ("auto", *get_args(Precision))):
            raise RequestError(f"Unknown precision {self.precision!r}. Choose from: {', '.join(names)}.")
        backend = open_backend(self.device, threads=self.threads, conv=self.conv)
        if self.precision not in ("auto", *backend.precisions):
            raise DeviceError(
                f"{backend.device} has no {self.precision}. Choose from: {', '.join(backend.precisions)}."
            )
        return backend

    def precision_on(self, backend: Backend) -> Precision:
        return next(name for name in backend.precisions if self.precision in ("auto", name))

    def build_command(self, model: Location | None, profiles: Sequence[Profile]) -> str:
        """For a user to copy. A model of None is the demo."""
        named = [] if model is None else [os.fspath(model)]
        specs = (word for profile in profiles for word in ("--profile", profile.spec()))
        given = {"--device": self.device, "--precision": self.precision, "--conv": self.conv, "-t": self.threads}
        flags = (word for flag, value in given.items() if value not in (None, "auto") for word in (flag, str(value)))
        return command_line(["impasto", "build", *named, *specs, *flags])


@dataclass(frozen=True)
class ModelOnDevice:
    model: Model
    options: DeviceOptions
    planner: Planner

    @staticmethod
    def open(model: Model, options: DeviceOptions, backend: Backend | None = None) -> "ModelOnDevice":
        return ModelOnDevice(model, options, Planner(model.architecture, backend or options.open()))

    @property
    def backend(self) -> Backend:
        return self.planner.backend

    @property
    def precision(self) -> Precision:
        return self.options.precision_on(self.backend)

    @cached_property
    def target(self) -> Target:
        return Target(architecture_key(self.model.architecture.unet), self.backend.fingerprint, self.precision)

    @property
    def notes(self) -> list[str]:
        """On the options that change a picture."""
        notes = []
        if self.precision == "fp8":
            notes.append("The UNet's large linear layers run in FP8, which changes the picture slightly.")
        if self.options.type:
            vain = "" if self.backend.device == "cpu" else f" On {self.backend.device} that saves no memory."
            notes.append(f"The weights are quantised to {self.options.type}, which changes the picture.{vain}")
        return notes

    def executor(self, guests: Mapping[str, Tensors] | None = None) -> Executor:
        return Executor(self.planner, {**(self.model.tensors or {}), **(guests or {})}, self.options.type)

    def vae_precision(self, precision: Precision) -> Precision:
        """SDXL's VAE has activations past float16's 65504."""
        precision = without_fp8(precision)
        return wide_range(self.backend, precision) if self.model.architecture.family == "sdxl" else precision

    def build_command(self, profile: Profile) -> str:
        checkpoint, key = self.model.checkpoint, self.target.architecture
        if key in ARCHITECTURES or checkpoint is None:
            return self.options.build_command(key, [profile])
        return self.options.build_command(None if checkpoint.path == DEMO_FOLDER else checkpoint.path, [profile])
