"""The stages of a job: its text encoders, its denoiser, its VAE and its upscaler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

from impasto.backends.compiled import Compiled
from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.base import DENOISER, VAE, Architecture, DenoiserShape
from impasto.families.text import TextEncoder
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.passes.seamless import wrap_convolutions
from impasto.graph.values import Precision, Rate, Value
from impasto.models.config import TinyVaeConfig, UpscalerConfig
from impasto.models.tiny_vae import tiny_decoder
from impasto.models.upscaler import upscaler
from impasto.runtime.stage import Part, Slot

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class AuxNetwork(Generic[ConfigT]):
    """A network that is not the checkpoint's own.

    It is named for its place in a job and not for its file, so that another file of the same configuration takes over
    its memory and its programs.
    """

    network: str
    config: ConfigT


@dataclass(frozen=True)
class TextStage:
    precision: Precision
    network: str
    encoder: TextEncoder = field(hash=False)
    length: int  # tokens in a call
    resident: float = 1.0

    @property
    def slots(self) -> Sequence[Slot]:
        return (Slot(self.network, self.precision, resident=self.resident),)

    def parts(self) -> list[Part]:
        return [Part(self.slots[0], self.encoder.graph(self.length))]


class Prelude(NamedTuple):
    """A network that a conditioner runs before sampling. Its graph is `build(*arguments)`."""

    network: str
    build: Callable[..., Graph]
    arguments: tuple[Hashable, ...]


@dataclass(frozen=True)
class PreludeStage:
    precision: Precision
    prelude: Prelude
    resident: float = 1.0

    @property
    def slots(self) -> Sequence[Slot]:
        return (Slot(self.prelude.network, self.precision, resident=self.resident),)

    def parts(self) -> list[Part]:
        return [Part(self.slots[0], self.prelude.build(*self.prelude.arguments))]


@dataclass(frozen=True)
class DenoiserCall:
    tokens: int  # the rows of the prompt's context
    paired: bool  # whether it carries the prompt's and the negative's rows together
    choices: KernelChoices = field(default_factory=KernelChoices)
    compiled: tuple[Compiled, ...] = ()  # its engine's files, on a back end that runs such
    tripled: bool = False  # in place of `paired`: whether each image has three rows, which the graph takes for images

    @property
    def rows(self) -> int:
        """The rows of each image."""
        return 3 if self.tripled else 1 + self.paired


class Wiring(ABC):
    """What a conditioner adds to a denoiser's stage. Subclasses are frozen dataclasses, since stages are compared."""

    title: ClassVar[str]  # for messages
    refines: ClassVar[bool] = False  # whether the refiner gets it too

    @property
    def networks(self) -> Sequence[str]:
        """The networks of its parts."""
        return ()

    @property
    def references(self) -> tuple[int, ...]:
        """The tokens of each picture that it adds."""
        return ()

    @property
    def tokens(self) -> int:
        """How many tokens it adds to those of the prompt. They count when an engine is chosen."""
        return sum(self.references)

    @abstractmethod
    def rewrite(self) -> Rewrite:
        """A change to one graph of the denoiser, at its taps."""

    def call_parts(self, stage: DenoiserStage, call: int, ports: Mapping[str, Value]) -> Iterable[Part]:
        """The networks that run before this call. `ports` are the denoiser's inputs and outputs in it."""
        return ()

    def setup_parts(self, stage: DenoiserStage) -> Iterable[Part]:
        """The networks that run once, before the first step."""
        return ()


@dataclass(frozen=True)
class DenoiserStage:
    """All that runs while sampling, which has to share one plan to leave the conditioning in the arena whole."""

    architecture: Architecture = field(hash=False)  # hashing its configs is slow, and a job looks stages up often
    precision: Precision
    images: int
    height: int  # in latent cells, as in the VAE's stages
    width: int
    calls: tuple[DenoiserCall, ...]  # those of one step, which take turns
    hoisted: bool = True
    network: str = DENOISER
    wirings: tuple[Wiring, ...] = ()
    previewer: AuxNetwork[TinyVaeConfig] | None = None
    hosted: bool = False  # another program samples, so only the prompt's context is known ahead
    resident: float = 1.0
    seamless: bool = False  # whether its convolutions wrap around the picture's edges
    eight_bits: EightBits | None = None

    @property
    def slots(self) -> Sequence[Slot]:
        networks = (self.network, *(network for wiring in self.wirings for network in wiring.networks))
        previewers = [_pixel_slot(self.previewer.network, self)] if self.previewer else []
        return (*map(self.slot, networks), *previewers)

    def slot(self, network: str) -> Slot:
        variant = "" if self.hoisted else "by layer"  # hoisting stacks weights differently
        return Slot(network, self.precision, variant, resident=self.resident, repeated=True)

    def shape(self, call: int) -> DenoiserShape:
        own, f16 = self.calls[call], self.precision == "f16"
        references = tuple(count for wiring in self.wirings for count in wiring.references)
        images = self.images * (3 if own.tripled else 1)
        return DenoiserShape(images, self.height, self.width, own.tokens, own.paired, f16, references)

    def call_part(self, network: str, call: int, graph: Graph, name: str = "main") -> Part:
        """A network that runs in this call, with the call's kernels and the stage's hoisting."""
        choices = self.calls[call].choices
        return Part(self.slot(network), graph, name, call, choices, self.hoisted, eight_bits=self.eight_bits)

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        ports: dict[str, Value] = {}

        def shared(value: Value) -> Value:
            """The calls take turns, so they can share each input that is written at every step."""
            if self.hosted and value.name != "context":
                return replace(value, rate=Rate.STEP)
            return ports.setdefault(value.name, value) if value.rate == Rate.STEP else value

        for index, call in enumerate(self.calls):
            graph = self.architecture.denoiser(self.shape(index), [wiring.rewrite() for wiring in self.wirings])
            graph = substituted(graph, {value: shared(value) for value in graph.inputs})
            parts.append(replace(self.call_part(self.network, index, graph), compiled=call.compiled))
            own = {**{value.name: value for value in graph.inputs}, **graph.outputs}
            parts += (part for wiring in self.wirings for part in wiring.call_parts(self, index, own))
        parts += (part for wiring in self.wirings for part in wiring.setup_parts(self))
        if self.previewer:
            parts.append(Part(self.slots[-1], tiny_decoder(self.previewer.config, 1, self.height, self.width)))
        return [replace(part, graph=wrap_convolutions(part.graph)) for part in parts] if self.seamless else parts


@dataclass(frozen=True)
class VaeStage:
    """One image at a time: a batch would be no faster, and the VAE's buffers are a job's largest."""

    architecture: Architecture = field(hash=False)
    precision: Precision
    height: int
    width: int
    decodes: bool = True
    choices: KernelChoices = field(default_factory=KernelChoices)
    tiny: AuxNetwork[TinyVaeConfig] | None = None  # in place of the checkpoint's decoder
    resident: float = 1.0
    spill_above: int | None = None
    seamless: bool = False

    @property
    def slots(self) -> Sequence[Slot]:
        half = "decoder" if self.decodes else "encoder"  # they share nothing, so each is released by itself
        return (_pixel_slot(self.tiny.network if self.tiny else VAE, self, half),)

    def parts(self) -> list[Part]:
        if self.tiny:
            graph = tiny_decoder(self.tiny.config, 1, self.height, self.width)
        else:
            graph = (self.architecture.decoder if self.decodes else self.architecture.encoder)(self.height, self.width)
        graph = wrap_convolutions(graph) if self.seamless else graph
        return [Part(self.slots[0], graph, choices=self.choices, banded=not self.tiny, spill_above=self.spill_above)]


@dataclass(frozen=True)
class UpscalerStage:
    precision: Precision
    height: int  # of a tile, in pixels
    width: int
    upscaler: AuxNetwork[UpscalerConfig]
    resident: float = 1.0
    spill_above: int | None = None

    @property
    def slots(self) -> Sequence[Slot]:
        return (_pixel_slot(self.upscaler.network, self),)

    def parts(self) -> list[Part]:
        graph = upscaler(self.upscaler.config, 1, self.height, self.width)
        return [Part(self.slots[0], graph, banded=True, spill_above=self.spill_above)]


def _pixel_slot(network: str, stage: DenoiserStage | VaeStage | UpscalerStage, variant: str = "") -> Slot:
    return Slot(network, stage.precision, variant, quantisable=False, resident=stage.resident)


def substituted(graph: Graph, values: Mapping[Value, Value]) -> Graph:
    """The graph with each of these values in place of its key."""
    changed = {old: new for old, new in values.items() if new is not old}
    return graph.mapped(lambda value: changed.get(value, value)) if changed else graph
