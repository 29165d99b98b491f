"""From a plan's routines to command lists. Nothing here needs memory or a weight's values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from impasto.backends.cpu import commands
from impasto.backends.cpu.commands import UNUSED, Command, Operand
from impasto.backends.cpu.extension import native
from impasto.backends.weight_store import WeightUse, slot_offsets
from impasto.errors import ModelError
from impasto.graph import ops
from impasto.graph.activations import Activation
from impasto.graph.coverage import Coverage
from impasto.graph.plan import Call, FillSlot, Move, Plan, Routine, Spill, Transfer
from impasto.graph.values import Value
from impasto.graph.weight import Weight

if TYPE_CHECKING:
    from impasto.backends.cpu.weights import CpuPacking

ARENA = 0  # the first buffer

# Carried moments are left out, since their raw sums are not exact enough for float32.
COVERAGE = Coverage(
    "The CPU back end",
    {
        ops.Conv: "stride pad tail affine silu upsample image_bias residual band above",
        ops.Linear: "bias tail affine silu activation gate residual",
        ops.GroupNorm: "tail image_bias silu",
        ops.GroupStats: "tail image_bias earlier running",
        ops.Norm: "heads rms gain bias scale shift",
        ops.Rope: "halves",
        ops.HadamardTransform: "",
        ops.Emphasis: "",
        ops.Attention: "causal key_heads scale bias cross",
        ops.Pointwise: "tail upsample repeat activation slope slopes times scale shift y gate factor gain",
        ops.CopyTokens: "more first",
    },
)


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


def _moved(move: Move) -> Command:
    if isinstance(move, Transfer):
        kind = commands.SpillCommand if isinstance(move, Spill) else commands.RestoreCommand
        return kind(Operand(ARENA, move.offset), move.nbytes, move.position)
    return (commands.FillCommand if isinstance(move, FillSlot) else commands.AwaitCommand)(move.segment)


class CpuLowering:
    """Each resident weight is a buffer of its own, so a list does not depend on an instruction set's packing."""

    def __init__(self, plan: Plan, packing: Callable[[WeightUse], CpuPacking]) -> None:
        self._plan, self._packing, self._storage = plan, packing, native.Storage[plan.precision]
        self.buffers: dict[WeightUse, int] = {}  # the number of each weight that the lists so far read, in order
        self._slots = {call.op: call.weights_offset for call in plan.calls()}

    def command_list(self, routine: Routine) -> bytes:
        lowered = (self._lower(step) if isinstance(step, Call) else [_moved(step)] for step in routine.steps())
        return commands.encode(chain.from_iterable(lowered), len(routine.segments), routine.spill_bytes)

    def _lower(self, call: Call) -> Iterator[Command]:
        COVERAGE.require(call.op)
        match op := call.op:
            case ops.Conv():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu, op.upsample)._replace(skip=op.above)
                result = self._output(op.out, self._weight(op, op.bias), op.image_bias, op.residual)
                kernel = native.ConvKernel[call.kernel]
                yield commands.ConvCommand(source, self._packed(op), result, op.stride, op.pad, kernel)
            case ops.Linear():
                source = self._input(op.x, op.tail, self._at(op.affine), op.silu)
                result = self._output(op.out, self._weight(op, op.bias), None, op.residual, op.activation, op.gate)
                yield commands.LinearCommand(source, self._packed(op), result, native.LinearKernel[call.kernel])
            case ops.GroupStats():
                stats = self._group_stats(op, Operand(ARENA, call.scratch_offset), self._at(op.out))
                yield stats._replace(earlier=self._at(op.earlier), running=op.running)
            case ops.GroupNorm():
                partials = Operand(ARENA, call.scratch_offset)
                affine = partials.after(_partials_bytes(op))
                yield self._group_stats(op, partials, affine)
                yield self._pointwise(op.application, affine)
            case ops.Norm():
                yield self._norm(op)
            case ops.Rope():
                yield self._rope(op)
            case ops.HadamardTransform():
                yield commands.HadamardCommand(self._at(op.x), self._at(op.out), op.runs, op.size, self._storage)
            case ops.Emphasis():
                sizes = op.x.images, op.x.tokens, op.x.channels
                yield commands.EmphasisCommand(self._at(op.x), self._at(op.out), *sizes, self._storage)
            case ops.Attention():
                yield self._attention(op)
            case ops.Pointwise():
                yield self._pointwise(op)
            case ops.CopyTokens():
                for field, first, target, count in op.runs():
                    yield self._pointwise(ops.Pointwise(out=op.out, x=op.operands[field]), run=(first, target, count))
            case _:
                raise NotImplementedError(type(op))

    def _at(self, value: Value | None) -> Operand:
        return Operand(ARENA, self._plan.offset(value)) if value else UNUSED

    def _weight(self, op: ops.Op, weight: Weight | None) -> Operand:
        if weight is None:
            return UNUSED
        use = WeightUse.of(op, weight)
        if (offset := self._slots[op]) is None:
            return Operand(self.buffers.setdefault(use, 1 + len(self.buffers)))
        return Operand(ARENA, slot_offsets(op, offset, lambda each: self._packing(each).nbytes)[use])

    def _packed(self, op: ops.Conv | ops.Linear) -> commands.PackedWeights:
        packing = self._packing(WeightUse.of(op, op.weight))
        return commands.PackedWeights(self._weight(op, op.weight), packing.storage, packing.blocks)

    def _input(
        self, x: Value, tail: Value | None = None, affine: Operand = UNUSED, silu: bool = False, upsample: bool = False
    ) -> commands.Input:
        tail_channels = tail.channels if tail else 0
        return commands.Input(
            self._at(x), self._at(tail), affine, *_picture(x), x.channels, tail_channels, silu, upsample, self._storage
        )

    def _output(
        self,
        out: Value,
        bias: Operand = UNUSED,
        image_bias: Value | None = None,
        residual: Value | None = None,
        activation: Activation | None = None,
        gate: Value | None = None,
    ) -> commands.Output:
        places = self._at(out), bias, self._at(image_bias), self._at(residual)
        stride = image_bias.stride if image_bias else 0
        function, gating = native.Activation[activation or "none"], (self._at(gate), gate.stride if gate else 0)
        return commands.Output(*places, *_picture(out), out.channels, stride, function, self._storage, *gating)

    def _rows(self, value: Value | None, first: int = 0) -> commands.Rows:
        """From each image's token `first` on. Where an image has one row, that row serves all its pixels."""
        if value is None:
            return commands.Rows(UNUSED, 0, 0)
        skipped = first * value.stride * value.item_bytes(self._plan.precision)
        return commands.Rows(
            self._at(value).after(skipped), value.tokens * value.stride, value.stride * (value.tokens > 1)
        )

    def _pointwise(
        self, op: ops.Pointwise, affine: Operand = UNUSED, run: tuple[int, int, int] | None = None
    ) -> commands.PointwiseCommand:
        """With `run`, it covers only some tokens: the first of x, the first of out, and their count."""
        source, target, count = run or (0, 0, 0)
        x, out = self._rows(op.x, source), self._rows(op.out, target)
        tail, times, scale, shift, y, gate = map(self._rows, (op.tail, op.times, op.scale, op.shift, op.y, op.gate))
        operands = x, tail, times, scale, shift, y, gate, out, affine, self._weight(op, op.slopes), self._at(op.gain)
        picture = (op.out.images, 1, count) if run else _picture(op.out)
        sizes = *picture, op.out.channels, _picture(op.x)[2], op.x.channels
        function, slope = native.Activation[op.activation or "none"], 1.0 if op.slope is None else float(op.slope)
        return commands.PointwiseCommand(
            *operands, *sizes, op.upsample, op.repeat, function, slope, float(op.factor), self._storage
        )

    def _norm(self, op: ops.Norm) -> commands.NormCommand:
        _check_limit(op, "channels", op.head_size, native.MAX_NORM_CHANNELS)
        rows = self._rows(op.x), self._rows(op.scale), self._rows(op.shift)
        places = self._weight(op, op.gain), self._weight(op, op.bias), self._at(op.out)
        sizes = op.x.images, op.x.tokens, op.heads, op.head_size
        return commands.NormCommand(*rows, *places, *sizes, op.rms, float(op.eps), self._storage)

    def _rope(self, op: ops.Rope) -> commands.RopeCommand:
        _check_limit(op, "channels per head", op.head_size, native.MAX_HEAD_SIZE)
        sizes = op.x.images, op.rotations.images, op.x.tokens, op.heads, op.head_size
        return commands.RopeCommand(
            self._rows(op.x), self._at(op.rotations), self._at(op.out), *sizes, op.halves, self._storage
        )

    def _group_stats(self, op: ops.GroupOp, partials: Operand, affine: Operand) -> commands.GroupStatsCommand:
        _check_limit(op, "channels", op.gain.size, native.MAX_NORM_CHANNELS)
        image_bias = self._at(op.image_bias), op.image_bias.stride if op.image_bias else 0
        weights = self._weight(op, op.gain), self._weight(op, op.bias)
        return commands.GroupStatsCommand(
            self._input(op.x, op.tail), *image_bias, *weights, op.groups, float(op.eps), partials, affine
        )

    def _attention(self, op: ops.Attention) -> commands.AttentionCommand:
        _check_limit(op, "channels per head", op.head_size, native.MAX_HEAD_SIZE)
        places = self._at(op.q), self._at(op.k), self._at(op.v), self._at(op.out)
        sizes = op.q.images, op.queries, op.keys, op.heads, op.heads // op.group, op.head_size
        scoring = op.causal, float(op.divisor), commands.ScoreBias(self._at(op.bias), *op.bias_strides)
        return commands.AttentionCommand(
            *places, op.q.stride, op.k.stride, op.v.stride, *sizes, *scoring, self._storage
        )
