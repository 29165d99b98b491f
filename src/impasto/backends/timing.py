"""The rig for running one op by itself: random data, a plan of that op alone, and the repeating of timed calls.

A back end adds its clock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, SupportsFloat, cast

import numpy as np
from numpy.typing import DTypeLike

from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, make_plan
from impasto.graph.values import Precision
from impasto.graph.weight import QuantisedFormat
from impasto.tensors.seeded import SeededBlocks, SeededTensor
from impasto.tensors.stored import StoredTensor, Tensors, assumed_tensors

ROUTINE = "op"

# A clock makes one call of a kernel and gives its seconds. It need not wait for the device until they are converted.
Clock = Callable[[], SupportsFloat]


class Repetition(NamedTuple):
    """How often a kernel is called, and which of its times counts."""

    rounds: int
    enough_seconds: float | None = None  # a kernel that has run this long sits out the remaining rounds
    statistic: Callable[[Iterable[float]], float] = min


def sample_tensors(op: Op, dtype: DTypeLike = np.float16) -> Tensors:
    """Random tensors for an op's weights, each in its weight's format. Floats have this type."""
    tensors: dict[str, StoredTensor] = {}
    for weight in op.weights.values():
        for name, part in assumed_tensors([weight]).items():
            if weight.format == "float":
                tensors[name] = SeededTensor(name, part.shape, dtype)
            else:
                tensors[name] = SeededBlocks(name, part.shape, cast(QuantisedFormat, weight.format))
    return tensors


def one_op_plan(op: Op, kernel: str, scratch_bytes: int, precision: Precision) -> Plan:
    """A plan whose routine `ROUTINE` is this op. Plans of one op differ only in their scratch, which comes last."""
    return make_plan({ROUTINE: Graph((op,), {"out": op.out})}, precision, lambda _: (kernel, scratch_bytes))


def time_kernels(clocks: Mapping[str, Clock], repetition: Repetition) -> dict[str, float]:
    """Each kernel's seconds per call. The kernels take turns, so that a slow spell hits them alike."""
    rounds, enough_seconds, statistic = repetition
    readings: dict[str, list[SupportsFloat]] = {kernel: [] for kernel in clocks}
    for _ in range(rounds):
        for kernel, clock in clocks.items():
            if enough_seconds is None or sum(map(float, readings[kernel])) < enough_seconds:
                readings[kernel].append(clock())
    return {kernel: statistic(map(float, found)) for kernel, found in readings.items()}
