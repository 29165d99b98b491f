"""A convolution with a few outputs, such as a picture's three, and the group norm and SiLU before it.

A tiled product would read each pixel nine times for almost no arithmetic. Here one product gives what each pixel adds
through each of its nine taps, so that it is read and normed once. A second launch adds up the neighbours' shares.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, activate, await_inputs
from impasto.backends.cuda.unfuse import completed
from impasto.graph.ops import Conv
from impasto.graph.values import Precision, ceil_div

_PIXELS, _DEPTH, _ADDED_PIXELS = 64, 128, 256


@triton.jit(do_not_specialize=["pixels"])
def _tap_shares(x, affine, weight, shares, pixels, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
                ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
                OVERLAP: tl.constexpr):  # fmt: skip
    """shares: [images, outputs x 9, pixels]."""
    image, pixel, tap = tl.program_id(1).to(tl.int64), tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    x += (image * pixels + tl.minimum(pixel, pixels - 1))[:, None] * CHANNELS
    await_inputs(OVERLAP)
    sums = tl.zeros((BM, BN), tl.float32)
    for first in tl.static_range(0, CHANNELS, BK):
        channel = first + tl.arange(0, BK)
        used = (channel < CHANNELS)[None, :]
        values = tl.load(x + channel[None, :], used, 0.0)
        if affine is not None:
            at = affine + image * 2 * CHANNELS + channel[None, :]
            normed = values.to(tl.float32) * tl.load(at, used, 0.0) + tl.load(at + CHANNELS, used, 0.0)
            values = activate(normed, ACTIVATION).to(values.dtype)
        filters = tl.load(weight + tap[:, None] * CHANNELS + channel[None, :], (tap < TAPS)[:, None] & used, 0.0)
        sums = tl.dot(values, filters.T, sums)
    at = shares + (image * TAPS + tap[None, :]) * pixels + pixel[:, None]
    tl.store(at, sums, (pixel < pixels)[:, None] & (tap < TAPS)[None, :])


@triton.jit(do_not_specialize=["height", "width", "out_pixels", "out_width", "stride", "pad"])
def _add_taps(shares, bias, out, height, width, out_pixels, out_width, stride, pad, OUTPUTS: tl.constexpr,
              BM: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    image, pixel = tl.program_id(1).to(tl.int64), tl.program_id(0) * BM + tl.arange(0, BM)
    top, left, live = pixel // out_width * stride - pad, pixel % out_width * stride - pad, pixel < out_pixels
    await_inputs(OVERLAP)
    totals = ()
    for output in tl.static_range(OUTPUTS):
        total = tl.zeros((BM,), tl.float32) + tl.load(bias + output)
        for tap in tl.static_range(9):
            y, z = top + tap // 3, left + tap % 3
            plane = shares + ((image * OUTPUTS + output) * 9 + tap) * height * width
            total += tl.load(plane + (y * width + z), live & (y >= 0) & (y < height) & (z >= 0) & (z < width), 0.0)
        totals += (total,)  # type: ignore[assignment]
    for output in tl.static_range(OUTPUTS):
        tl.store(out + (image * out_pixels + pixel) * OUTPUTS + output, totals[output], live)


def kernel(op: Conv, precision: Precision) -> Kernel:
    room = op.x.rows * 9 * op.out.channels * 4
    return completed(Kernel("triton taps", _launches, room), op, precision, has={"affine"})


def _launches(site: Site[Conv]) -> Iterator[Launch]:
    op, taps = site.op, 9 * site.op.out.channels
    shares, _ = site.carve(torch.float32, op.x.images, taps, op.x.tokens)
    yield TritonLaunch(
        site.card, _tap_shares, (ceil_div(op.x.tokens, _PIXELS), op.x.images),
        *map(site.get, ("x", "affine", "weight")), shares, op.x.tokens, CHANNELS=op.x.channels, TAPS=taps,
        ACTIVATION="silu" if op.silu else None, BM=_PIXELS, BN=power_of_two(taps),
        BK=min(_DEPTH, max(16, power_of_two(op.x.channels))),
    )  # fmt: skip
    yield TritonLaunch(
        site.card, _add_taps, (ceil_div(op.out.tokens, _ADDED_PIXELS), op.x.images), shares, site["bias"], site["out"],
        *op.x.shape[1:3], op.out.tokens, op.out.shape[2], op.stride, op.pad, OUTPUTS=op.out.channels,
        BM=_ADDED_PIXELS, num_warps=8,
    )  # fmt: skip
