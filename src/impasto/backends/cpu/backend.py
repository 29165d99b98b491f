"""The CPU back end. docs/cpu.md describes the kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import get_args

from impasto.backends.base import Backend, ConvMode, Program, Weights
from impasto.backends.cpu.choices import conv_kernels, linear_kernels
from impasto.backends.cpu.clock import measure
from impasto.backends.cpu.extension import choose_isa, native
from impasto.backends.cpu.lowering import COVERAGE, scratch_bytes
from impasto.backends.cpu.processor import processor_name, usable_cpus
from impasto.backends.cpu.program import CpuProgram
from impasto.backends.cpu.weights import CpuPacking, CpuWeights
from impasto.backends.host_memory import free_host_bytes
from impasto.backends.weight_store import weight_uses
from impasto.errors import DeviceError, RequestError
from impasto.graph.ops import Conv, Linear, Op
from impasto.graph.plan import Plan
from impasto.graph.values import Precision, without_8_bits
from impasto.graph.weight import QuantisedFormat
from impasto.tensors.stored import Tensors

MAX_THREADS = 1024
_RESERVE_BYTES = 96 << 20  # Python, NumPy, the tokenizer and the graphs
_BAND_PIXELS = 1024  # for each thread: enough of Winograd's squares to pay for transforming the filters


class CpuBackend(Backend):
    weight_formats = get_args(QuantisedFormat)
    device = "cpu"
    streams = True

    def __init__(self, threads: int | None = None, conv: ConvMode = "auto") -> None:
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise RequestError(f"Cannot use {threads} threads. Pass 1 to {MAX_THREADS}, or leave it out to use all.")
        self._isa, self._conv = choose_isa(), conv
        # Only AMX multiplies bfloat16 so much faster that it surely outruns Winograd in float32.
        self.precisions = ("bf16", "f32", "f16") if self._isa.name == "amx" else ("f32", "f16", "bf16")
        self.has_fast_bf16 = self._isa.name == "avx512_bf16"
        if self._isa.has_int8:
            self.precisions += ("int8",)
        self.threads = threads or min(usable_cpus(), MAX_THREADS)
        self.band_pixels = self.threads * _BAND_PIXELS
        chip = f"{processor_name()}, {self._isa.name}, {self.threads} thread{'s' * (self.threads > 1)}"
        self.description = chip if conv == "auto" else f"{chip}, {conv} convolution"
        self.fingerprint = f"cpu {self.description}"
        self._arena = native.allocate(0)

    @cached_property
    def _device(self) -> native.Device:
        """The threads and their scratch, which planning has no need of."""
        try:
            return native.Device(self._isa, self.threads)
        except RuntimeError as error:
            raise DeviceError(f"Cannot start {self.threads} threads ({error}). Pass fewer with -t.") from error

    def accepts(self, op: Op, precision: Precision) -> bool:
        return COVERAGE.covers(op)

    def kernels(self, op: Op, precision: Precision) -> Sequence[str]:
        if isinstance(op, Conv):
            return conv_kernels(op, self._conv, self._isa.name, precision)
        return linear_kernels(op, self._isa.name, precision) if isinstance(op, Linear) else ("native",)

    def scratch_bytes(self, op: Op, kernel: str, precision: Precision) -> int:
        return scratch_bytes(op)

    def storage(self, precision: Precision) -> Precision:
        return without_8_bits(precision)

    @property
    def fixed_scratch_bytes(self) -> int:
        return self.threads * native.SCRATCH_BYTES

    def weights_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors | None) -> int:
        return sum(CpuPacking.of(use, tensors, self._isa.panel_width).nbytes for use in weight_uses(ops))

    def free_bytes(self) -> int | None:
        return free_host_bytes()

    @property
    def reserve_bytes(self) -> int:
        return _RESERVE_BYTES

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes

    def resize_arena(self, nbytes: int) -> None:
        self._arena = native.allocate(0)  # so that the old and the new never exist together
        self._arena = native.allocate(nbytes)

    def load(self, tensors: Tensors, precision: Precision) -> CpuWeights:
        return CpuWeights(tensors, self._device, self._isa.panel_width)

    def bind(self, plan: Plan, weights: Weights) -> Program:
        assert isinstance(weights, CpuWeights)
        return CpuProgram(plan, weights, self._arena, self._device)

    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        return measure(op, kernels, self.storage(precision), self._device, self.threads, self._isa.panel_width)

    def close(self) -> None:
        super().close()
        vars(self).pop("_device", None)
