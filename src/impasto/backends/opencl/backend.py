"""The OpenCL back end: planning figures, memory, and what takes over from a kernel that fails its trial."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, get_args
from weakref import WeakSet

import pyopencl as cl

from impasto.backends.base import Program, Weights
from impasto.backends.host_memory import free_host_bytes
from impasto.backends.opencl import choices
from impasto.backends.opencl.context import Context
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.lowering import Form
from impasto.backends.opencl.packing import packed_bytes
from impasto.backends.opencl.planning import OpenClPlanning
from impasto.backends.opencl.program import Arena, OpenClProgram
from impasto.backends.opencl.self_test import Failure, Trials
from impasto.backends.opencl.single_op import measure
from impasto.backends.opencl.weights import OpenClWeights
from impasto.backends.weight_store import weight_uses
from impasto.errors import DeviceError
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, Transfer
from impasto.graph.ring import SLOT_NAME
from impasto.graph.values import ALIGNMENT, Precision
from impasto.graph.weight import QuantisedFormat
from impasto.tensors.stored import Tensors

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode

_RESERVE_BYTES = 256 << 20  # Python, the driver and its programs


class OpenClBackend(OpenClPlanning):
    weight_formats = get_args(QuantisedFormat)
    precisions = ("f32", "f16")
    streams = True

    def __init__(self, device: OpenClDevice, conv: ConvMode = "auto") -> None:
        super().__init__(device, conv)
        self.device = f"opencl:{device.index}"
        self.description = f"{device.name}, {device.driver}" + ("" if conv == "auto" else f", {conv} convolution")
        self.fingerprint = f"opencl {self.description}"
        self.largest_allocation: int = device.largest_allocation // ALIGNMENT * ALIGNMENT
        self._trials = Trials(device)
        self._arena: Arena | None = None
        self._loaded: WeakSet[OpenClWeights] = WeakSet()
        self._told: set[tuple[Failure, str | None]] = set()
        self._notes: list[str] = []

    @cached_property
    def context(self) -> Context:
        return Context(self.chip)

    def weights_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors | None) -> int:
        return sum(packed_bytes(use.weight, tensors) for use in weight_uses(ops))

    def staging_bytes(self, plan: Plan, reading_bytes: int) -> int:
        """Moves pass through the host, which holds each slot's next weights or one band. Only shared memory counts."""
        routines = plan.routines.values()
        slots = (sum(each.nbytes for each in routine.buffers if each.name == SLOT_NAME) for routine in routines)
        bands = (step.nbytes for routine in routines for step in routine.steps() if isinstance(step, Transfer))
        return (reading_bytes + max(slots) + max(bands, default=0)) * self.chip.shares_host_memory

    def free_bytes(self) -> int | None:
        """The device's memory less our own use: OpenCL does not say what other programs hold of it."""
        on_device = self.chip.memory_bytes - self.arena_bytes - sum(weights.nbytes for weights in self._loaded)
        if not self.chip.shares_host_memory:
            return on_device - _RESERVE_BYTES
        on_host = free_host_bytes()
        return on_device if on_host is None else min(on_device, on_host)

    @property
    def reserve_bytes(self) -> int:
        return _RESERVE_BYTES

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes if self._arena else 0

    def resize_arena(self, nbytes: int) -> None:
        self._arena = None  # so that the old and the new never exist together
        if nbytes:
            self.context.queue.finish()
            self._arena = Arena.in_chunks(self.context, nbytes, self.largest_allocation)

    def load(self, tensors: Tensors, precision: Precision) -> OpenClWeights:
        self._loaded.add(weights := OpenClWeights(tensors, self.context))
        return weights

    def bind(self, plan: Plan, weights: Weights) -> Program:
        assert isinstance(weights, OpenClWeights)
        self.context.check_size(plan.largest_bytes)
        if not self._arena or plan.arena_bytes > self._arena.nbytes:
            raise ValueError(f"A plan of {plan.arena_bytes} bytes in an arena of {self.arena_bytes}")
        if plan.arena_bytes > self.largest_allocation and plan.chunk_bytes != self.largest_allocation:
            raise ValueError("The plan is not cut to this device's largest allocation")

        def form(op: Op, kernel: str) -> Form:
            return Form.of(op, kernel, plan.precision, weights.tensors)

        self._trials.hold(form(call.op, call.kernel) for call in plan.calls())
        kernels = {call.op: self._working(call.op, call.kernel, form) for call in plan.calls()}
        return OpenClProgram(plan, kernels, weights, self._arena, self.context)

    def _working(self, op: Op, kernel: str, form: Callable[[Op, str], Form]) -> str | None:
        """The kernel, or the first simpler one that passes its trial. None is the host."""
        failures, chosen = [], None
        for candidate in dict.fromkeys((kernel, *choices.simpler(op))):
            if not (failure := self._trials.failure(form(op, candidate))):
                chosen = candidate
                break
            failures.append(failure)
        for failure in failures:
            self._tell(failure, f"The simpler kernel '{chosen}' takes" if chosen else "The CPU, which is slow, takes")
        return chosen

    def _tell(self, failure: Failure, successor: str | None = None) -> None:
        if (failure, successor) not in self._told:
            self._told.add((failure, successor))
            outcome = f"{successor} over." if successor else "It is left out."
            log = f" The build log:\n{textwrap.indent(failure.log.strip(), '  ')}" if failure.log.strip() else ""
            self._notes.append(f"On {self.description}, kernel {failure.kernel} failed: {failure.what}. {outcome}{log}")

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def fence(self) -> Callable[[], None]:
        marker = cl.enqueue_marker(self.context.queue)
        self.context.queue.flush()
        return marker.wait

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if isinstance(error, cl.MemoryError) or error.code == cl.status_code.OUT_OF_HOST_MEMORY:
                raise MemoryError(str(error)) from error
            raise DeviceError(
                f"The OpenCL driver of {self.chip.name} failed ({error}). It may be short of memory: pass "
                "--max-memory or a smaller size, or use --device cpu."
            ) from error

    def compile(self, work: Iterable[tuple[Op, str]], precision: Precision) -> None:
        self._trials.hold(Form.of(op, kernel, precision, None) for op, kernel in work)

    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        self.compile([(op, kernel) for kernel in kernels], precision)
        failures = {kernel: self._trials.failure(Form.of(op, kernel, precision, None)) for kernel in kernels}
        for failure in filter(None, failures.values()):
            self._tell(failure)
        working = [kernel for kernel in kernels if not failures[kernel]]
        return measure(op, working, precision, self.context) if working else {}

    def close(self) -> None:
        super().close()
        if context := vars(self).pop("context", None):
            with suppress(cl.Error):
                context.queue.finish()
