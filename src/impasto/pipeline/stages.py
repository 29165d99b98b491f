"""The units that are planned, bound and cached: one network at one concrete shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

from impasto.backends.base import Backend
from impasto.engines.choices import KernelChoices
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes import optimise
from impasto.graph.passes.hoist import hoist, repeat_batch
from impasto.graph.plan import Plan, make_plan
from impasto.graph.values import Precision, Value
from impasto.models.clip import CHUNK_LENGTH, clip
from impasto.models.config import Architecture
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder

TIME_BLOCK = 16  # time embeddings are worked out for this many calls at once; a fixed number keeps steps out of plans
_MOST_PLANS = 32


@dataclass(frozen=True)
class TextStage:
    precision: Precision
    encoder: int
    chunks: int
    layers: int
    normed: bool

    @property
    def network(self) -> str:
        return f"text encoder {self.encoder + 1}"


@dataclass(frozen=True)
class UNetCall:
    chunks: int
    paired: bool  # whether it carries the prompt's and the negative's rows together
    choices: KernelChoices = field(default_factory=KernelChoices)


@dataclass(frozen=True)
class UNetStage:
    """Call i has the routine "step i". Hoisted, it also has "prompt i" and "time i", which run far less often."""

    precision: Precision
    images: int
    height: int  # in latent cells, as in the VAE's stages
    width: int
    calls: tuple[UNetCall, ...]
    hoisted: bool = True
    network = "unet"


@dataclass(frozen=True)
class VaeStage:
    """One image at a time: a batch would be no faster, and the VAE's buffers are a job's largest."""

    precision: Precision
    height: int
    width: int
    decodes: bool = True
    choices: KernelChoices = field(default_factory=KernelChoices)
    network = "vae"


Stage = TextStage | UNetStage | VaeStage


@dataclass(frozen=True, eq=False)
class Planned:
    graphs: Mapping[str, Graph]
    plan: Plan
    handed: Mapping[str, Mapping[str, Value]]  # per step routine: where each of its time routine's outputs goes

    @cached_property
    def inputs(self) -> dict[str, dict[str, Value]]:
        return {name: {value.name: value for value in graph.inputs} for name, graph in self.graphs.items()}

    @property
    def ops(self) -> list[Op]:
        return [call.op for call in self.plan.calls()]


class Planner:
    """Plans stages for one architecture and device. It needs no weights."""

    def __init__(self, architecture: Architecture, backend: Backend) -> None:
        self.architecture, self.backend = architecture, backend
        # Not a bound method: that cycle would keep a dropped pipeline's arena until the next garbage collection.
        self.plan = lru_cache(_MOST_PLANS)(partial(_plan, architecture, backend))

    def networks(self, stage: Stage) -> list[Graph]:
        """As the builder makes them."""
        return _networks(self.architecture, stage)


def _networks(model: Architecture, stage: Stage) -> list[Graph]:
    if isinstance(stage, TextStage):
        return [clip(model.text_encoders[stage.encoder], stage.chunks, stage.layers, normed=stage.normed)]
    if isinstance(stage, UNetStage):
        size = (stage.images, stage.height, stage.width)
        return [unet(model.unet, *size, CHUNK_LENGTH * call.chunks, paired=call.paired) for call in stage.calls]
    if stage.decodes:
        return [vae_decoder(model.vae, 1, stage.height, stage.width)]
    return [vae_encoder(model.vae, 1, stage.height * model.vae.scale, stage.width * model.vae.scale)]


def _plan(architecture: Architecture, backend: Backend, stage: Stage) -> Planned:
    precision = stage.precision
    graphs: dict[str, Graph] = {}
    handed: dict[str, Mapping[str, Value]] = {}
    choices: dict[Op, KernelChoices] = {}
    for index, network in enumerate(_networks(architecture, stage)):
        hoisted = isinstance(stage, UNetStage) and stage.hoisted
        graph = optimise(network, lambda op: backend.accepts(op, precision), hoisted=hoisted)
        routines = {f"step {index}" if isinstance(stage, UNetStage) else "main": graph}
        if hoisted:
            once, step = hoist(graph, [value for value in graph.inputs if value.name == "latent"])
            prompt, time = hoist(once, [value for value in once.inputs if value.name != "context"])
            table = repeat_batch(time, TIME_BLOCK)
            routines = {f"prompt {index}": prompt, f"time {index}": table, f"step {index}": step}
            handed[f"step {index}"] = time.outputs
        graphs |= routines
        if not isinstance(stage, TextStage):
            tuned = stage.calls[index].choices if isinstance(stage, UNetStage) else stage.choices
            choices |= {op: tuned for routine in routines.values() for op in routine.ops}

    def choose(op: Op) -> tuple[str, int]:
        offered = backend.kernels(op, precision)
        kernel = choices[op].kernel(op, offered) if choices else offered[0]
        return kernel, backend.scratch_bytes(op, kernel, precision)

    early = [graph for name, graph in graphs.items() if name.startswith(("prompt", "time"))]
    conditioning = {value for graph in early for value in (*graph.inputs, *graph.outputs.values())}
    conditioning |= {value for outputs in handed.values() for value in outputs.values()}
    return Planned(graphs, make_plan(graphs, backend.storage(precision), choose, conditioning), handed)
