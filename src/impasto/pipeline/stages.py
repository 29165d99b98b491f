"""The units that are planned, bound and cached: the networks that run together, at one concrete shape."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from impasto.backends.base import Backend
from impasto.backends.compiled import Compiled
from impasto.engines.tuned_kernels import KernelChoices
from impasto.errors import DeviceError
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes import optimise
from impasto.graph.passes.hoist import hoist, repeat_batch
from impasto.graph.plan import Plan, make_plan
from impasto.graph.values import Precision, Value
from impasto.models.clip import CHUNK_LENGTH, clip
from impasto.models.config import Architecture, ClipConfig, ControlNetConfig, TinyVaeConfig, UNetConfig, UpscalerConfig
from impasto.models.controlnet import controlnet, hint_encoder
from impasto.models.tiny_vae import tiny_decoder
from impasto.models.unet import unet
from impasto.models.upscaler import upscaler
from impasto.models.vae import vae_decoder, vae_encoder

TIME_BLOCK = 16  # time embeddings are worked out for this many calls at once; a fixed number keeps steps out of plans
_KNOWN_AHEAD = ("context", "time", "added", "guidance")
_MOST_PLANS = 32

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class AuxNetwork(Generic[ConfigT]):
    """A network that is not the checkpoint's own. It is named for its place in a job and not for its file, so that
    another file of the same configuration takes over its memory and its programs."""

    network: str
    config: ConfigT


class Slot(NamedTuple):
    """Parts with the same slot share their packed weights, which are loaded and released as one."""

    network: str
    precision: Precision
    variant: str = ""


@dataclass(frozen=True)
class Part:
    """One graph of a stage, as the builder makes it. A value that two parts have in common is one port."""

    slot: Slot
    name: str  # of its routine
    graph: Graph
    choices: KernelChoices = field(default_factory=KernelChoices)
    ahead: tuple[str, ...] = ()  # inputs known before sampling: "step x" then also has "prompt x" and "time x"


class Stage(Hashable, Protocol):
    """Equal stages have the same plan."""

    @property
    def precision(self) -> Precision: ...

    @property
    def network(self) -> str:
        """The one that gives the result."""

    def parts(self, model: Architecture) -> list[Part]: ...


@dataclass(frozen=True)
class TextStage:
    """One chunk at a time, so that its encoding depends on nothing else and can be kept."""

    precision: Precision
    encoder: int
    layers: int
    normed: bool
    guest: AuxNetwork[ClipConfig] | None = None

    @property
    def network(self) -> str:
        return self.guest.network if self.guest else f"text encoder {self.encoder + 1}"

    def config(self, model: Architecture) -> ClipConfig:
        return self.guest.config if self.guest else model.text_encoders[self.encoder]

    def parts(self, model: Architecture) -> list[Part]:
        graph = clip(self.config(model), 1, self.layers, normed=self.normed)
        return [Part(Slot(self.network, self.precision), "main", graph)]


@dataclass(frozen=True)
class DenoiserCall:
    chunks: int
    paired: bool  # whether it carries the prompt's and the negative's rows together
    choices: KernelChoices = field(default_factory=KernelChoices)
    residuals: bool = False  # whether a host hands it the residuals of ControlNets that it runs itself
    compiled: tuple[Compiled, ...] = ()  # its engine's files, on a back end that runs such


@dataclass(frozen=True)
class DenoiserStage:
    """All that runs while sampling, which has to share one plan to leave the conditioning in the arena whole.

    Call i has the routine "step i", and "step i control c" for each ControlNet, which also has "hint c".
    """

    precision: Precision
    images: int
    height: int  # in latent cells, as in the VAE's stages
    width: int
    calls: tuple[DenoiserCall, ...]
    hoisted: bool = True
    guest: AuxNetwork[UNetConfig] | None = None  # in place of the checkpoint's UNet
    controls: tuple[AuxNetwork[ControlNetConfig], ...] = ()
    previewer: AuxNetwork[TinyVaeConfig] | None = None
    hosted: bool = False  # another program samples, so the timesteps are not known ahead

    @property
    def network(self) -> str:
        return self.guest.network if self.guest else "unet"

    def config(self, model: Architecture) -> UNetConfig:
        return self.guest.config if self.guest else model.unet

    def parts(self, model: Architecture) -> list[Part]:
        parts: list[Part] = []
        ports: dict[str, Value] = {}
        for index, call in enumerate(self.calls):
            parts += self._call(model, index, call, ports)
        for number, control in enumerate(self.controls):
            graph = hint_encoder(control.config, 1, self.height, self.width)
            parts.append(Part(self._slot(control.network), f"hint {number}", graph))
        if self.previewer:
            graph = tiny_decoder(self.previewer.config, 1, self.height, self.width)
            parts.append(Part(Slot(self.previewer.network, self.precision), "preview", graph))
        return parts

    def _call(self, model: Architecture, index: int, call: DenoiserCall, ports: dict[str, Value]) -> Iterator[Part]:
        """The calls take turns, so `ports` holds one set of residuals for them all."""

        def part(network: str, name: str, graph: Graph) -> Part:
            ahead = () if not self.hoisted else ("context",) if self.hosted else _KNOWN_AHEAD
            return Part(self._slot(network), name, graph, call.choices, ahead)

        size = (self.images, self.height, self.width, CHUNK_LENGTH * call.chunks)
        graph = unet(self.config(model), *size, paired=call.paired, controls=len(self.controls) + call.residuals)
        shared = [value for value in graph.inputs if value.name not in ("latent", *_KNOWN_AHEAD)]
        yield part(self.network, f"step {index}", _with(graph, {v: ports.setdefault(v.name, v) for v in shared}))
        for number, control in enumerate(self.controls):
            graph = controlnet(control.config, *size, paired=call.paired, control=number)
            linked = _with(graph, {value: ports[name] for name, value in graph.outputs.items()})
            yield part(control.network, f"step {index} control {number}", linked)

    def _slot(self, network: str) -> Slot:
        return Slot(network, self.precision, "" if self.hoisted else "by layer")  # hoisting stacks weights differently


@dataclass(frozen=True)
class VaeStage:
    """One image at a time: a batch would be no faster, and the VAE's buffers are a job's largest."""

    precision: Precision
    height: int
    width: int
    decodes: bool = True
    choices: KernelChoices = field(default_factory=KernelChoices)
    guest: AuxNetwork[TinyVaeConfig] | None = None  # in place of the checkpoint's decoder

    @property
    def network(self) -> str:
        return self.guest.network if self.guest else "vae"

    def parts(self, model: Architecture) -> list[Part]:
        if self.guest:
            graph = tiny_decoder(self.guest.config, 1, self.height, self.width)
        elif self.decodes:
            graph = vae_decoder(model.vae, 1, self.height, self.width)
        else:
            graph = vae_encoder(model.vae, 1, self.height * model.vae.scale, self.width * model.vae.scale)
        half = "decoder" if self.decodes else "encoder"  # they share nothing, so each is released by itself
        return [Part(Slot(self.network, self.precision, half), "main", graph, self.choices)]


@dataclass(frozen=True)
class UpscalerStage:
    precision: Precision
    height: int  # of a tile, in pixels
    width: int
    guest: AuxNetwork[UpscalerConfig]

    @property
    def network(self) -> str:
        return self.guest.network

    def parts(self, model: Architecture) -> list[Part]:
        graph = upscaler(self.guest.config, 1, self.height, self.width)
        return [Part(Slot(self.network, self.precision), "main", graph)]


@dataclass(frozen=True, eq=False)
class Planned:
    graphs: Mapping[str, Graph]
    plan: Plan
    handed: Mapping[str, Mapping[str, Value]]  # per step routine: where each of its time routine's outputs goes
    slots: Mapping[Slot, list[str]]  # the routines that read each one's weights

    @cached_property
    def inputs(self) -> dict[str, dict[str, Value]]:
        return {name: {value.name: value for value in graph.inputs} for name, graph in self.graphs.items()}

    @property
    def ops(self) -> list[Op]:
        return [call.op for call in self.plan.calls()]

    @cached_property
    def peak(self) -> str:
        """The network and the op at which most is in use."""
        op = self.plan.peak.op
        return next(f"{slot.network} {op.name}" for slot in self.slots if op in self.ops_in(slot))

    @cached_property
    def largest_bytes(self) -> int:
        return self.plan.largest_bytes

    def ops_in(self, slot: Slot) -> list[Op]:
        return [op for name in self.slots.get(slot, ()) for op in self.graphs[name].ops]


class Planner:
    """Plans stages for one architecture and device. It needs no weights."""

    def __init__(self, architecture: Architecture, backend: Backend) -> None:
        self.architecture, self.backend = architecture, backend
        # Not a bound method: that cycle would keep a dropped pipeline's arena until the next garbage collection.
        self.plan = lru_cache(_MOST_PLANS)(partial(_plan, architecture, backend))

    def networks(self, stage: Stage) -> list[Graph]:
        """As the builder makes them."""
        return [part.graph for part in stage.parts(self.architecture)]


def _with(graph: Graph, values: Mapping[Value, Value]) -> Graph:
    return graph.mapped(lambda value: values.get(value, value)) if values else graph


def _plan(architecture: Architecture, backend: Backend, stage: Stage) -> Planned:
    if not (backend.runs_only_engines and isinstance(stage, DenoiserStage)):
        return _plan_parts(architecture, backend, stage)
    if stage.controls or stage.hosted:
        what = "a ControlNet" if stage.controls else "inside another program's sampler"
        raise DeviceError(f"{backend.device} cannot run {what}. Use the device cuda for that.")
    planned = _plan_parts(architecture, backend, replace(stage, hoisted=False))
    steps = {f"step {i}": (planned.graphs[f"step {i}"], call.compiled) for i, call in enumerate(stage.calls)}
    return replace(planned, plan=backend.adopt(planned.plan, dict(steps.items())))


def _plan_parts(architecture: Architecture, backend: Backend, stage: Stage) -> Planned:
    precision = stage.precision
    graphs: dict[str, Graph] = {}
    handed: dict[str, Mapping[str, Value]] = {}
    slots: dict[Slot, list[str]] = {}
    choices: dict[Op, KernelChoices] = {}
    for part in stage.parts(architecture):
        graph = optimise(
            part.graph, lambda op: backend.accepts(op, precision), hoisted=bool(part.ahead), fp8=precision == "fp8"
        )
        routines = {part.name: graph}
        if part.ahead:
            label = part.name.removeprefix("step ")
            prompt, step = hoist(graph, [value for value in graph.inputs if value.name not in part.ahead])
            routines = {f"prompt {label}": prompt}
            if "time" in part.ahead:
                prompt, time = hoist(prompt, [value for value in prompt.inputs if value.name != "context"])
                routines = {f"prompt {label}": prompt, f"time {label}": repeat_batch(time, TIME_BLOCK)}
                handed[part.name] = time.outputs
            routines[part.name] = step
        graphs |= routines
        slots.setdefault(part.slot, []).extend(routines)
        choices |= {op: part.choices for routine in routines.values() for op in routine.ops}

    def choose(op: Op) -> tuple[str, int]:
        offered = backend.kernels(op, precision)
        kernel = choices[op].kernel(op, offered) if choices[op] else offered[0]
        return kernel, backend.scratch_bytes(op, kernel, precision)

    early = [graph for name, graph in graphs.items() if name.startswith(("prompt", "time"))]
    conditioning = {value for graph in early for value in (*graph.inputs, *graph.outputs.values())}
    conditioning |= {value for outputs in handed.values() for value in outputs.values()}
    plan = make_plan(dict(graphs.items()), backend.storage(precision), choose, conditioning, backend.largest_allocation)
    return Planned(graphs, plan, handed, slots)
