"""OpenCL's part of a bundle: lists of launches, the kernels' sources, and the trials that a driver has to pass.

A list is 64-bit words. A launch is its variant, its trial, its work groups, its operations and its count of arguments,
and then two words for each argument: a buffer and an offset, or _NOT_GIVEN and 0, or _SCALAR and its 32 bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.lowering import ARENA
from impasto.backends.opencl import choices
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.lowering import Argument, Form, Scratch, lower
from impasto.backends.opencl.packing import BITS, Piece, constants_for
from impasto.backends.opencl.planning import OpenClPlanning
from impasto.backends.opencl.self_test_cases import samples
from impasto.backends.opencl.variants import KernelVariant
from impasto.bundle.programs import LoweredRoutine, PlannedProgram, as_json, cpu_members, program_members
from impasto.bundle.weights import TRIAL, WeightTable
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.plan import Call, Routine, make_plan
from impasto.graph.weight import BLOCK_LAYOUTS

# Kernels are chosen for a phone's GPU, which has few registers. Any device gives a buffer of 128 MiB.
PHONE = OpenClDevice(0, "phone", "", "", 0, False, True, 8, 700, 1 << 32, 128 << 20, 32 << 10, 256)
_NOT_GIVEN, _SCALAR, _NO_TRIAL = -1, -2, -1
_WIDEST = "float32"  # a weight is cut into the pieces that this type needs, so that they suit any
_TRIAL_TYPES = {1: _WIDEST, 32: "q8_0", 256: "q4_k"}  # one with each count of inputs in a block
# The library defines these: they follow from the device and from the file.
_LEFT_OPEN = {"ROLLED", *(name.upper() for stored in (*BITS, *BLOCK_LAYOUTS) for name in constants_for(stored))}


class PhonePlanning(OpenClPlanning):
    """It plans for PHONE, and can do nothing else."""

    def __init__(self) -> None:
        super().__init__(PHONE)

    def _refuse(self, *arguments: Any, **named: Any) -> Any:
        raise TypeError("The device is not here")

    weights_bytes = free_bytes = resize_arena = load = bind = measure = _refuse
    arena_bytes = 0


class LaunchWriter:
    def __init__(self, table: WeightTable) -> None:
        self._table = table
        self._variants: dict[KernelVariant, int] = {}
        self._forms: dict[Form, int] = {}

    def members(self, name: str, program: PlannedProgram) -> dict[str, bytes]:
        """The plan with its own kernels, and with those that have no barrier and need no scratch."""
        tiled = self._program(f"tiled/{name}", program, lambda call: call.kernel)
        return tiled | self._program(
            f"plain/{name}", program, lambda call: [call.kernel, *choices.simpler(call.op)][-1]
        )

    def common_members(self) -> dict[str, bytes]:
        """The sources and the trials of all the launches so far."""
        members: dict[str, bytes] = {}
        for form, number in list(self._forms.items()):
            for inputs, stored in _TRIAL_TYPES.items() if form.stored else [(1, "")]:
                if ops := samples(replace(form, stored=stored)):
                    members |= self._trial(f"trials/{number}-{inputs}", form, ops)
        bodies, variants = {}, []
        for variant in self._variants:
            defines, mark, body = variant.source.partition("#line")
            bodies[variant.kernel] = mark + body
            variants.append({"kernel": variant.kernel, "threads": variant.threads, "defines": defines})
        types = {
            stored: "".join(f"#define {name.upper()} {int(value)}\n" for name, value in constants_for(stored).items())
            for stored in (*BITS, *BLOCK_LAYOUTS)
        }
        return members | {"kernels.json": as_json({"variants": variants, "bodies": bodies, "weight_types": types})}

    def _trial(self, name: str, form: Form, ops: Sequence[Op]) -> dict[str, bytes]:
        """A routine for each op, on OpenCL and on the CPU. The two plans have the same ports."""
        graphs = {index: Graph((op,), {"out": op.out}) for index, op in enumerate(ops)}
        cpu, phone = CpuBackend(1), PhonePlanning()

        def planned(kernel_of: Callable[[Op], str], scratch_bytes: Callable[..., int]) -> PlannedProgram:
            plan = make_plan(graphs, "f32", lambda op: (kernel_of(op), scratch_bytes(op, kernel_of(op), "f32")))
            return PlannedProgram(TRIAL.name, plan, dict.fromkeys(graphs, "step"), [("out", op.out) for op in ops])

        on_cpu = planned(lambda op: cpu.kernels(op, "f32")[0], cpu.scratch_bytes)
        tried = self._program(
            name, planned(lambda op: form.kernel, phone.scratch_bytes), lambda call: call.kernel, form
        )
        return cpu_members(name, on_cpu, self._table, ()) | tried

    def _program(
        self, name: str, program: PlannedProgram, kernel_of: Callable[[Call], str], tried: Form | None = None
    ) -> dict[str, bytes]:
        buffers: dict[Piece, int] = {}

        def words_of(argument: Argument, call: Call) -> tuple[int, int]:
            if argument is None:
                return _NOT_GIVEN, 0
            if isinstance(argument, int | float):
                return _SCALAR, struct.unpack("I", struct.pack("f" if isinstance(argument, float) else "i", argument))[
                    0
                ]
            if isinstance(argument, Piece):
                return buffers.setdefault(argument, 1 + len(buffers)), 0
            if isinstance(argument, Scratch):
                return ARENA, call.scratch_offset + argument.offset
            return ARENA, program.plan.offset(argument)

        def lowered(routine: Routine) -> LoweredRoutine:
            words: list[int] = []
            read: dict[int, None] = {}
            for call in routine.calls:
                for head, arguments in self._launches(call.op, kernel_of(call), tried):
                    words += (*head, len(arguments), *(word for each in arguments for word in words_of(each, call)))
                    read |= {buffers[each]: None for each in arguments if isinstance(each, Piece)}
            return LoweredRoutine(struct.pack(f"<{len(words)}q", *words), list(read), {})

        def weights() -> list[int]:
            return [self._table.weight(program.network, piece) for piece in buffers]

        return program_members(name, program, lowered, weights)

    def _launches(self, op: Op, kernel: str, tried: Form | None) -> Iterator[tuple[tuple[int, ...], Sequence[Any]]]:
        form = tried or Form.of(op, kernel, "f32", None)
        form = replace(form, stored=form.stored and _WIDEST)
        for variant, groups, arguments, flops in lower(op, kernel, form, PHONE):
            general = replace(variant, constants=tuple(each for each in variant.constants if each[0] not in _LEFT_OPEN))
            # A product's trial depends on its weights' type, so it goes with the launches that read them.
            has_trial = not form.stored or variant.kernel == "product"
            trial = self._forms.setdefault(form, len(self._forms)) if has_trial else _NO_TRIAL
            yield (self._variants.setdefault(general, len(self._variants)), trial, groups, flops), arguments
