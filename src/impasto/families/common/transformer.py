"""What the architectures of all diffusion transformers share. A family's own file fills in the rest."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from PIL import Image

from impasto.backends.base import Array
from impasto.errors import RequestError
from impasto.families.base import DENOISER, Architecture, Defaults, DenoiserShape, SingleFile
from impasto.families.common.all_in_one import DENOISER_PREFIX, other_entries, other_sections
from impasto.families.common.config_key import config_key
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import LayerMap, stacks_of
from impasto.families.common.lora_names import LoraModules, encoder_layers, modules_of
from impasto.families.common.outline import Outline
from impasto.families.common.record import metadata_of
from impasto.families.common.validate import Network, Shapes, UnusableError, shapes_of
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import TextEncoder
from impasto.families.training import ShiftLine, Training
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.models.config import VaeConfig
from impasto.models.transformer import PATCH, REFERENCE_ROTATIONS, Positions, Rotary, TransformerConfig
from impasto.sampling.levels import FlowLevels, NoiseLevels
from impasto.tensors.files.writing import TensorEntry, kept_entry
from impasto.tensors.stored import Floats, Tensors
from impasto.text.vocabulary import Vocabulary

ConfigT = TypeVar("ConfigT", bound=TransformerConfig)
Grid = tuple[int, int]  # a picture's rows and columns of tokens

NATIVE_SIZE = 1024
UNDISTILLED = r"(?<![a-z])(de|un|non)[-_ ]?(turbo|distill)"  # in the name of a model whose distillation was undone


class ModelVariant(NamedTuple):
    """One of the models that share an architecture."""

    steps: int
    cfg_scale: float = 1
    guidance: float | None = None
    shift: float | ShiftLine = ShiftLine()
    terminal: float = 0.0  # see `Training.terminal`
    sigmas: tuple[float, ...] = ()  # see `Training.sigmas`
    keeps_shift: bool = False  # whether its pipeline ignores the shift by size that a folder's scheduler states
    strength: float = Defaults().strength
    references: int = 0  # the most reference pictures that it takes
    names: str = "$^"  # a pattern for the names of its files, in lower case
    peer_shifts: Mapping[str, float] = {}  # see `Architecture.peer_shift`


@dataclass(frozen=True)
class Transformer(Architecture, Generic[ConfigT]):
    config: ConfigT
    text_encoders: tuple[TextEncoder, ...]
    vocabulary: Vocabulary = field(compare=False)  # another one needs no other plan

    prefers_bf16, denoiser_title, published_type = True, "transformer", "bfloat16"
    comes_in_parts = True
    usual_tokens = (1, 512, 512)
    usual: ClassVar[Any]  # the published model's config, where there is only one
    variants: ClassVar[Mapping[str, ModelVariant]]
    diffusers_class: ClassVar[str]
    more_folders: ClassVar[Mapping[str, str]] = {}  # where diffusers keeps parts of the denoiser, with their prefixes
    own_layers: ClassVar[LayerMap]  # under the names of the model's own code, which ComfyUI keeps
    diffusers_layers: ClassVar[LayerMap]
    lora_layers: ClassVar[LayerMap] = {}  # under names that only LoRA files have
    telling_layers: ClassVar[tuple[str, ...]]  # those that no other family has all of
    gguf_name: ClassVar[str]  # the architecture as ComfyUI-GGUF knows it
    quantised_stacks: ClassVar[tuple[str, ...]]  # how the names of the layers that `convert` quantises start
    network: ClassVar[Callable[..., Graph]]
    markers: ClassVar[tuple[str, ...]] = ()  # tensors that mean something by being there, and are not read
    patch: ClassVar[int] = PATCH  # the side of a token, in latent cells
    channels_first: ClassVar[bool] = True  # whether a token holds (channel, dy, dx), or else (dy, dx, channel)
    predicts_channels_last: ClassVar[bool] = False  # whether a predicted token has the second order in any case

    @property
    def key(self) -> str:
        return self.family if self.config == self.usual else config_key(self.family, self.config)

    @property
    def context_width(self) -> int:
        return self.config.context_width

    @property
    def rotary(self) -> Rotary:
        return self.config.rotary

    # Reading.

    @classmethod
    @abstractmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> ConfigT:
        """The sizes from `by_last_layer`'s tensors, and the rest from a diffusers config or the published model."""

    @classmethod
    @abstractmethod
    def assemble(cls, config: ConfigT, parts: PartFinder) -> tuple[Transformer[ConfigT], Sequence[Network[Any] | None]]:
        """The architecture, and its text encoders as they were found. One that was not has its published sizes."""

    @abstractmethod
    def wanted_vae(self) -> Wanted[Network[VaeConfig]]: ...

    def shapes(self) -> Shapes:
        """Those of all the denoiser's tensors, with any that only the host or only some jobs read."""
        return shapes_of(self.denoiser(DenoiserShape(1, PATCH, PATCH, 1)))

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that files give a tensor which `shapes` lists as a matrix."""
        return shape

    def possible_variants(self) -> Sequence[str]:
        """The variants that the tensors allow. The first is assumed where nothing tells."""
        return tuple(self.variants)

    def stated_variant(self, index: JsonConfig) -> str | None:
        """The variant that a diffusers folder's model_index.json names."""
        return None

    def for_variant(self, variant: str) -> Transformer[ConfigT]:
        """The architecture, where variants with the same tensors are run in different ways."""
        return self

    def training(self, variant: str) -> Training:
        own = self.variants[variant]
        line, fixed = (own.shift, 1.0) if isinstance(own.shift, ShiftLine) else (None, own.shift)
        flow = Training(prediction="flow", shift=fixed, shift_line=line, terminal=own.terminal, sigmas=own.sigmas)
        return replace(flow, variant=variant, native_size=NATIVE_SIZE)

    def as_variant(self, name: str) -> tuple[Architecture, Training]:
        if name not in self.variants:
            raise RequestError(f"{self.title} has no variant {name[:60]!r}. Choose from: {', '.join(self.variants)}.")
        return self.for_variant(name), self.training(name)

    # Sampling.

    def defaults(self, training: Training) -> Defaults:
        own = self.variants[str(training.variant)]
        return Defaults(len(training.sigmas) or own.steps, own.cfg_scale, "euler", "simple", own.guidance, own.strength)

    def peer_shift(self, training: Training, program: str) -> float | None:
        return self.variants[str(training.variant)].peer_shifts.get(program)

    def noise_levels(self, training: Training, size: tuple[int, int], steps: int) -> NoiseLevels:
        line = training.shift_line
        shift = math.exp(self.log_shift(line, self.tokens_in(size), steps)) if line else training.shift
        return FlowLevels(shift, training.terminal, steps if training.terminal else 1, training.sigmas)

    def log_shift(self, line: ShiftLine, tokens: int, steps: int) -> float:
        return line.at(tokens)

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        tokens = (shape.height // self.patch) * (shape.width // self.patch)
        options = {"paired": shape.paired, "f16": shape.f16, "rewrites": rewrites}
        return type(self).network(self.config, shape.images, tokens, shape.tokens, **options)

    # Tokens.

    @property
    def size_step(self) -> int:
        return max(8, PATCH * self.vae.scale)

    def grid(self, size: tuple[int, int]) -> Grid:
        width, height = (side // (self.patch * self.vae.scale) for side in size)
        return height, width

    def tokens_in(self, size: tuple[int, int]) -> int:
        return math.prod(self.grid(size))

    def pack(self, latents: Array) -> Array:
        (images, height, width, channels), patch = latents.shape, self.patch
        patches = latents.reshape(images, height // patch, patch, width // patch, patch, channels).swapaxes(2, 3)
        patches = patches.reshape(images, -1, patch * patch, channels)
        return (patches.swapaxes(2, 3) if self.channels_first else patches).reshape(
            images, -1, patch * patch * channels
        )

    def unpack(self, prediction: Array, height: int, width: int) -> Array:
        (rows, tokens, _), patch = prediction.shape, self.patch
        if self.channels_first and not self.predicts_channels_last:
            prediction = prediction.reshape(rows, tokens, -1, patch * patch).swapaxes(2, 3)
        patches = prediction.reshape(rows, height // patch, width // patch, patch, patch, -1)
        return patches.swapaxes(2, 3).reshape(rows, height, width, -1)

    @abstractmethod
    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        """Every token's place, in the order in which the last blocks hold the tokens."""

    def rotations(self, text_tokens: int, *sizes: tuple[int, int]) -> Floats:
        """The table for these places. `sizes` are the picture's, and then each reference picture's."""
        return _rotations(self, text_tokens, *sizes)

    # Prompts.

    def encoders(self, clip_skip: int = 1) -> tuple[TextEncoder, ...]:
        return self.text_encoders

    # Reference pictures.

    @property
    def takes_references(self) -> bool:
        return any(variant.references for variant in self.variants.values())

    def most_references(self, training: Training) -> int:
        return self.variants[str(training.variant)].references

    def check_references(self, training: Training, count: int) -> None:
        if count <= (most := self.most_references(training)):
            return
        own = f"{self.title} {training.variant}"
        if most:
            raise RequestError(f"{count} reference pictures were given, and {own} takes at most {most}.")
        able = [
            f"If it is {name}, pass --variant {name}. "
            for name in self.possible_variants()
            if self.variants[name].references
        ]
        raise RequestError(
            f"{own} takes no reference pictures. {''.join(able)}To start from a picture, pass it with -i."
        )

    def as_reference(self, picture: Image.Image) -> Image.Image:
        """The picture at the size at which the model was trained to see it."""
        raise NotImplementedError

    def showing(self, pictures: Sequence[Image.Image]) -> Transformer[ConfigT]:
        """The architecture for the prompts of a job with these references, which are at their own sizes."""
        return self

    def reference_tables(
        self, text_tokens: int, size: tuple[int, int], references: Sequence[tuple[int, int]]
    ) -> Mapping[str, Floats]:
        """The denoiser's tables of rotations in a job with reference pictures of these sizes."""
        return {REFERENCE_ROTATIONS: self.rotations(text_tokens, size, *references)}

    # Other files.

    @property
    def folder_names(self) -> Mapping[str, str]:
        return {**super().folder_names, DENOISER: "transformer"}

    def lora_modules(self, role: str, tensor_names: tuple[str, ...]) -> LoraModules:
        return _lora_modules(type(self), tensor_names) if role == DENOISER else encoder_layers(tensor_names)

    def single_file(self, tensors: Mapping[str, Tensors], training: Training, *, gguf: bool) -> SingleFile:
        others = list(other_entries(self.text_encoders, self.vae, tensors, gguf=gguf))
        entries = [*self._own_entries(tensors[DENOISER], DENOISER_PREFIX if others else ""), *others]
        flow: dict[str, object] = {"variant": training.variant}
        if training != self.training(str(training.variant)):
            flow |= {"shift_line": training.shift_line} if training.shift_line else {"shift": training.shift}
            for name in ("terminal", "sigmas"):
                if getattr(training, name) != getattr(self.variants[str(training.variant)], name):
                    flow[name] = getattr(training, name)
        elif training.variant_assumed:
            flow = {}  # the new file's name may yet tell
        own = {"eps": self.config.eps, "theta": self.rotary.theta, "axes": self.rotary.axes}
        record = metadata_of(
            {"transformer": own, "flow": flow, **other_sections(self.text_encoders, self.vae, tensors)}
        )
        return SingleFile(entries, record | ({"general.architecture": self.gguf_name} if gguf else {}), [])

    def own_key(self, name: str) -> str:
        """A tensor's key in the makers' files, from its module's name there and PyTorch's for its parameter."""
        return name

    def _own_entries(self, tensors: Tensors, prefix: str) -> Iterator[TensorEntry]:
        for name, stack in stacks_of(tensors, self.own_layers).items():
            parts = [tensors[each] for each in stack]
            key, shape = self.own_key(name), (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
            shape = self.stored_shape(stack[0], shape)
            if shape[1:] == (1,):  # the graph holds a learned token as a column
                key, shape = key.removesuffix(".weight"), (1, shape[0]) if key.endswith(".weight") else shape[:1]
            yield kept_entry(prefix + key, shape, parts, spared=not key.startswith(self.quantised_stacks))


def read_rotary(published: Rotary, head_size: int, settings: JsonConfig | None, axes_key: str) -> Rotary:
    """A config's rotary positions. Without one, a head is shared among the axes as in the published model."""
    if settings:
        axes = tuple(settings.counts(axes_key, list(published.axes), len(published.axes)))
        if len(axes) != len(published.axes) or sum(axes) != head_size or any(axis % 2 for axis in axes):
            raise settings.refusal(axes_key)
        return Rotary(axes, settings.number("rope_theta", published.theta))
    if any(axis * head_size % (2 * sum(published.axes)) for axis in published.axes) or not head_size:
        raise UnusableError(
            f"a single file does not say how heads of {head_size} channels are rotated. Use the diffusers folder."
        )
    return Rotary(tuple(axis * head_size // sum(published.axes) for axis in published.axes), published.theta)


@lru_cache(8)
def _lora_modules(kind: type[Transformer[Any]], tensor_names: tuple[str, ...]) -> LoraModules:
    layers = modules_of(tensor_names)
    modules: dict[str, tuple[str, ...]] = {}
    for naming in (kind.diffusers_layers, kind.own_layers, kind.lora_layers, {layer: (layer,) for layer in layers}):
        for module, stack in naming.items():
            if present := tuple(layer for layer in stack if layer in layers):
                modules.setdefault(module.replace(".", "_"), present)
    return modules


@lru_cache(4)
def _rotations(architecture: Transformer[Any], text_tokens: int, *sizes: tuple[int, int]) -> Floats:
    return architecture.rotary.table(architecture.positions(text_tokens, *map(architecture.grid, sizes)))
