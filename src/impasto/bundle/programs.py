"""A plan as a bundle holds it: its ports and routines as JSON, and beside that its routines' lists in one run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from impasto.backends.cpu.choices import conv_kernels, linear_kernels
from impasto.backends.cpu.extension import native
from impasto.backends.cpu.lowering import CpuLowering
from impasto.backends.cpu.weights import CpuPacking
from impasto.backends.weight_store import weight_uses
from impasto.bundle.weights import WeightTable
from impasto.graph.ops import Conv, Linear
from impasto.graph.plan import Plan, Routine, RoutineKey
from impasto.graph.values import Precision, Rate, Value, aligned
from impasto.runtime.planner import Planned

# Those of isa.cpp. Each may want other kernels for the same list.
_INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_bf16", "amx", "neon", "neon_fp16", "neon_bf16")
_ANY_PANEL = 16  # lists do not depend on it, and the library gives each matrix the type that its file has


@dataclass(frozen=True)
class PlannedProgram:
    """A plan of one network, with the names by which the library knows its parts."""

    network: str
    plan: Plan
    roles: Mapping[RoutineKey, str]  # "setup", "times" or "step"
    outputs: Iterable[tuple[str, Value]]
    inputs: Iterable[tuple[str, Value]] = ()  # a name may have a port in each routine
    handed: Mapping[Value, Value] = field(default_factory=dict)  # each table of "times", and where a step reads a row

    @staticmethod
    def of(network: str, planned: Planned) -> PlannedProgram:
        main = planned.main
        routines = planned.routines_of(main.part)
        tables = planned.graphs[routines[Rate.TIMESTEP]].outputs if Rate.TIMESTEP in routines else {}
        return PlannedProgram(
            network,
            planned.plan,
            {key: {Rate.STEP: "step", Rate.TIMESTEP: "times"}.get(rate, "setup") for rate, key in routines.items()},
            list(planned.graphs[main].outputs.items()),
            list(dict.fromkeys(pair for inputs in planned.inputs.values() for pair in inputs.items())),
            {tables[name]: value for name, value in planned.handed[main.part].items()},
        )


class LoweredRoutine(NamedTuple):
    data: bytes
    buffers: Sequence[int]  # those of the weights that it reads
    kernels: Mapping[str, Sequence[int]]


def program_members(
    name: str,
    program: PlannedProgram,
    lower: Callable[[Routine], LoweredRoutine],
    weights: Callable[[], list[int]],
) -> dict[str, bytes]:
    """`weights` gives the weight that each buffer after the arena holds, once all routines are lowered."""
    plan, data, routines = program.plan, b"", []
    floor = max(plan.offset(port) + aligned(port.nbytes(plan.precision)) for port in plan.ports)

    def place(value: Value) -> tuple[int, int]:
        assert value.root is value, "the library reads and writes only whole ports"
        return plan.offset(value), value.rows * value.channels

    for key, role in program.roles.items():
        routine = plan.routines[key]
        own, buffers, kernels = lower(routine)
        scratch = max((buffer.end for buffer in routine.buffers), default=floor) - floor
        sizes = {"scratch_bytes": scratch, "spill_bytes": routine.spill_bytes}
        routines.append({"role": role, "list": [len(data), len(own)], **sizes, "buffers": buffers, "kernels": kernels})
        data += own
    described = {
        "ports_bytes": floor,
        "inputs": [[port, *place(value)] for port, value in program.inputs],
        "outputs": [[port, *place(value)] for port, value in program.outputs],
        "handed": [[*place(table), *place(row)] for table, row in program.handed.items()],
        "weights": weights(),
        "routines": routines,
    }
    return {f"{name}.json": as_json(described), f"{name}.lists": data}


def cpu_members(
    name: str, program: PlannedProgram, table: WeightTable, precisions: Sequence[Precision]
) -> dict[str, bytes]:
    """The very command lists that the CPU back end runs, with the kernels that it takes at these precisions."""
    lowering = CpuLowering(program.plan, cache(lambda use: CpuPacking.of(use, None, _ANY_PANEL)))

    def lower(routine: Routine) -> LoweredRoutine:
        data = lowering.command_list(routine)
        uses = weight_uses(call.op for call in routine.calls)
        return LoweredRoutine(data, [lowering.buffers[use] for use in uses], _other_kernels(routine, precisions))

    def weights() -> list[int]:
        return [table.weight(program.network, use) for use in lowering.buffers]

    return program_members(f"cpu/{name}", program, lower, weights)


def _other_kernels(routine: Routine, precisions: Sequence[Precision]) -> dict[str, list[int]]:
    """Each product's kernel, for the precisions and instruction sets that choose otherwise than the list."""
    products = [(op, call.kernel) for call in routine.calls if isinstance(op := call.op, Conv | Linear)]

    def chosen(op: Conv | Linear, isa: str, precision: Precision) -> str:
        if isinstance(op, Conv):
            return conv_kernels(op, "auto", isa, precision)[0]
        return linear_kernels(op, isa, precision)[0]

    others = {}
    for precision in precisions:
        for isa in _INSTRUCTION_SETS:
            if (own := [(op, chosen(op, isa, precision)) for op, _ in products]) != products:
                kinds = ((native.ConvKernel if isinstance(op, Conv) else native.LinearKernel)[name] for op, name in own)
                others[f"{precision} {isa}"] = [kind.value for kind in kinds]
    return others


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
