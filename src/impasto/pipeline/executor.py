"""Owns what a pipeline holds on its device: each network's weights, the one arena, and a bounded cache of programs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from impasto.backends.base import Program, Weights
from impasto.graph.tensors import Tensors
from impasto.graph.values import Precision
from impasto.pipeline.stages import Planned, Planner, Stage, UNetStage, VaeStage

MOST_PROGRAMS = 24


class Bound(NamedTuple):
    planned: Planned
    program: Program


class _Slot(NamedTuple):
    """Stages with the same slot share their packed weights."""

    network: str
    precision: Precision
    hoisted: bool  # hoisting stacks weights differently
    encodes: bool  # the VAE's halves share nothing, so each is released by itself

    @staticmethod
    def of(stage: Stage) -> "_Slot":
        encodes = isinstance(stage, VaeStage) and not stage.decodes
        return _Slot(stage.network, stage.precision, isinstance(stage, UNetStage) and stage.hoisted, encodes)


class Executor:
    def __init__(self, planner: Planner, tensors: Mapping[str, Tensors] | None) -> None:
        """`tensors` are by network. Without them it can only say how much memory stages take."""
        self.planner, self.backend = planner, planner.backend
        self._take(tensors)
        self._weights: dict[_Slot, Weights] = {}
        self._programs: OrderedDict[Stage, Bound] = OrderedDict()

    def __getitem__(self, stage: Stage) -> Bound:
        return self._programs[stage]

    @property
    def held_bytes(self) -> int:
        return self.backend.arena_bytes + sum(weights.nbytes for weights in self._weights.values())

    def arena_bytes(self, stages: Sequence[Stage]) -> int:
        return max(self.planner.plan(stage).plan.arena_bytes for stage in stages)

    def prepare(
        self, stages: Sequence[Stage], room: int | None = None, on_bind: Callable[[Stage], None] = lambda stage: None
    ) -> None:
        """Make these stages ready to run in any order. What they do not need is kept while all fits in `room` bytes."""
        assert self._tensors is not None
        arena = max(self.arena_bytes(stages), self.backend.arena_bytes)
        if room is not None and (self.held_bytes > room or not all(stage in self._programs for stage in stages)):
            needed = {_Slot.of(stage) for stage in stages}
            idle = [slot for slot in self._weights if slot not in needed]
            if self.weights_bytes(tuple(stages)) + sum(self._weights[slot].nbytes for slot in idle) + arena > room:
                self._release(idle)
                arena = self.arena_bytes(stages)
        if arena != self.backend.arena_bytes:
            self._programs.clear()  # they hold addresses in the old arena
            self.backend.resize_arena(arena)

        for stage in stages:
            if stage not in self._programs:
                on_bind(stage)
                slot, planned = _Slot.of(stage), self.planner.plan(stage)
                if slot not in self._weights:
                    self._weights[slot] = self.backend.load(self._tensors[stage.network], stage.precision)
                self._programs[stage] = Bound(planned, self.backend.bind(planned.plan, self._weights[slot]))
            self._programs.move_to_end(stage)
        while len(self._programs) > max(MOST_PROGRAMS, len(stages)):
            self._programs.popitem(last=False)

    def switch(self, tensors: Mapping[str, Tensors]) -> None:
        """Take another checkpoint of the same architecture. Programs stay bound, because the weights stay in place."""
        try:
            self._release([s for s, weights in self._weights.items() if not weights.replace(tensors[s.network])])
        except BaseException:  # half of each checkpoint is no checkpoint: read the old one again when it is needed
            self._release(list(self._weights))
            raise
        self._take(tensors)

    def release_all(self) -> None:
        self._release(list(self._weights))
        self.backend.resize_arena(0)

    def _take(self, tensors: Mapping[str, Tensors] | None) -> None:
        self._tensors = tensors
        self.weights_bytes = lru_cache(64)(partial(_weights_bytes, self.planner, tensors or {}))

    def _release(self, slots: Sequence[_Slot]) -> None:
        for stage in [stage for stage in self._programs if _Slot.of(stage) in slots]:
            del self._programs[stage]
        for slot in slots:
            del self._weights[slot]


def _weights_bytes(planner: Planner, tensors: Mapping[str, Tensors], stages: tuple[Stage, ...]) -> int:
    total = 0
    for slot in {_Slot.of(stage) for stage in stages}:
        ops = [op for stage in stages if _Slot.of(stage) == slot for op in planner.plan(stage).ops]
        total += planner.backend.weights_bytes(ops, slot.precision, tensors.get(slot.network) or None)
    return total
