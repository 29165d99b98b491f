"""Group norm, with the concatenation before it and the SiLU after it.

whole: one launch and one program per group, for small pictures.
split: sums per run of pixels, then each channel's scale and shift, then a pass that applies them.
carried: the op that wrote the input has left its sums behind it, so the input is read only once. In "carried inline"
each program of that one pass adds up the sums for itself.

Sums that are taken here are of differences from the first pixel, so that the variance survives a large mean.
"""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site, ceil_div, power_of_two
from impasto.backends.cuda.portable.common import TritonLaunch, activate, await_inputs, load_joined
from impasto.graph.ops import GroupNorm
from impasto.graph.values import MOMENT_RUN, Precision, aligned

_COLUMNS = 64  # channels per program: one 128-byte line of 16-bit values
_MOST_RUNS = 256
_MOST_INLINE_PIXELS = 64 * MOMENT_RUN


@triton.jit(do_not_specialize=["pixels"])
def _whole(x, tail, image_bias, gain, bias, out, pixels, bias_stride, eps,
           SPLIT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
           ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    image, lane = tl.program_id(1), tl.arange(0, LANES)[None, :]
    channel, used = tl.program_id(0) * SIZE + lane, lane < SIZE
    scale, shift = tl.load(gain + channel, used, 0.0).to(tl.float32), tl.load(bias + channel, used, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    base, pixel = image.to(tl.int64) * pixels, tl.arange(0, ROWS)[:, None]
    added = tl.zeros((1, LANES), tl.float32)
    if image_bias is not None:
        added += tl.load(image_bias + image * bias_stride + channel, used, 0.0)

    # The first ROWS pixels stay in registers, and their mean is the pivot for any others.
    mask = used & (pixel < pixels)
    kept = tl.where(mask, load_joined(x, tail, base + pixel, channel, mask, SPLIT, CHANNELS) + added, 0.0)
    pivot = tl.sum(kept) / (tl.minimum(pixels, ROWS) * SIZE)
    kept = tl.where(mask, kept - pivot, 0.0)
    offset, squares = 0.0, tl.sum(kept * kept)
    for first in range(ROWS, pixels, ROWS):
        more = used & (first + pixel < pixels)
        values = load_joined(x, tail, base + first + pixel, channel, more, SPLIT, CHANNELS) + added - pivot
        values = tl.where(more, values, 0.0)
        offset += tl.sum(values)
        squares += tl.sum(values * values)
    offset = offset / pixels / SIZE
    scale *= tl.rsqrt(tl.maximum(squares / pixels / SIZE - offset * offset, 0.0) + eps)
    shift -= offset * scale

    tl.store(out + (base + pixel) * CHANNELS + channel, activate(kept * scale + shift, ACTIVATION), mask)
    for first in range(ROWS, pixels, ROWS):
        more = used & (first + pixel < pixels)
        values = load_joined(x, tail, base + first + pixel, channel, more, SPLIT, CHANNELS) + added - pivot
        tl.store(out + (base + first + pixel) * CHANNELS + channel, activate(values * scale + shift, ACTIVATION), more)


@triton.jit(do_not_specialize=["pixels", "run"])
def _sum_runs(x, tail, sums, pixels, run, SPLIT: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr,
              OVERLAP: tl.constexpr):  # fmt: skip
    """sums: [images, runs, 2, channels], of the differences from the image's first pixel and of their squares."""
    await_inputs(OVERLAP)
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    base, used = tl.program_id(2).to(tl.int64) * pixels, channel < CHANNELS
    pivot = load_joined(x, tail, base, channel, used, SPLIT, CHANNELS)
    total, squares = tl.zeros((64, COLUMNS), tl.float32), tl.zeros((64, COLUMNS), tl.float32)
    for first in tl.range(tl.program_id(1) * run, (tl.program_id(1) + 1) * run, 64, num_stages=3):
        pixel = first + tl.arange(0, 64)[:, None]
        mask = used & (pixel < pixels)
        values = tl.where(mask, load_joined(x, tail, base + pixel, channel, mask, SPLIT, CHANNELS) - pivot, 0.0)
        total += values
        squares += values * values
    at = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * CHANNELS + channel
    tl.store(at, tl.sum(total, 0, keep_dims=True), used)
    tl.store(at + CHANNELS, tl.sum(squares, 0, keep_dims=True), used)


@triton.jit
def _store_affine(affine, gain, bias, channel, used, mean, variance, eps, CHANNELS: tl.constexpr):
    scale = tl.load(gain + channel, used, 0.0).to(tl.float32) * tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    at = affine + tl.program_id(1) * 2 * CHANNELS + channel
    tl.store(at, scale, used)
    tl.store(at + CHANNELS, tl.load(bias + channel, used, 0.0).to(tl.float32) - mean * scale, used)


@triton.jit(do_not_specialize=["pixels", "runs"])
def _affine_of_runs(x, tail, image_bias, gain, bias, sums, affine, pixels, runs, bias_stride, eps,
                    SPLIT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
                    OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    image, lane = tl.program_id(1), tl.arange(0, LANES)
    channel, used = tl.program_id(0) * SIZE + lane, lane < SIZE
    means = load_joined(x, tail, image.to(tl.int64) * pixels, channel, used, SPLIT, CHANNELS)
    added = tl.zeros((LANES,), tl.float32)
    if image_bias is not None:
        added += tl.load(image_bias + image * bias_stride + channel, used, 0.0)
    total, squares = tl.zeros((64, LANES), tl.float32), tl.zeros((64, LANES), tl.float32)
    for first in range(0, runs, 64):
        run = first + tl.arange(0, 64)[:, None]
        at, mask = sums + (image * runs + run) * 2 * CHANNELS + channel[None, :], (run < runs) & used[None, :]
        total += tl.load(at, mask, 0.0)
        squares += tl.load(at + CHANNELS, mask, 0.0)
    offset = tl.sum(total, 0) / pixels
    means += offset + added
    mean = tl.sum(means) / SIZE
    spread = tl.where(used, means - mean, 0.0)
    variance = tl.sum(tl.sum(squares, 0) / pixels - offset * offset + spread * spread) / SIZE
    _store_affine(affine, gain, bias, channel, used, mean - added, variance, eps, CHANNELS)


@triton.jit
def _carried_statistics(moments, tail_moments, image, group, pixels, SPLIT: tl.constexpr, CHANNELS: tl.constexpr,
                        SIZE: tl.constexpr, LANES: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr):  # fmt: skip
    """The mean and variance of each of some groups. Even lanes hold a channel pair's sum, odd ones its squares'."""
    lane, runs = tl.arange(0, LANES)[None, None, :], pixels // RUN
    channel = group[None, :, None] * SIZE + lane
    sums = tl.zeros((group.shape[0], LANES), tl.float64)
    for first in range(0, runs, RUNS):
        run = first + tl.arange(0, RUNS)[:, None, None]
        mask = (run < runs) & (lane < SIZE) & (channel < CHANNELS)
        values = load_joined(moments, tail_moments, image * runs + run, channel, mask, SPLIT, CHANNELS)
        sums += tl.sum(values.to(tl.float64), 0)
    total, squares = tl.sum(sums.reshape(group.shape[0], LANES // 2, 2), 1).split()
    share = 1.0 / (pixels.to(tl.float64) * SIZE)
    mean = total * share
    return mean.to(tl.float32), (squares * share - mean * mean).to(tl.float32)


@triton.jit(do_not_specialize=["pixels"])
def _affine_of_carried(moments, tail_moments, gain, bias, affine, pixels, eps,
                       SPLIT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
                       RUN: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    group, lane = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, LANES)
    mean, variance = _carried_statistics(moments, tail_moments, tl.program_id(1), group, pixels, SPLIT, CHANNELS, SIZE,
                                         LANES, 8192 // LANES, RUN)  # fmt: skip
    _store_affine(affine, gain, bias, tl.program_id(0) * SIZE + lane, lane < SIZE, mean, variance, eps, CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def _apply(x, tail, affine, moments, tail_moments, gain, bias, out, pixels, eps,
           SPLIT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr,
           RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
           OVERLAP: tl.constexpr):  # fmt: skip
    """Without `affine`, it is worked out from the moments of the GROUPS groups that this program's channels touch."""
    across: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    image, first = tl.program_id(1), tl.program_id(0) % across * COLUMNS
    channel = first + tl.arange(0, COLUMNS)
    used = channel < CHANNELS
    if affine is None:
        scale = tl.load(gain + channel, used, 0.0).to(tl.float32)
        shift = tl.load(bias + channel, used, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    pixel = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    row, mask = image.to(tl.int64) * pixels + pixel, (pixel < pixels) & used[None, :]
    values = load_joined(x, tail, row, channel[None, :], mask, SPLIT, CHANNELS)
    if affine is None:
        group = first // SIZE + tl.arange(0, GROUPS)
        mean, variance = _carried_statistics(moments, tail_moments, image, group, pixels, SPLIT, CHANNELS, SIZE, LANES,
                                             8192 // (GROUPS * LANES), RUN)  # fmt: skip
        own = (channel // SIZE)[None, :] == group[:, None]
        scale *= tl.sum(tl.where(own, tl.rsqrt(tl.maximum(variance, 0.0) + eps)[:, None], 0.0), 0)
        shift -= tl.sum(tl.where(own, mean[:, None], 0.0), 0) * scale
    else:
        scale = tl.load(affine + image * 2 * CHANNELS + channel, used, 0.0)
        shift = tl.load(affine + (image * 2 + 1) * CHANNELS + channel, used, 0.0)
    result = activate(values * scale[None, :] + shift[None, :], ACTIVATION)
    tl.store(out + row * CHANNELS + channel[None, :], result, mask)


def kernels(op: GroupNorm, precision: Precision) -> list[Kernel]:
    pixels, size = op.x.rows // op.x.images, op.out.channels // op.groups
    affine_bytes = aligned(op.x.images * 2 * op.out.channels * 4)
    whole = [Kernel(f"whole {held}", partial(_whole_launches, held)) for held in (4096, 16384, 32768)]
    whole = whole if pixels * power_of_two(size) <= 4096 else whole[1:] if pixels <= 256 else whole[:0:-1]
    if all(value.moments == "channel" for value in (op.x, op.tail) if value) and not op.image_bias and size % 2 == 0:
        found = [Kernel("carried", _carried_launches, affine_bytes)]
        if pixels <= 4 * _MOST_INLINE_PIXELS and 2 <= size <= 256:
            found.insert(pixels > _MOST_INLINE_PIXELS, Kernel("carried inline", partial(_apply_launches, None)))
        return found + (whole[:1] if pixels <= 1024 else [])
    split = Kernel("split", _split_launches, affine_bytes * (1 + _runs(op)[0]))
    return [*whole, split] if pixels <= 1024 else [split]


def _runs(op: GroupNorm) -> tuple[int, int]:
    """How many runs of pixels an image is summed in, and their length."""
    pixels = op.x.rows // op.x.images
    length = 64 * max(2, ceil_div(pixels, 64 * _MOST_RUNS))
    return ceil_div(pixels, length), length


def _shape(op: GroupNorm) -> dict[str, int]:
    size = op.out.channels // op.groups
    return {"SPLIT": op.x.channels, "CHANNELS": op.out.channels, "SIZE": size, "LANES": power_of_two(size)}


def _bias_stride(op: GroupNorm) -> int:
    return op.image_bias.stride if op.image_bias else 0


def _whole_launches(held: int, site: Site[GroupNorm]) -> Iterator[Launch]:
    op, shape = site.op, _shape(site.op)
    yield TritonLaunch(
        site.card, _whole, (op.groups, op.x.images), *map(site.get, ("x", "tail", "image_bias", "gain", "bias", "out")),
        op.x.rows // op.x.images, _bias_stride(op), op.eps,
        **shape, ROWS=max(1, held // shape["LANES"]), ACTIVATION=op.silu and "silu",
        num_warps=8 if held <= 4096 else 16,
    )  # fmt: skip


def _split_launches(site: Site[GroupNorm]) -> Iterator[Launch]:
    op, (runs, length) = site.op, _runs(site.op)
    images, pixels, channels = op.x.images, op.x.rows // op.x.images, op.out.channels
    affine, rest = site.carve(torch.float32, images, 2, channels)
    sums, _ = rest.carve(torch.float32, images, runs, 2, channels)
    yield TritonLaunch(
        site.card, _sum_runs, (ceil_div(channels, _COLUMNS), runs, images), site["x"], site.get("tail"), sums, pixels,
        length, SPLIT=op.x.channels, CHANNELS=channels, COLUMNS=_COLUMNS,
    )  # fmt: skip
    yield TritonLaunch(
        site.card, _affine_of_runs, (op.groups, images), *map(site.get, ("x", "tail", "image_bias", "gain", "bias")),
        sums, affine, pixels, runs, _bias_stride(op), op.eps, **_shape(op),
    )  # fmt: skip
    yield from _apply_launches(affine, site)


def _carried_launches(site: Site[GroupNorm]) -> Iterator[Launch]:
    op = site.op
    affine, _ = site.carve(torch.float32, op.x.images, 2, op.out.channels)
    yield TritonLaunch(
        site.card, _affine_of_carried, (op.groups, op.x.images),
        *map(site.get, ("x.moments", "tail.moments", "gain", "bias")), affine, op.x.rows // op.x.images, op.eps,
        **_shape(op), RUN=MOMENT_RUN, num_warps=8,
    )  # fmt: skip
    yield from _apply_launches(affine, site)


def _apply_launches(affine: torch.Tensor | None, site: Site[GroupNorm]) -> Iterator[Launch]:
    op, shape = site.op, _shape(site.op)
    pixels, size, channels = op.x.rows // op.x.images, shape["SIZE"], op.out.channels
    rows, warps = (64, 4) if affine is not None else (256, 8)
    touched = max((first + _COLUMNS - 1) // size - first // size + 1 for first in range(0, channels, _COLUMNS))
    carried = map(site.get, ("x.moments", "tail.moments")) if affine is None else (None, None)
    yield TritonLaunch(
        site.card, _apply, (ceil_div(pixels, rows) * ceil_div(channels, _COLUMNS), op.x.images),
        site["x"], site.get("tail"), affine, *carried, site["gain"], site["bias"], site["out"], pixels, op.eps,
        **shape, GROUPS=power_of_two(touched), RUN=MOMENT_RUN, ROWS=rows, COLUMNS=_COLUMNS,
        ACTIVATION=op.silu and "silu", num_warps=warps,
    )  # fmt: skip
