"""One op by itself on random data, for trials and for timing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from impasto.backends.opencl.context import Context
from impasto.backends.opencl.launching import Ready, start
from impasto.backends.opencl.program import Arena, OpenClProgram
from impasto.backends.opencl.scratch import scratch_bytes
from impasto.backends.opencl.weights import OpenClWeights
from impasto.backends.reference.kernels import evaluate
from impasto.backends.timing import ROUTINE, Clock, Repetition, one_op_plan, sample_tensors, time_kernels
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes.formats import assign_formats
from impasto.graph.values import Precision
from impasto.graph.weight import BLOCK_LAYOUTS
from impasto.tensors.seeded import fill_noise
from impasto.tensors.stored import read_weight

_REPETITION = Repetition(rounds=4, enough_seconds=0.05)
_GAP_SECONDS = 2e-6  # between two launches, at best


def measure(op: Op, kernels: Sequence[str], precision: Precision, context: Context) -> dict[str, float]:
    """Each kernel's shortest call, by the device's own clock."""
    programs, queue = _bind(op, kernels, precision, "float16", context), context.profiling_queue()
    clocks: dict[str, Clock] = {
        kernel: partial(_time_launches, program.routines[ROUTINE], queue, context)
        for kernel, program in programs.items()
    }
    return time_kernels(clocks, _REPETITION)


def relative_error(op: Op, kernel: str, precision: Precision, stored: str, context: Context) -> float:
    """How far a kernel's result is from the reference's, with the op's matrices `stored` as `stored_as` says."""
    if stored in BLOCK_LAYOUTS:
        formats = {w.names[0]: stored for w in op.weights.values() if len(w.shape) > 1}
        (op,), stored = assign_formats(Graph((op,), {}), formats).ops, "float16"
    elif stored == "bfloat16":
        import ml_dtypes  # noqa: F401 - gives NumPy that name, and takes a second that other trials need not pay
    program, tensors = _bind(op, [kernel], precision, stored, context)[kernel], sample_tensors(op, stored)
    given = {field: program.read(value) for field, value in op.operands.items()}
    given |= {field: read_weight(weight, tensors).astype(np.float32) for field, weight in op.weights.items()}
    want = evaluate(op, given)
    program.write(op.out, np.nan)
    program.run(ROUTINE)
    return float(np.linalg.norm(program.read(op.out) - want) / np.linalg.norm(want))


def _bind(
    op: Op, kernels: Sequence[str], precision: Precision, dtype: str, context: Context
) -> dict[str, OpenClProgram]:
    """A program for each kernel, on common data. Each value has a buffer of its own, so that checkers see overruns."""
    largest = context.device.largest_allocation
    plans = {kernel: one_op_plan(op, kernel, scratch_bytes(op, kernel, largest), precision) for kernel in kernels}
    roomiest = max(plans.values(), key=lambda plan: plan.arena_bytes)
    sizes = {roomiest.offset(port): port.nbytes(precision) for port in roomiest.ports}
    sizes |= {call.scratch_offset: call.scratch_bytes for call in roomiest.calls() if call.scratch_bytes}
    arena, weights = Arena(context, sizes), OpenClWeights(sample_tensors(op, dtype), context)
    programs = {kernel: OpenClProgram(plan, {op: kernel}, weights, arena, context) for kernel, plan in plans.items()}
    for seed, root in enumerate(dict.fromkeys(value.root for value in op.operands.values())):
        port = programs[kernels[0]].port(root)
        context.write(port.place.buffer, 0, fill_noise(np.empty(root.shape, port.dtype), seed))
    return programs


def _time_launches(launches: list[Ready], queue: Any, context: Context) -> float:
    events = start(launches, queue, context.device)
    queue.finish()
    return float(sum(1e-9 * (event.profile.end - event.profile.start) + _GAP_SECONDS for event in events))
