"""Linear layers and convolutions as one tiled product, with bias, activation, gate and residual in its epilogue."""

from collections.abc import Iterator
from functools import partial

import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.backends.cuda.product import Product
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, activate, await_inputs
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import Precision, ceil_div


@triton.jit
def _accumulate(acc, x, weight, image, top, left, live, column_live, height, width, channels, depth,
                SIDE: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """Add the SIDE x SIDE taps of one input to acc. Each tap takes `depth` elements of a weight row."""
    chunks = tl.cdiv(channels, BK)
    for step in range(SIDE * SIDE * chunks):
        tap = step // chunks
        k = step % chunks * BK + tl.arange(0, BK)
        y, z = top + tap // SIDE, left + tap % SIDE
        inside = live & (y >= 0) & (y < height) & (z >= 0) & (z < width)
        pixel = ((image * height + y) * width + z).to(tl.int64)
        a = tl.load(x + pixel[:, None] * channels + k[None, :], inside[:, None] & (k < channels)[None, :], 0.0)
        b = tl.load(weight[None, :] + tap * depth + k[:, None], column_live[None, :] & (k < channels)[:, None], 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def _accumulate_flat(acc, x, weight, image, top, left, live, column_live, height, width,
                     CHANNELS: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """The same for a 3x3 window of so few channels that taps have to share a step."""
    for step in tl.static_range((9 * CHANNELS + BK - 1) // BK):
        k = step * BK + tl.arange(0, BK)
        tap, real = (k // CHANNELS)[None, :], k < 9 * CHANNELS
        y, z = top[:, None] + tap // 3, left[:, None] + tap % 3
        inside = live[:, None] & real[None, :] & (y >= 0) & (y < height) & (z >= 0) & (z < width)
        pixel = ((image[:, None] * height + y) * width + z).to(tl.int64)
        a = tl.load(x + pixel * CHANNELS + (k % CHANNELS)[None, :], inside, 0.0)
        acc = tl.dot(a, tl.load(weight[None, :] + k[:, None], column_live[None, :] & real[:, None], 0.0), acc,
                     input_precision="ieee")  # fmt: skip
    return acc


@triton.jit(do_not_specialize=["rows", "height", "width", "out_height", "out_width", "stride", "pad", "tokens"])
def _matmul(x, tail, weight, bias, image_bias, gates, residual, out, scales, x_scale, rows, columns,
            channels, tail_channels, bias_stride, height, width, out_height, out_width, stride, pad, tokens,
            SIDE: tl.constexpr, FLAT: tl.constexpr, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
            BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """SIDE is 1 for a linear layer, 3 for a convolution and 2 for a folded one, whose phase is the grid's axis 1."""
    await_inputs(OVERLAP)
    across = tl.cdiv(columns, BN)
    row = tl.program_id(0) // across * BM + tl.arange(0, BM)
    first = tl.program_id(0) % across * BN
    column = first + tl.arange(0, BN)
    phase = tl.program_id(1)
    live, column_live = row < rows, column < columns
    image, y, z = row // (out_height * out_width), row // out_width % out_height, row % out_width
    top, left = y * stride - pad + phase // 2, z * stride - pad + phase % 2

    depth = channels + tail_channels
    weight += (phase * columns + column).to(tl.int64) * (9 * FLAT if FLAT else SIDE * SIDE * depth)
    acc = tl.zeros((BM, BN), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    if FLAT:
        acc = _accumulate_flat(acc, x, weight, image, top, left, live, column_live, height, width, FLAT, BK)
    else:
        acc = _accumulate(acc, x, weight, image, top, left, live, column_live, height, width, channels, depth, SIDE, BK)
    if tail is not None:
        weight += channels
        acc = _accumulate(acc, tail, weight, image, top, left, live, column_live, height, width, tail_channels, depth,
                          SIDE, BK)  # fmt: skip

    if scales is not None:
        acc = (
            acc.to(tl.float32) * tl.load(x_scale + row, live)[:, None] * tl.load(scales + column, column_live)[None, :]
        )
    if bias is not None:
        acc += tl.load(bias + column, column_live, 0.0).to(tl.float32)[None, :]
    if GATE:
        value, gate = acc.reshape(BM, BN // (2 * GATE), 2, GATE).permute(0, 1, 3, 2).split()
        result = (value * activate(gate, ACTIVATION)).reshape(BM, BN // 2)
        place, out_columns = first // 2 + tl.arange(0, BN // 2), tl.multiple_of(columns // 2, GATE)
    else:
        result, place, out_columns = activate(acc, ACTIVATION), column, columns
    if SIDE == 2:
        row = ((image * out_height + y) * 2 + phase // 2) * 2 * out_width + 2 * z + phase % 2
    at, mask = row.to(tl.int64)[:, None] * out_columns + place[None, :], live[:, None] & (place < out_columns)[None, :]
    if gates is not None:
        result *= tl.load(gates + (row // tokens)[:, None] * bias_stride + place[None, :], mask, 0.0).to(tl.float32)
    if image_bias is not None:
        result += tl.load(image_bias + image[:, None] * bias_stride + place[None, :], mask, 0.0).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + at, mask, 0.0).to(tl.float32)
    tl.store(out + at, result, mask)


def kernels(op: Conv | Linear, precision: Precision) -> list[Kernel]:
    """Tiles are (rows, columns, depth, warps, stages). Each fits the 99 KiB of shared memory of a consumer card."""
    product = Product.of(op)
    if product.columns <= 16:
        tiles = [(128, 16, 32, 4, 3)]
    elif isinstance(op, Linear) and op.byte_type:
        tiles = [(128, 128, 128, 8, 3), (128, 256, 64, 8, 3), (64, 128, 128, 4, 3)]
    elif precision == "f32" or product.channels < 32:
        tiles = [(64, 64, 16, 4, 3)]
    else:
        tiles = [(128, 128, 64, 8, 3), (64, 64, 64, 4, 4), (128, 64, 64, 4, 3), (128, 256, 32, 8, 3)]
        if product.rows * product.columns < 128 * 128 * 64 and not product.is_wide:  # too few to fill a card
            tiles[:2] = tiles[1::-1]
    return [Kernel(f"triton {tile[0]}x{tile[1]}", partial(_launches, *tile)) for tile in tiles]


def _launches(bm: int, bn: int, bk: int, warps: int, stages: int, site: Site[Conv | Linear]) -> Iterator[Launch]:
    p, per_image = Product.of(site.op), site.tensors.get("image_bias", site.get("gate"))
    yield TritonLaunch(
        site.card, _matmul, (ceil_div(p.rows, bm) * ceil_div(p.columns, bn), p.phases),
        *map(site.get, ("x", "tail", "weight", "bias", "image_bias", "gate", "residual", "out")),
        *map(site.get, ("scales", "x.scale")),
        p.rows, p.columns, p.channels, p.tail_channels, 0 if per_image is None else per_image.stride(0),
        p.height, p.width, p.out_height, p.out_width, p.stride, p.pad, site.op.out.tokens,
        SIDE=p.side, FLAT=p.channels if p.side == 3 and p.channels < 16 and not p.tail_channels else 0,
        ACTIVATION=p.activation, GATE=GATE_BLOCK * p.gated, BM=bm, BN=bn, BK=bk, num_warps=warps, num_stages=stages,
    )  # fmt: skip
