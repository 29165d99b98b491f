"""From a stage to its plan for one device. Planning needs no weights and allocates nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from impasto.backends.base import Backend
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes import optimise
from impasto.graph.passes.bands import accepting_bands, overlay_bands, spill_bands
from impasto.graph.passes.formats import assign_formats
from impasto.graph.passes.hoist import hoist, repeat_batch
from impasto.graph.passes.pair_norms import pair_norms
from impasto.graph.plan import Call, Plan, make_plan
from impasto.graph.values import Precision, Rate, Value
from impasto.graph.weight import WeightFormat
from impasto.runtime.stage import Part, PartId, RoutineId, Slot, Stage

TIME_BLOCK = 16  # timesteps' work is done for this many calls at once; a fixed number keeps the steps out of plans
_MOST_PLANS = 32

# For each slot with quantised weights, the format of each such tensor.
Formats = frozenset[tuple[Slot, frozenset[tuple[str, WeightFormat]]]]


@dataclass(frozen=True, eq=False)
class Planned:
    graphs: Mapping[RoutineId, Graph]
    plan: Plan
    inputs: Mapping[RoutineId, Mapping[str, Value]]  # those of the network itself, without what is hoisted
    handed: Mapping[PartId, Mapping[str, Value]]  # where a step reads each output of its part's timestep routine
    slots: Mapping[Slot, list[RoutineId]]  # the routines that read each slot's weights
    reading_bytes: int = 0  # the most that the host needs to read one of the streamed weights

    @property
    def main(self) -> RoutineId:
        """The routine that gives the stage's result."""
        return RoutineId(next(iter(self.graphs)).part)

    @property
    def ops(self) -> list[Op]:
        return [call.op for call in self.plan.calls()]

    @property
    def step_calls(self) -> list[Call]:
        """The calls that are made at every step."""
        return [call for name in self.graphs if name.rate == Rate.STEP for call in self.plan.routines[name].calls]

    @cached_property
    def peak(self) -> str:
        """The network and the op at which most memory is in use."""
        op = self.plan.peak.op
        return next(f"{slot.network} {op.name}" for slot in self.slots if op in self.ops_in(slot))

    def ops_in(self, slot: Slot) -> list[Op]:
        return [op for routine in self.slots.get(slot, ()) for op in self.graphs[routine].ops]

    def resident_ops_in(self, slot: Slot) -> list[Op]:
        calls = (call for routine in self.slots.get(slot, ()) for call in self.plan.routines[routine].calls)
        return [call.op for call in calls if call.weights_offset is None]

    def routines_of(self, part: PartId) -> dict[Rate, RoutineId]:
        return {routine.rate: routine for routine in self.graphs if routine.part == part}


class Planner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # Not a bound method: that cycle would keep a dropped pipeline's arena until the next garbage collection.
        self._plan = lru_cache(_MOST_PLANS)(partial(_plan, backend))

    def plan(self, stage: Stage, formats: Formats = frozenset()) -> Planned:
        return self._plan(stage, formats)


def _plan(backend: Backend, stage: Stage, formats: Formats) -> Planned:
    precision, parts, stored = stage.precision, stage.parts(), dict(formats)
    graphs: dict[RoutineId, Graph] = {}
    inputs: dict[RoutineId, Mapping[str, Value]] = {}
    handed: dict[PartId, Mapping[str, Value]] = {}
    slots: dict[Slot, list[RoutineId]] = {}
    choices: dict[Op, KernelChoices] = {}
    conditioning: set[Value] = set()
    for part in parts:
        graph = _optimised(assign_formats(part.graph, dict(stored.get(part.slot, ()))), part, backend, precision)
        by_rate, handed[part.id] = _split(graph) if part.hoisted else ({max(v.rate for v in graph.inputs): graph}, {})
        computed = {graph.whole(op.out) for op in graph.ops}
        conditioning.update(handed[part.id].values())
        for rate, unpaired in by_rate.items():
            own = pair_norms(unpaired, lambda op: backend.accepts(op, precision))
            routine, read = RoutineId(part.id, rate), own.inputs
            graphs[routine], inputs[routine] = own, {value.name: value for value in read if value not in computed}
            slots.setdefault(part.slot, []).append(routine)
            choices |= dict.fromkeys(own.ops, part.choices)
            if part.hoisted and rate != Rate.STEP:
                conditioning.update(read, own.outputs.values())

    def choose(op: Op) -> tuple[str, int]:
        offered = backend.kernels(op, precision)
        kernel = choices[op].kernel(op, offered) if choices[op] else offered[0]
        return kernel, backend.scratch_bytes(op, kernel, precision)

    plan = make_plan(graphs, backend.storage(precision), choose, conditioning, backend.largest_allocation)
    steps = {RoutineId(part.id): part.compiled for part in parts if part.compiled is not None}
    if backend.runs_only_engines and steps:
        plan = backend.adopt(plan, {step: (graphs[step], files) for step, files in steps.items()})
    return Planned(graphs, plan, inputs, handed, slots)


def _optimised(graph: Graph, part: Part, backend: Backend, precision: Precision) -> Graph:
    def accepts(op: Op) -> bool:
        return backend.accepts(op, precision)

    storage = backend.storage(precision)
    if part.spill_above is not None:
        fused = optimise(graph, accepting_bands(accepts, storage, part.spill_above))
        return spill_bands(fused, storage, part.spill_above)
    graph = optimise(graph, accepts, hoisted=part.hoisted, eight_bits=part.eight_bits)
    return overlay_bands(graph, storage, backend.band_pixels) if part.banded and backend.band_pixels else graph


def _split(graph: Graph) -> tuple[dict[Rate, Graph], Mapping[str, Value]]:
    """The graph's routines by rate, and the values in which a step reads the timestep routine's results."""
    by_rate = hoist(graph)
    if (table := by_rate.get(Rate.TIMESTEP)) is None:
        return by_rate, {}
    return by_rate | {Rate.TIMESTEP: repeat_batch(table, TIME_BLOCK)}, table.outputs
