"""Stages, the units that are planned, bound and cached: the networks that run together, at one concrete shape."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from impasto.backends.compiled import Compiled
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.graph import Graph
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.values import Precision, Rate


class Slot(NamedTuple):
    """Parts with the same slot share their packed weights, which are loaded and released as one."""

    network: str
    precision: Precision
    variant: str = ""
    quantisable: bool = True  # false for the networks that make pixels: they are small, and their errors would show
    resident: float = 1.0  # the share of the weights' bytes that stays in memory; the rest is streamed
    repeated: bool = False  # whether its network runs at every step of a sampler


class PartId(NamedTuple):
    network: str
    name: str = "main"  # which of the network's graphs
    call: int = 0  # which of the calls that a step makes


class RoutineId(NamedTuple):
    part: PartId
    rate: Rate = Rate.STEP


@dataclass(frozen=True)
class Part:
    """One graph of a stage, as the builder makes it. A value that two parts have in common is one port."""

    slot: Slot
    graph: Graph
    name: str = "main"
    call: int = 0
    choices: KernelChoices = field(default_factory=KernelChoices)
    hoisted: bool = False  # whether it is split into a routine for each rate of its inputs
    compiled: tuple[Compiled, ...] | None = None  # for a denoiser: its engine's files, on a back end that runs such
    banded: bool = False  # whether it works on one picture, whose largest layers may run in bands
    spill_above: int | None = None  # values of more bytes than this are kept in a file, which takes bands too
    eight_bits: EightBits | None = None

    @property
    def id(self) -> PartId:
        return PartId(self.slot.network, self.name, self.call)


class Stage(Hashable, Protocol):
    """Equal stages have the same plan. One that can stream is a dataclass, whose field `resident` its slots get."""

    @property
    def precision(self) -> Precision: ...

    @property
    def slots(self) -> Sequence[Slot]:
        """The slots of its parts, known without building their graphs. The first is that of its main network."""

    def parts(self) -> list[Part]: ...
