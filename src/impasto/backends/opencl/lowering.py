"""From an op and a kernel's name to launches. Nothing here touches the device, and addresses stay symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from impasto.backends.opencl import scratch
from impasto.backends.opencl.choices import PLAIN_ATTENTION
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.packing import Piece, constants_for, pieces, stored_as
from impasto.backends.opencl.tiles import ATTENTION_TILES, PLAIN_COLUMNS, SMALL_GROUP, Method, padded
from impasto.backends.opencl.variants import KernelVariant
from impasto.backends.weight_store import WeightUse
from impasto.graph import ops
from impasto.graph.activations import CODES, Activation
from impasto.graph.coverage import Coverage
from impasto.graph.values import Precision, Value, ceil_div
from impasto.graph.weight import Weight
from impasto.tensors.stored import Tensors

COVERAGE = Coverage(
    "The OpenCL back end",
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
_ROW_LANES = 16
_MOVING_FLOPS = 400  # about what moving a quad through memory is worth, for cutting long launches


class Scratch(NamedTuple):
    offset: int


Address = Value | Piece | Scratch | None  # None: a field that is not fused
Argument = Address | int | float


class Launch(NamedTuple):
    variant: KernelVariant
    groups: int
    arguments: tuple[Argument, ...]
    flops: int


@dataclass(frozen=True)
class Form:
    """All that decides which variants an op needs. Sizes and fused fields are arguments, and do not."""

    kind: str
    kernel: str
    precision: Precision
    ragged: bool
    stored: str = ""  # the type of a product's weights
    head: int = 0
    biased: bool = False  # of tiled attention, which has no registers to spare

    @staticmethod
    def of(op: ops.Op, kernel: str, precision: Precision, tensors: Tensors | None) -> Form:
        COVERAGE.require(op)
        values = (value for value in (op.out, *op.operands.values()) if not value.dtype)
        ragged = any(count % 4 for v in values for count in (v.channels, v.start, v.stride))
        match op:
            case ops.Conv() | ops.Linear():
                method = Method.named(kernel)
                kernel = str(method._replace(splits=min(method.splits, 2)))
                stored = stored_as(op.weight, tensors)
                return Form("product", kernel, precision, ragged and not method.side, stored)
            case ops.Attention():
                head = 0 if kernel == PLAIN_ATTENTION else op.head_size
                return Form(
                    "attention", kernel, precision, ragged or op.head_size % 4 > 0, "", head, bool(head and op.bias)
                )
            case ops.GroupOp():
                return Form("group norm", kernel, precision, ragged)
            case ops.Norm():
                return Form("norm", kernel, precision, ragged or op.head_size % 4 > 0)
            case ops.Rope():
                return Form("rope", kernel, precision, False)
            case ops.HadamardTransform():
                return Form("hadamard", kernel, precision, False)
            case ops.Emphasis():
                return Form("emphasis", kernel, precision, ragged)
            case ops.CopyTokens():
                return Form("copy tokens", kernel, precision, ragged)
        return Form("pointwise", kernel, precision, ragged)


def lower(op: ops.Op, kernel: str, form: Form, device: OpenClDevice) -> list[Launch]:
    return list(_Lowering(op, form, device).launches(kernel))


def _picture(value: Value) -> tuple[int, int]:
    """Height and width. Tokens count as a picture one pixel high."""
    height = value.shape[1] if len(value.shape) == 4 else 1
    return height, value.rows // value.images // height


def _source(
    x: Value,
    tail: Value | None = None,
    affine: Address = None,
    silu: bool = False,
    upsample: bool = False,
    skip: int = 0,
) -> tuple[Argument, ...]:
    return x, tail, affine, silu, upsample, *_picture(x), x.channels, x.channels + (tail.channels if tail else 0), skip


def _result(
    out: Value,
    image_bias: Value | None = None,
    residual: Value | None = None,
    bias: Address = None,
    activation: Activation | None = None,
    gate: Value | None = None,
) -> tuple[Argument, ...]:
    return out, *_rows(gate, image_bias), residual, bias, CODES[activation], out.rows, *_picture(out), out.channels


def _rows(*values: Value | None) -> tuple[Argument, ...]:
    """Operands that may be views, each with its stride."""
    return tuple(argument for value in values for argument in (value, value.stride if value else 0))


@dataclass(frozen=True)
class _Lowering:
    op: ops.Op
    form: Form
    device: OpenClDevice

    def launches(self, kernel: str) -> Iterator[Launch]:
        match op := self.op:
            case ops.Conv() | ops.Linear():
                yield from self._product(op, Method.named(kernel))
            case ops.Attention():
                yield self._attention(op, kernel)
            case ops.GroupStats():
                yield from self._group_stats(op, op.out)
            case ops.GroupNorm():
                affine = Scratch(scratch.group_sums_bytes(op))
                yield from self._group_stats(op, affine)
                yield self._pointwise(op.application, affine)
            case ops.Norm():
                yield self._norm(op)
            case ops.Rope():
                count = op.x.rows * op.x.channels // 2
                sizes = count, op.x.images // op.rotations.images, op.x.tokens, op.heads, op.head_size
                yield self._each("rope", count, (*_rows(op.x), op.rotations, op.out, *sizes, op.halves))
            case ops.HadamardTransform():
                count = op.runs * op.size // 4
                yield self._each("hadamard", count, (op.x, op.out, count, op.size))
            case ops.Emphasis():
                yield from self._emphasis(op)
            case ops.Pointwise():
                yield self._pointwise(op)
            case ops.CopyTokens():
                yield from self._copy_tokens(op)
            case _:
                raise NotImplementedError(type(op))

    def _variant(self, kernel: str, threads: int = SMALL_GROUP, **constants: int) -> KernelVariant:
        common = {"half": self.form.precision == "f16", "ragged": self.form.ragged}
        common |= {"nvidia": self.device.is_nvidia, "rolled": self.device.is_cpu}
        return KernelVariant(kernel, threads, tuple((name.upper(), int(n)) for name, n in (common | constants).items()))

    def _each(self, kernel: str, count: int, arguments: tuple[Argument, ...], **constants: int) -> Launch:
        """The launch of a kernel whose `count` threads work alone."""
        return Launch(
            self._variant(kernel, **constants), ceil_div(count, SMALL_GROUP), arguments, _MOVING_FLOPS * count
        )

    def _vector(self, weight: Weight | None) -> Piece | None:
        return Piece(WeightUse.of(self.op, weight), 0, weight.size) if weight else None

    def _pointwise(self, op: ops.Pointwise, affine: Address = None) -> Launch:
        operands = _rows(op.x, op.tail, op.times, op.scale, op.shift, op.y, op.gate)
        addresses = affine, self._vector(op.slopes), op.gain, op.out
        sizes = op.out.rows, *_picture(op.out), op.out.channels, *_picture(op.x), op.x.channels
        slope = 1.0 if op.slope is None else float(op.slope)
        settings = op.upsample, op.repeat, CODES[op.activation], slope, float(op.factor)
        count = op.out.rows * ceil_div(op.out.channels, 4)
        return self._each("pointwise", count, (*operands, *addresses, *sizes, *settings))

    def _norm(self, op: ops.Norm) -> Launch:
        addresses = *_rows(op.x, op.scale, op.shift), self._vector(op.gain), self._vector(op.bias), op.out
        count = op.x.rows * op.heads
        arguments = *addresses, count, op.x.tokens, op.heads, op.head_size, op.rms, float(op.eps)
        launch = self._each("norm", count * _ROW_LANES, arguments, lanes=_ROW_LANES)
        return launch._replace(flops=_MOVING_FLOPS * math.prod(op.x.shape) // 4)

    def _emphasis(self, op: ops.Emphasis) -> Iterator[Launch]:
        x, sums = op.x, Scratch(0)
        summing = self._each(
            "channel_sums", x.rows * _ROW_LANES, (*_rows(x), sums, x.rows, x.channels), lanes=_ROW_LANES
        )
        yield summing._replace(flops=(flops := _MOVING_FLOPS * math.prod(x.shape) // 4))
        yield Launch(self._variant("emphasis"), x.rows, (*_rows(x), sums, op.out, x.tokens, x.channels), flops)

    def _copy_tokens(self, op: ops.CopyTokens) -> Iterator[Launch]:
        for field, source, target, count in op.runs():
            x, out = op.operands[field], op.out
            arguments = *_rows(x), out, out.images, x.tokens, out.tokens, out.channels, source, target, count
            yield self._each("copy_tokens", out.images * count * ceil_div(out.channels, 4), arguments)

    def _product(self, op: ops.Conv | ops.Linear, method: Method) -> Iterator[Launch]:
        outputs, inputs = op.weight.shape[:2]
        if isinstance(op, ops.Conv):
            source, window = _source(op.x, op.tail, op.affine, op.silu, op.upsample, op.above), (9, op.stride, op.pad)
            result = _result(op.out, op.image_bias, op.residual, self._vector(op.bias))
        else:
            source, window = _source(op.x, op.tail, op.affine, op.silu), (1, 1, 0)
            result = _result(op.out, None, op.residual, self._vector(op.bias), op.activation, op.gate)
        points_bytes, partials_bytes = scratch.product_bytes(op, method, self.device.largest_allocation)
        points, partials = Scratch(0), Scratch(points_bytes) if partials_bytes else None

        tile, stored = method.tile, self.form.stored
        constants = {**asdict(tile), "side": method.side, **constants_for(stored)}
        constants |= {"half": False} if method.side else {}
        variant = self._variant("product", tile.threads, **constants)

        def multiply(operands: tuple[Argument, ...], rows: int, window: tuple[int, int, int]) -> Iterator[Launch]:
            for piece in pieces(WeightUse.of(op, op.weight), stored, self.device.largest_allocation):
                columns = piece.end - piece.first
                groups = ceil_div(rows, tile.tile_rows) * ceil_div(columns, tile.tile_columns) * method.parts
                arguments = *operands, piece, partials, inputs, *window, piece.first, piece.end, outputs, method.parts
                depth = inputs * (method.parts if method.side else window[0])
                yield Launch(variant, groups, arguments, 2 * rows * columns * depth)

        if not method.side:
            yield from multiply((*source, *result), op.out.rows, window)
            if method.splits > 1:
                count = op.out.rows * ceil_div(outputs, 4)
                yield self._each("gather", count, (*result, partials, outputs, method.splits))
            return
        squares = scratch.squares(op, method.side)
        step = scratch.squares_per_pass(op, method, self.device.largest_allocation)
        for first in range(0, squares, step):
            count = min(step, squares - first)
            arguments = *source, *result, points, first, count
            yield self._each("winograd_input", count * padded(inputs), arguments, side=method.side)
            rows_in = points, None, None, False, False, 1, count, padded(inputs), padded(inputs), 0
            rows_out = None, *_rows(None, None), None, None, CODES[None], count, 1, count, outputs
            yield from multiply((*rows_in, *rows_out), count, (1, 1, 0))
            arguments = *result, partials, first, count
            yield self._each("winograd_output", count * padded(outputs), arguments, side=method.side)

    def _group_stats(self, op: ops.GroupOp, affine: Address) -> Iterator[Launch]:
        source, sums, slices = _source(op.x, op.tail), Scratch(0), scratch.slices(op)
        quads = ceil_div(op.gain.size, 4)
        launch = self._each("group_sums", op.x.images * slices * quads, (*source, sums, op.x.images, slices))
        yield launch._replace(flops=_MOVING_FLOPS * op.x.rows * quads)
        addresses = sums, op.image_bias, self._vector(op.gain), self._vector(op.bias), affine
        stride = op.image_bias.stride if op.image_bias else 0
        arguments: tuple[Argument, ...] = *source, *addresses, stride, slices, op.groups, float(op.eps)
        arguments += (op.earlier, op.running) if isinstance(op, ops.GroupStats) else (None, False)
        yield Launch(self._variant("group_affine"), op.x.images * op.groups, arguments, launch.flops)

    def _attention(self, op: ops.Attention, kernel: str) -> Launch:
        strides, scale = (op.q.stride, op.k.stride, op.v.stride), math.log2(math.e) / op.divisor
        scoring = op.causal, scale, op.bias, *op.bias_strides, op.divisor
        arguments = op.q, op.k, op.v, op.out, *strides, op.queries, op.keys, op.heads, op.group, *scoring
        if kernel == PLAIN_ATTENTION:
            runs = ceil_div(op.head_size, PLAIN_COLUMNS)
            count, sizes = op.q.rows * op.heads * runs, (op.q.images, op.head_size)
            launch = self._each("plain_attention", count, (*arguments, *sizes), columns=PLAIN_COLUMNS)
            return launch._replace(flops=op.flops * runs)
        tile = ATTENTION_TILES[kernel]
        staging = tile.staging(op.head_size)
        assert staging
        variant = self._variant(
            "attention", tile.threads, head=op.head_size, biased=self.form.biased, **asdict(tile), **staging
        )
        return Launch(variant, op.q.images * op.heads * ceil_div(op.queries, tile.tile_queries), arguments, op.flops)
