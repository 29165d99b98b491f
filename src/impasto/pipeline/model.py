"""An architecture on a device at a precision: all that planning, building and explaining need. It holds no weights."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from impasto._files import Location
from impasto.backends.base import Backend
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.checkpoints.model_folder import ModelFolder, matches
from impasto.engines.engine import Target
from impasto.engines.profile import Profile, Range
from impasto.errors import RequestError
from impasto.families.base import DENOISER, VAE, Architecture
from impasto.families.registry import published
from impasto.families.sd.architecture import require_unet
from impasto.families.training import Training
from impasto.graph.ops import Attention, Linear
from impasto.graph.passes.eight_bit_attention import HEAD_SIZE, LEAST_TOKENS
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.values import ByteType, Precision, without_8_bits
from impasto.graph.weight import layout_name
from impasto.pipeline.devices import DeviceOptions, wide_range
from impasto.pipeline.user_files import UserFiles
from impasto.runtime.executor import Executor
from impasto.runtime.planner import Planned, Planner
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors

_BYTE_NAMES = {"fp8": "FP8", "int8": "int8"}


def is_architecture_name(model: Location | None, models: Location | None = None) -> bool:
    """Whether the user means a published architecture, such as "sdxl". A file of that name, also in `models`, wins."""
    if not isinstance(model, str) or model not in published() or os.path.lexists(model):
        return False
    return not matches(model, ModelFolder.open(models).entries("checkpoint"))


@dataclass(frozen=True)
class ModelChoices:
    """What the user says about a model beside its name."""

    vae: Location | None = None
    text_encoders: Sequence[Location] = ()
    variant: str | None = None
    models: Location | None = None

    def open(self, model: Location | None) -> Checkpoint:
        """The checkpoint, for a command that can do without the parts that it lacks."""
        return UserFiles(models=self.models).open_checkpoint(
            model, vae=self.vae, text_encoders=self.text_encoders, variant=self.variant, need_vae=False, need_text=False
        )


NO_CHOICES = ModelChoices()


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
    def named(model: Location | None, choices: ModelChoices = NO_CHOICES) -> "Model":
        if not is_architecture_name(model, choices.models):
            return Model.of(choices.open(model))
        for flag, given in (("--vae", choices.vae), ("--text-encoder", choices.text_encoders)):
            if given:
                raise RequestError(
                    f"{flag} needs a checkpoint, and {model} names an architecture. Drop it or name a file."
                )
        usual = Model(*published()[str(model)])
        return usual if choices.variant is None else Model(*usual.architecture.as_variant(choices.variant.lower()))

    @property
    def usual_tokens(self) -> Range | None:
        """A plain profile's tokens, for a model that does not count them in chunks."""
        return None if (usual := self.architecture.usual_tokens) is None else Range(*usual)

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        """Each role's weights; none if only an architecture was named."""
        return self.checkpoint.tensors if self.checkpoint else {}


@dataclass(frozen=True)
class ModelOnDevice:
    model: Model
    options: DeviceOptions
    planner: Planner

    def __post_init__(self) -> None:
        self.options.check_attention(self.backend)

    @staticmethod
    def open(model: Model, options: DeviceOptions, backend: Backend | None = None) -> "ModelOnDevice":
        if options.device == "tensorrt":
            require_unet(model.architecture, "TensorRT")
        return ModelOnDevice(model, options, Planner(backend or options.open()))

    def with_attention(self, attention: str | None) -> "ModelOnDevice":
        """For a job that names its own attention. That changes no weight, so the planner and the executor stay."""
        if attention is None or attention == self.options.attention:
            return self
        return replace(self, options=replace(self.options, attention=attention))

    @property
    def backend(self) -> Backend:
        return self.planner.backend

    @property
    def precision(self) -> Precision:
        """The job's precision, as it is recorded and as engines are stored under it."""
        return self._automatic if self.options.precision == "auto" else self.options.precision_on(self.backend)

    @property
    def working_precision(self) -> Precision:
        """The precision of the job's plans. Around products that a pass rounds to 8 bits, it is the usual one."""
        return self._automatic if self.precision in self.backend.byte_types else self.precision

    @property
    def eight_bits(self) -> EightBits | None:
        """What the denoiser does in 8 bits."""
        if not self.backend.byte_types or self.precision == "f32":
            return None
        products = next((each for each in self.backend.byte_types if each == self.precision), None)
        return EightBits(products, not self.model.architecture.has_unet, self.options.attention == "8bit")

    @property
    def _automatic(self) -> Precision:
        usual = self.backend.precisions[0]
        widens = self.model.architecture.prefers_bf16 and usual == "f16" and "bf16" in self.backend.precisions
        return "bf16" if widens or self._gains_from_bf16 else usual

    @property
    def _gains_from_bf16(self) -> bool:
        return self.model.architecture.prefers_bf16 and self.backend.has_fast_bf16

    @cached_property
    def target(self) -> Target:
        return Target(self.model.architecture.key, self.backend.fingerprint, self.precision)

    @property
    def notes(self) -> list[str]:
        """A note on each option that changes the picture, and on a card that is passed over."""
        notes = self.options.notes
        if self.precision == "fp8":
            denoiser = self.model.architecture.denoiser_title
            notes.append(f"The {denoiser}'s large linear layers run in FP8, which changes the picture slightly.")
        if self.precision == "int8":
            notes.append("The denoiser's large products run in int8, which changes the picture slightly.")
        if self.options.type:
            is_kept = self.options.type in self.backend.weight_formats
            vain = "" if is_kept else f" On {self.backend.device} that saves no memory."
            notes.append(f"The weights are quantised to {self.options.type}, which changes the picture.{vain}")
        return notes

    def rounding_notes(self, plans: Iterable[Planned]) -> list[str]:
        """Notes on the 8-bit arithmetic that only the denoiser's plans tell of."""
        if not self.eight_bits:  # so that the plans are not made for nothing
            return []
        plans = list(plans)
        return [*self._stored_type_notes(plans), *self._attention_notes(plans)]

    def stored_byte_types(self, plans: Iterable[Planned]) -> set[ByteType]:
        """The 8-bit types in which these plans multiply because a file is stored so, and not at the user's request."""
        if not self.eight_bits or not self.eight_bits.as_stored:
            return set()
        kinds = {op.byte_type for planned in plans for op in planned.ops if isinstance(op, Linear)}
        return {kind for kind in kinds if kind and kind != self.precision}

    def lora_notes(self, denoisers: Iterable[Tensors]) -> list[str]:
        """A note if LoRAs keep a file's weights from being multiplied in 8 bits, with the way back to that speed."""
        if not self.eight_bits or not self.eight_bits.as_stored or self.eight_bits.products:
            return []
        formats = {_format_under_patches(tensor) for tensors in denoisers for tensor in tensors.values()}
        kinds = {layout_name(name) for name in formats if name in self.backend.weight_formats}
        return [
            f"The {_BYTE_NAMES[kind]} layers that a LoRA changes are multiplied in 16 bits, which is slower but keeps "
            f"it exact. To merge it and round them again, which changes the picture slightly, pass --precision {kind}."
            for kind in self.backend.byte_types
            if kind in kinds
        ]

    def _stored_type_notes(self, plans: Iterable[Planned]) -> list[str]:
        names = (_BYTE_NAMES[kind] for kind in sorted(self.stored_byte_types(plans)))
        return [f"The file's {name} weights are multiplied in {name}, as it intends." for name in names]

    def _attention_notes(self, plans: Iterable[Planned]) -> list[str]:
        if self.options.attention != "8bit":
            return []
        if any(isinstance(op, Attention) and op.eight_bit for planned in plans for op in planned.ops):
            return ["Attention runs in 8 bits, which changes the picture slightly."]
        return [
            f"{self.model.architecture.title}'s attention is not rounded to 8 bits here. That takes heads of "
            f"{HEAD_SIZE} channels, as most transformers have, at least {LEAST_TOKENS} tokens, and no mask."
        ]

    def executor(self, aux_tensors: Mapping[str, Tensors] | None = None) -> Executor:
        tensors = {**self.model.tensors, **(aux_tensors or {})}
        return Executor(self.planner, tensors, self.options.type, exact=self.options.precision == "f32")

    def safe_precision(self, role: str) -> Precision:
        """The precision that a network runs in: the job's, unless it would overflow, or gain nothing by rounding."""
        precision = self.working_precision
        if (role, precision) == (VAE, "bf16") and self._gains_from_bf16:
            return "f32"  # its convolutions are fastest in float32 there, so rounding would only cost accuracy
        own = precision if role == DENOISER else without_8_bits(precision)
        return wide_range(self.backend, own) if role in self.model.architecture.overflows_f16 else own

    def build_command(self, profile: Profile) -> str:
        checkpoint, key = self.model.checkpoint, self.target.architecture
        if key in published() or checkpoint is None:
            return self.options.build_command(key, [profile])
        return self.options.build_command(None if checkpoint.path == DEMO_FOLDER else checkpoint.path, [profile])


def _format_under_patches(tensor: StoredTensor) -> str:
    """The format that a card would keep a patched tensor in without its patches. It is empty for any other tensor."""
    base = tensor
    while isinstance(base, PatchedTensor):
        base = base.base
    return encoding.name if base is not tensor and (encoding := base.encoding) else ""
