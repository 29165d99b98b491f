"""Lowers a plan's calls to the native ops, with every address worked out beforehand."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, Program
from impasto.backends.cpu.extension import native
from impasto.backends.cpu.weights import CpuWeights
from impasto.errors import ModelError
from impasto.graph import ops
from impasto.graph.plan import Call, Plan, RoutineKey
from impasto.graph.values import Precision, Value
from impasto.graph.weight import Weight


def dtype_of(precision: Precision) -> Any:
    if precision != "bf16":
        return {"f32": np.float32, "f16": np.float16}[precision]
    import ml_dtypes  # it takes about a second

    return ml_dtypes.bfloat16


def scratch_bytes(op: ops.Op) -> int:
    """Only group norms use the arena: for each slice's statistics, then for the affine map that they apply."""
    if not isinstance(op, ops.GroupOp):
        return 0
    return _partials_bytes(op) + (op.x.images * 2 * op.gain.size * 4 if isinstance(op, ops.GroupNorm) else 0)


def _partials_bytes(op: ops.GroupOp) -> int:
    return op.x.images * native.STATS_SLICES * op.groups * 2 * 8


def _picture(value: Value) -> tuple[int, int, int]:
    """Images, height and width. Tokens count as a picture one pixel high."""
    height = value.shape[1] if len(value.shape) == 4 else 1
    return value.images, height, value.rows // value.images // height


def _check_limit(op: ops.Op, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(f"{op.name} has {size:,} {what}; the CPU kernels take {limit:,}. Use --device reference.")


class CpuProgram(Program):
    def __init__(self, plan: Plan, weights: CpuWeights, arena: NDArray[np.uint8], device: native.Device) -> None:
        if plan.arena_bytes > arena.nbytes:
            raise ValueError(f"A plan of {plan.arena_bytes} bytes in an arena of {arena.nbytes}")
        # The routines hold bare addresses into the weights and the arena, so both are kept alive here.
        self.plan, self._weights, self._arena, self._device = plan, weights, arena, device
        self._base: int = arena.ctypes.data
        self._storage = native.Storage[plan.precision]
        weights.pack(call.op for call in plan.calls())
        self._routines = {name: native.Routine() for name in plan.routines}
        for name, routine in plan.routines.items():
            for call in routine.calls:
                for lowered in self._lower(call):
                    self._routines[name].append(lowered)

    def port(self, value: Value) -> Any:
        dtype = dtype_of("f32" if value.float32 else self.plan.precision)
        whole = np.ndarray(value.root.shape, dtype, self._arena, self.plan.offset(value.root))
        return whole[..., value.start : value.start + value.channels]

    def write(self, value: Value, array: Array) -> None:
        with np.errstate(over="ignore"):  # what float16 cannot hold is reported where results are checked
            super().write(value, array)

    def run(self, routine: RoutineKey) -> None:
        self._device.run(self._routines[routine])

    def _lower(self, call: Call) -> Iterator[Any]:
        match op := call.op:
            case ops.Conv():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu, op.upsample)
                result = self._output(op.out, self._weight(op, op.bias), op.image_bias, op.residual)
                kernel = native.ConvKernel[call.kernel]
                yield native.Conv(source, self._weights.packed(op), result, op.stride, op.pad, kernel)
            case ops.Linear():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu)
                result = self._output(op.out, self._weight(op, op.bias), None, op.residual, op.activation)
                yield native.Linear(source, self._weights.packed(op), result, call.kernel == "strassen")
            case ops.GroupStats():
                yield self._group_stats(op, self._base + call.scratch_offset, self._at(op.out))
            case ops.GroupNorm():
                partials = self._base + call.scratch_offset
                affine = partials + _partials_bytes(op)
                yield self._group_stats(op, partials, affine)
                yield native.Copy(self._input(op.x, op.tail, affine, op.silu), self._output(op.out))
            case ops.LayerNorm():
                _check_limit(op, "channels", op.x.channels, native.MAX_NORM_CHANNELS)
                addresses = self._at(op.x), self._weight(op, op.gain), self._weight(op, op.bias), self._at(op.out)
                yield native.LayerNorm(*addresses, op.x.rows, op.x.channels, op.eps, self._storage)
            case ops.Attention():
                yield self._attention(op)
            case ops.Activate():
                yield native.Copy(self._input(op.x), self._output(op.out, activation=op.activation))
            case ops.Rectify():
                arrays = self._at(op.x), self._weight(op, op.slopes), self._at(op.out)
                yield native.Rectify(*arrays, op.x.rows, op.x.channels, op.slope, self._storage)
            case ops.AddScaled():
                addresses = self._at(op.x), self._at(op.y), self._at(op.gain), self._at(op.out)
                yield native.AddScaled(*addresses, op.x.rows, op.x.channels, op.scale, self._storage)
            case ops.Add():
                yield native.Copy(self._input(op.x), self._output(op.out, residual=op.y))
            case ops.AddImageBias():
                yield native.Copy(self._input(op.x), self._output(op.out, image_bias=op.image_bias))
            case ops.Concat():
                yield native.Copy(self._input(op.x, op.tail), self._output(op.out))
            case ops.Upsample():
                yield native.Copy(self._input(op.x, upsample=True), self._output(op.out))
            case ops.Repeat():
                yield native.Copy(self._input(op.x), self._output(op.out))
            case _:
                raise NotImplementedError(type(op))

    def _at(self, value: Value | None) -> int:
        return self._base + self.plan.offset(value) if value else 0

    def _weight(self, op: ops.Op, weight: Weight | None) -> int:
        return self._weights.address(op, weight) if weight else 0

    def _input(
        self, x: Value, tail: Value | None = None, affine: int = 0, silu: bool = False, upsample: bool = False
    ) -> native.Input:
        tail_channels = tail.channels if tail else 0
        return native.Input(
            self._at(x), self._at(tail), affine, *_picture(x), x.channels, tail_channels, silu, upsample, self._storage
        )

    def _output(
        self,
        out: Value,
        bias: int = 0,
        image_bias: Value | None = None,
        residual: Value | None = None,
        activation: ops.Activation | None = None,
    ) -> native.Output:
        addresses = self._at(out), bias, self._at(image_bias), self._at(residual)
        stride = image_bias.stride if image_bias else 0
        function = native.Activation[activation or "none"]
        return native.Output(*addresses, *_picture(out), out.channels, stride, function, self._storage)

    def _group_stats(self, op: ops.GroupOp, partials: int, affine: int) -> native.GroupStats:
        _check_limit(op, "channels", op.gain.size, native.MAX_NORM_CHANNELS)
        image_bias = self._at(op.image_bias), op.image_bias.stride if op.image_bias else 0
        weights = self._weight(op, op.gain), self._weight(op, op.bias)
        return native.GroupStats(self._input(op.x, op.tail), *image_bias, *weights, op.groups, op.eps, partials, affine)

    def _attention(self, op: ops.Attention) -> native.Attention:
        _check_limit(op, "channels per head", op.head_size, native.MAX_HEAD_SIZE)
        addresses = self._at(op.q), self._at(op.k), self._at(op.v), self._at(op.out)
        sizes = op.q.images, op.queries, op.keys, op.heads, op.head_size
        return native.Attention(*addresses, op.q.stride, op.k.stride, op.v.stride, *sizes, op.causal, self._storage)
