"""Launching a Triton kernel, and the device functions that several share."""

from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import CompiledLaunch


class TritonLaunch(CompiledLaunch):
    def __init__(self, card: Card, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        self.constants = constants | {"OVERLAP": card.overlaps_launches, "launch_pdl": card.overlaps_launches}
        self.constants["enable_fp_fusion"] = True  # Triton means to turn fused multiply-add off by default

    binary: Any

    def compile(self, pool: Executor) -> None:
        # Runs in the pool because the caller has entered triton.AsyncCompileMode with it.
        self.binary = self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)

    def link(self) -> None:
        """Builds the launcher into Triton's cache with the host's C compiler, and drops it.

        All launchers are modules of one name, so threads that load them at once can each get the other's.
        """
        with suppress(Exception):
            compiled = self.binary.result() if hasattr(self.binary, "result") else self.binary
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Must come before a kernel's first access to the arena. It lets the next kernel start up meanwhile."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def quotient(count, size):
    """Division without a sign, which takes fewer instructions."""
    return (tl.cast(count, tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)


@triton.jit
def logistic(x):
    return tl.fdiv(1.0, 1.0 + tl.exp2(-1.4426950408889634 * x))


@triton.jit
def _normal_tail(x):
    """The share of a normal distribution above x >= 0. The fit leaves GELU within 5e-7, in a third of erf's time."""
    power = (-0.000478853267 * x + 0.00712695241) * x - 0.0519446787
    return tl.exp2(((power * x - 0.459848586) * x - 1.15086377) * x - 1.00002447)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * logistic(x)
    elif ACTIVATION == "quick_gelu":
        x = x * logistic(1.702 * x)
    elif ACTIVATION == "gelu":
        x = tl.maximum(x, 0.0) - tl.abs(x) * _normal_tail(tl.abs(x))
    elif ACTIVATION == "gelu_tanh":
        x = x * logistic(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "tanh":
        x = 2.0 * logistic(2.0 * x) - 1.0
    else:
        tl.static_assert(ACTIVATION is None, "an activation is missing from Triton's kernels")
    return x


@triton.jit
def load_rows(rows, row, STRIDE: tl.constexpr, channel, mask):
    """From an operand that may be a view, as float32."""
    return tl.load(rows + row * STRIDE + channel, mask, 0.0).to(tl.float32)


@triton.jit
def modulate(values, scale, shift, image, channel, mask, SCALE_STRIDE: tl.constexpr, SHIFT_STRIDE: tl.constexpr):
    if scale is not None:
        values *= 1.0 + load_rows(scale, image, SCALE_STRIDE, channel, mask)
    if shift is not None:
        values += load_rows(shift, image, SHIFT_STRIDE, channel, mask)
    return values


@triton.jit
def load_joined(x, tail, row, channel, mask, split, channels):
    """From rows whose first `split` channels are in x and the rest in tail, as float32."""
    if tail is None:
        values = tl.load(x + row * channels + channel, mask, 0.0)
    else:
        first = tl.load(x + row * split + channel, mask & (channel < split), 0.0)
        second = tl.load(tail + row * (channels - split) + (channel - split), mask & (channel >= split), 0.0)
        values = tl.where(channel < split, first, second)
    return values.to(tl.float32)
