"""Kernels that reduce along rows: norms, softmax, and the moments that a library kernel does not leave behind."""

from collections.abc import Iterator, Mapping

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two, row_stride
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs, load_rows, modulate
from impasto.backends.cuda.triton_kernels.quantise import rotate, scale_for, scaled
from impasto.graph.ops import Norm, Op
from impasto.graph.values import MOMENT_RUN, ceil_div


@triton.jit(do_not_specialize=["count", "tokens"])
def _norm(x, gain, bias, scale, shift, gate, residual, between, next_gain, next_scale, out, out_scale, count, tokens,
          eps, X_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, SHIFT_STRIDE: tl.constexpr,
          GATE_STRIDE: tl.constexpr, NEXT_SCALE_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
          RMS: tl.constexpr, LANES: tl.constexpr, UNITS: tl.constexpr, HADAMARD: tl.constexpr,
          OVERLAP: tl.constexpr):  # fmt: skip
    """A unit is one of the `count` heads of all tokens. Of two norms, the first one's result goes to `between`."""
    unit, lane = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None], tl.arange(0, LANES)[None, :]
    row, channel, mask = unit // HEADS, unit % HEADS * SIZE + lane, (unit < count) & (lane < SIZE)
    gains = tl.load(gain + lane, lane < SIZE) if gain is not None else None
    biases = tl.load(bias + lane, lane < SIZE) if bias is not None else None
    await_inputs(OVERLAP)
    values = load_rows(x, row.to(tl.int64), X_STRIDE, channel, mask)
    added = tl.load(residual + unit.to(tl.int64) * SIZE + lane, mask) if residual is not None else None
    if not RMS:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    if gains is not None:
        values *= gains.to(tl.float32)
    if biases is not None:
        values += biases.to(tl.float32)
    values = modulate(values, scale, shift, row // tokens, channel, mask, SCALE_STRIDE, SHIFT_STRIDE)
    if gate is not None:
        values *= load_rows(gate, row // tokens, GATE_STRIDE, channel, mask)
    if added is not None:
        values += added.to(tl.float32)
    if between is not None:
        stored = values.to(between.dtype.element_ty)
        tl.store(between + unit.to(tl.int64) * SIZE + lane, stored, mask)
        values = tl.where(mask, stored.to(tl.float32), 0.0)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
        values *= tl.load(next_gain + lane, lane < SIZE).to(tl.float32)
        values = modulate(values, next_scale, None, row // tokens, channel, mask, NEXT_SCALE_STRIDE, 0)
    if out_scale is not None:
        values, lane = rotate(tl.where(mask, values, 0.0), lane, HADAMARD)
        worth = scale_for(tl.max(tl.abs(values), 1, keep_dims=True), out)
        tl.store(out_scale + unit, worth, unit < count)
        values = scaled(values, worth, out)
    tl.store(out + unit.to(tl.int64) * SIZE + lane, values, mask)


@triton.jit(do_not_specialize=["keys", "blocks"])
def _softmax(scores, out, keys, blocks, scale, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Rows are `blocks` x BLOCK long, and the part past `keys` is set to zero. The second pass finds its row cached."""
    await_inputs(OVERLAP)
    lane = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * blocks * BLOCK + lane
    most, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for block in tl.range(blocks, num_stages=4):
        values = tl.where(block * BLOCK + lane < keys, tl.load(scores + at + block * BLOCK) * scale, -float("inf"))
        higher = tl.maximum(most, values)
        total, most = total * tl.exp2(most - higher) + tl.exp2(values - higher), higher
    highest = tl.max(most)
    share = 1.0 / tl.sum(total * tl.exp2(most - highest))
    for block in tl.range(blocks, num_stages=4):
        values = tl.exp2(tl.load(scores + at + block * BLOCK) * scale - highest) * share
        tl.store(out + at + block * BLOCK, tl.where(block * BLOCK + lane < keys, values, 0.0))


@triton.jit(do_not_specialize=["rows"])
def _moments(x, moments, rows, CHANNELS: tl.constexpr, RUN: tl.constexpr, BY_ROW: tl.constexpr, OVERLAP: tl.constexpr):
    """The last rows come first: they were written last, so they are still in L2, and the first will be for the norm."""
    across: tl.constexpr = (CHANNELS + RUN - 1) // RUN
    down, right = (tl.num_programs(0) - 1 - tl.program_id(0)) // across, tl.program_id(0) % across
    row, channel = down * RUN + tl.arange(0, RUN), right * RUN + tl.arange(0, RUN)
    await_inputs(OVERLAP)
    mask = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    values = tl.load(x + row.to(tl.int64)[:, None] * CHANNELS + channel[None, :], mask, 0.0).to(tl.float32)
    if BY_ROW:
        at = moments + (row.to(tl.int64) * across + right) * 2
        tl.store(at, tl.sum(values, 1), row < rows)
        tl.store(at + 1, tl.sum(values * values, 1), row < rows)
    else:
        even, odd = values.reshape(RUN, RUN // 2, 2).split()
        sums = tl.sum(tl.join(even + odd, even * even + odd * odd).reshape(RUN, RUN), 0)
        tl.store(moments + down.to(tl.int64) * CHANNELS + channel, sums, channel < CHANNELS)


SOFTMAX_BLOCK = 1024


def _norm_launches(site: Site[Norm]) -> Iterator[Launch]:
    yield norm(site.card, site.tensors, site.op.eps, site.op.heads, rms=site.op.rms, hadamard=site.op.hadamard)


NORM = Kernel("triton", _norm_launches)


def norm(
    card: Card, tensors: Mapping[str, torch.Tensor], eps: float, heads: int = 1, *, rms: bool = False, hadamard: int = 0
) -> Launch:
    """`tensors` has the names of the Norm op's fields."""
    x = tensors["x"]
    size = x.shape[-1] // heads
    count, lanes = x.numel() // size, power_of_two(size)
    units, warps = max(1, 4096 // lanes), 4
    between, out = ("out", "next_out") if "next_out" in tensors else ("", "out")
    if f"{out}.scale" in tensors and not hadamard and 1024 < size <= 3072:
        units, warps = 1, lanes // 2048  # fewer warps wait less at its three reductions
    fields = ("x", "gain", "bias", "scale", "shift", "gate", "residual", between, "next_gain", "next_scale")
    return TritonLaunch(
        card, _norm, (ceil_div(count, units),), *map(tensors.get, (*fields, out, f"{out}.scale")),
        count, x.shape[1:-1].numel(), eps,
        **{f"{field.upper()}_STRIDE": row_stride(tensors.get(field)) for field in Norm.takes_views},
        HEADS=heads, SIZE=size, RMS=rms, LANES=lanes, UNITS=units, HADAMARD=hadamard, num_warps=warps,
    )  # fmt: skip


def softmax(card: Card, scores: torch.Tensor, out: torch.Tensor, keys: int, scale: float) -> Launch:
    """Both matrices are padded to a multiple of SOFTMAX_BLOCK columns."""
    rows, blocks = len(scores), scores.shape[1] // SOFTMAX_BLOCK
    return TritonLaunch(
        card, _softmax, (rows,), scores, out, keys, blocks, scale * 1.4426950408889634, BLOCK=SOFTMAX_BLOCK
    )


def moments(site: Site[Op]) -> Launch:
    out = site.op.out
    grid = (ceil_div(out.rows, MOMENT_RUN) * ceil_div(out.channels, MOMENT_RUN),)
    return TritonLaunch(
        site.card, _moments, grid, site["out"], site["out.moments"], out.rows,
        CHANNELS=out.channels, RUN=MOMENT_RUN, BY_ROW=out.moments == "row", num_warps=2,
    )  # fmt: skip
