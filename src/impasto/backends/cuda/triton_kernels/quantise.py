"""Rounding tokens to 8 bits, and the rotation that may come before it."""

from collections.abc import Iterator

import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.rounding import LEAST_SCALE
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs
from impasto.graph.ops import HadamardTransform, Quantise
from impasto.graph.values import ceil_div

_LEAST_SCALE = tl.constexpr(LEAST_SCALE)


@triton.jit
def _reflect(values, INNER: tl.constexpr):
    fours = values.reshape(values.shape[0], values.shape[1] // (4 * INNER), 4, INNER)
    return (0.5 * tl.sum(fours, 2, keep_dims=True) - fours).reshape(values.shape)


@triton.jit
def _reverse(values, AXES: tl.constexpr):
    """Reverse the last axes, which have two elements each."""
    first, second = values.split()
    if AXES > 1:
        first, second = _reverse(first, AXES - 1), _reverse(second, AXES - 1)
    return tl.join(second, first)


@triton.jit
def rotate(values, lane, SIZE: tl.constexpr):
    """ConvRot's transform of [rows, lanes], and the lanes that its results belong in.

    Each factor of the matrix is a reflection of four elements and then their reversal. All the reversals together
    reverse the run, which the store does for whole vectors at no cost.
    """
    if SIZE:
        values = _reflect(_reflect(values, 1), 4)
        if SIZE >= 64:
            values = _reflect(values, 16)
        if SIZE >= 256:
            values = _reflect(values, 64)
        values = _reverse(values.reshape(values.shape[0], values.shape[1] // 8, 2, 2, 2), 3).reshape(values.shape)
        lane = tl.max_contiguous(tl.multiple_of(lane ^ (SIZE - 8), (1, 8)), (1, 8))
    return values, lane


@triton.jit
def scale_for(largest, out):
    return tl.maximum(largest * (1 / 127 if out.dtype.element_ty == tl.int8 else 1 / 448), _LEAST_SCALE)


@triton.jit
def scaled(values, scale, out):
    values *= 1.0 / scale
    if out.dtype.element_ty == tl.int8:  # adding 1.5 x 2^23 leaves the nearest integer in the low bits
        values = (values + 12582912.0).to(tl.int32, bitcast=True)
    return values.to(out.dtype.element_ty)


@triton.jit
def _piece(x, tail, row, live, FIRST: tl.constexpr, LANES: tl.constexpr, SPLIT: tl.constexpr, CHANNELS: tl.constexpr,
           HADAMARD: tl.constexpr):  # fmt: skip
    lane = tl.arange(0, LANES)[None, :]
    channel = FIRST + lane
    if FIRST >= SPLIT:
        at = tail + row * (CHANNELS - SPLIT) + (channel - SPLIT)
    elif FIRST + LANES <= SPLIT or SPLIT == CHANNELS:
        at = x + row * SPLIT + channel
    else:
        at = tl.where(channel < SPLIT, x + row * SPLIT + channel, tail + row * (CHANNELS - SPLIT) + (channel - SPLIT))
    values, lane = rotate(tl.load(at, live & (channel < CHANNELS), 0.0).to(tl.float32), lane, HADAMARD)
    return values, FIRST + lane


@triton.jit(do_not_specialize=["rows"])
def _quantise(x, tail, out, out_scale, rows, SPLIT: tl.constexpr, CHANNELS: tl.constexpr, HADAMARD: tl.constexpr,
              ROWS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """A row stays in registers, in pieces of LANES channels, so that a width that is no power of two wastes none."""
    PIECES: tl.constexpr = (CHANNELS + LANES - 1) // LANES
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    live = row < rows
    await_inputs(OVERLAP)
    pieces = (_piece(x, tail, row, live, 0, LANES, SPLIT, CHANNELS, HADAMARD),)
    largest = tl.abs(pieces[0][0])
    for index in tl.static_range(1, PIECES):
        pieces += (_piece(x, tail, row, live, index * LANES, LANES, SPLIT, CHANNELS, HADAMARD),)  # type: ignore[assignment]
        largest = tl.maximum(largest, tl.abs(pieces[index][0]))
    if out_scale is not None:
        scale = scale_for(tl.max(largest, 1, keep_dims=True), out)
        tl.store(out_scale + row, scale, live)
    for index in tl.static_range(PIECES):
        values, channel = pieces[index]
        if out_scale is not None:
            values = scaled(values, scale, out)
        tl.store(out + row * CHANNELS + channel, values, live & (channel < CHANNELS))


def _launches(site: Site[Quantise | HadamardTransform]) -> Iterator[Launch]:
    op, channels = site.op, site.op.out.channels
    hadamard = op.hadamard if isinstance(op, Quantise) else op.size
    # Each thread has 8 channels of a piece, and at most about 64 of a row.
    lanes = max(256, min(4096, power_of_two(ceil_div(channels, 8))))
    rows = max(1, 1024 // lanes)
    yield TritonLaunch(
        site.card, _quantise, (ceil_div(op.x.rows, rows),), *map(site.get, ("x", "tail", "out", "out.scale")),
        op.x.rows, SPLIT=op.x.channels, CHANNELS=channels, HADAMARD=hadamard, ROWS=rows, LANES=lanes,
        num_warps=rows * lanes // 256,
    )  # fmt: skip


KERNEL = Kernel("triton", _launches)
