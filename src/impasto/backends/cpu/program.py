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
from impasto.graph.activations import Activation
from impasto.graph.coverage import Coverage
from impasto.graph.plan import Call, Plan, RoutineKey
from impasto.graph.values import Precision, Value
from impasto.graph.weight import Weight

# Carried moments are left out, since their raw sums are not exact enough for float32.
COVERAGE = Coverage(
    "The CPU back end",
    {
        ops.Conv: "stride pad tail affine silu upsample image_bias residual",
        ops.Linear: "bias tail affine silu activation gate residual",
        ops.GroupNorm: "tail image_bias silu",
        ops.GroupStats: "tail image_bias",
        ops.Norm: "heads rms gain bias scale shift",
        ops.Rope: "halves",
        ops.Attention: "causal key_heads scale bias cross",
        ops.Pointwise: "tail upsample repeat activation slope slopes times scale shift y gate factor gain",
        ops.CopyTokens: "more first",
    },
)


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
        dtype = dtype_of(value.dtype or self.plan.precision)
        whole = np.ndarray(value.root.shape, dtype, self._arena, self.plan.offset(value.root))
        return whole[..., value.start : value.start + value.channels]

    def write(self, value: Value, array: Array) -> None:
        with np.errstate(over="ignore"):  # what float16 cannot hold is reported where results are checked
            super().write(value, array)

    def run(self, routine: RoutineKey) -> None:
        self._device.run(self._routines[routine])

    def _lower(self, call: Call) -> Iterator[Any]:
        COVERAGE.require(call.op)
        match op := call.op:
            case ops.Conv():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu, op.upsample)
                result = self._output(op.out, self._weight(op, op.bias), op.image_bias, op.residual)
                kernel = native.ConvKernel[call.kernel]
                yield native.Conv(source, self._weights.packed(op), result, op.stride, op.pad, kernel)
            case ops.Linear():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu)
                result = self._output(op.out, self._weight(op, op.bias), None, op.residual, op.activation, op.gate)
                yield native.Linear(source, self._weights.packed(op), result, call.kernel == "strassen")
            case ops.GroupStats():
                yield self._group_stats(op, self._base + call.scratch_offset, self._at(op.out))
            case ops.GroupNorm():
                partials = self._base + call.scratch_offset
                affine = partials + _partials_bytes(op)
                yield self._group_stats(op, partials, affine)
                yield self._pointwise(op.application, affine)
            case ops.Norm():
                yield self._norm(op)
            case ops.Rope():
                yield self._rope(op)
            case ops.Attention():
                yield self._attention(op)
            case ops.Pointwise():
                yield self._pointwise(op)
            case ops.CopyTokens():
                for field, first, target, count in op.runs():
                    yield self._pointwise(ops.Pointwise(out=op.out, x=op.operands[field]), run=(first, target, count))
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
        activation: Activation | None = None,
        gate: Value | None = None,
    ) -> native.Output:
        addresses = self._at(out), bias, self._at(image_bias), self._at(residual)
        stride = image_bias.stride if image_bias else 0
        function, gating = native.Activation[activation or "none"], (self._at(gate), gate.stride if gate else 0)
        return native.Output(*addresses, *_picture(out), out.channels, stride, function, self._storage, *gating)

    def _rows(self, value: Value | None, first: int = 0) -> native.Rows:
        """From each image's token `first` on. Where an image has one row, that row serves all its pixels."""
        if value is None:
            return native.Rows(0, 0, 0)
        skipped = first * value.stride * value.item_bytes(self.plan.precision)
        return native.Rows(self._at(value) + skipped, value.tokens * value.stride, value.stride * (value.tokens > 1))

    def _pointwise(
        self, op: ops.Pointwise, affine: int = 0, run: tuple[int, int, int] | None = None
    ) -> native.Pointwise:
        """With `run`, it covers only some tokens: the first of x, the first of out, and their count."""
        source, target, count = run or (0, 0, 0)
        x, out = self._rows(op.x, source), self._rows(op.out, target)
        tail, times, scale, shift, y, gate = map(self._rows, (op.tail, op.times, op.scale, op.shift, op.y, op.gate))
        operands = x, tail, times, scale, shift, y, gate, out, affine, self._weight(op, op.slopes), self._at(op.gain)
        picture = (op.out.images, 1, count) if run else _picture(op.out)
        sizes = *picture, op.out.channels, _picture(op.x)[2], op.x.channels
        function, slope = native.Activation[op.activation or "none"], 1.0 if op.slope is None else op.slope
        return native.Pointwise(*operands, *sizes, op.upsample, op.repeat, function, slope, op.factor, self._storage)

    def _norm(self, op: ops.Norm) -> native.Norm:
        _check_limit(op, "channels", op.head_size, native.MAX_NORM_CHANNELS)
        rows = self._rows(op.x), self._rows(op.scale), self._rows(op.shift)
        addresses = self._weight(op, op.gain), self._weight(op, op.bias), self._at(op.out)
        sizes = op.x.images, op.x.tokens, op.heads, op.head_size
        return native.Norm(*rows, *addresses, *sizes, op.rms, op.eps, self._storage)

    def _rope(self, op: ops.Rope) -> native.Rope:
        _check_limit(op, "channels per head", op.head_size, native.MAX_HEAD_SIZE)
        sizes = op.x.images, op.rotations.images, op.x.tokens, op.heads, op.head_size
        return native.Rope(self._rows(op.x), self._at(op.rotations), self._at(op.out), *sizes, op.halves, self._storage)

    def _group_stats(self, op: ops.GroupOp, partials: int, affine: int) -> native.GroupStats:
        _check_limit(op, "channels", op.gain.size, native.MAX_NORM_CHANNELS)
        image_bias = self._at(op.image_bias), op.image_bias.stride if op.image_bias else 0
        weights = self._weight(op, op.gain), self._weight(op, op.bias)
        return native.GroupStats(self._input(op.x, op.tail), *image_bias, *weights, op.groups, op.eps, partials, affine)

    def _attention(self, op: ops.Attention) -> native.Attention:
        _check_limit(op, "channels per head", op.head_size, native.MAX_HEAD_SIZE)
        addresses = self._at(op.q), self._at(op.k), self._at(op.v), self._at(op.out)
        sizes = op.q.images, op.queries, op.keys, op.heads, op.heads // op.group, op.head_size
        scoring = op.causal, op.divisor, native.ScoreBias(self._at(op.bias), *op.bias_strides)
        return native.Attention(*addresses, op.q.stride, op.k.stride, op.v.stride, *sizes, *scoring, self._storage)
