"""Group norm, with the concatenation before it and the SiLU after it.

whole: one launch and one program per group, for small pictures.
split: sums per run of pixels, then each channel's scale and shift, then a pass that applies them.
carried: the op that wrote the input has left its sums behind it, so the input is read only once.
GroupStats is either of the last two without the pass that applies them.

Sums that are taken here are of differences from the first pixel, so that the variance survives a large mean.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, activate, await_inputs, load_joined, quotient
from impasto.graph.ops import GroupNorm, GroupOp
from impasto.graph.values import MOMENT_RUN, Precision, Value, aligned, ceil_div

_COLUMNS = 64  # channels per program: one 128-byte line of 16-bit values
_MOST_RUNS = 256
_CARRIED_RUNS = 128


@triton.jit(do_not_specialize=["pixels"])
def _whole(x, tail, image_bias, gain, bias, out, pixels, bias_stride, eps,
           SPLIT: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
           ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    image, lane = tl.program_id(1), tl.arange(0, LANES)[None, :]
    channel, used = tl.program_id(0) * SIZE + lane, lane < SIZE
    scale, shift = _gain_and_bias(gain, bias, channel, used)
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
def _sum_runs(x, tail, sums, pixels, run, split, channels, COLUMNS: tl.constexpr,
              OVERLAP: tl.constexpr):  # fmt: skip
    """sums: [images, runs, 2, channels], of the differences from the image's first pixel and of their squares."""
    await_inputs(OVERLAP)
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    base, used = tl.program_id(2).to(tl.int64) * pixels, channel < channels
    pivot = load_joined(x, tail, base, channel, used, split, channels)
    total, squares = tl.zeros((64, COLUMNS), tl.float32), tl.zeros((64, COLUMNS), tl.float32)
    for first in tl.range(tl.program_id(1) * run, (tl.program_id(1) + 1) * run, 64, num_stages=3):
        pixel = first + tl.arange(0, 64)[:, None]
        mask = used & (pixel < pixels)
        values = tl.where(mask, load_joined(x, tail, base + pixel, channel, mask, split, channels) - pivot, 0.0)
        total += values
        squares += values * values
    at = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + channel
    tl.store(at, tl.sum(total, 0, keep_dims=True), used)
    tl.store(at + channels, tl.sum(squares, 0, keep_dims=True), used)


@triton.jit
def _gain_and_bias(gain, bias, channel, used):
    """Loaded before the wait for the inputs, which hides their way from memory."""
    return tl.load(gain + channel, used, 0.0).to(tl.float32), tl.load(bias + channel, used, 0.0).to(tl.float32)


@triton.jit
def _store_affine(affine, scale, shift, channel, used, mean, variance, eps, channels):
    scale *= tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    at = affine + tl.program_id(1) * 2 * channels + channel
    tl.store(at, scale, used)
    tl.store(at + channels, shift - mean * scale, used)


@triton.jit(do_not_specialize=["pixels", "runs"])
def _affine_of_runs(x, tail, image_bias, gain, bias, sums, affine, pixels, runs, bias_stride, eps,
                    split, channels, SIZE: tl.constexpr, LANES: tl.constexpr,
                    OVERLAP: tl.constexpr):  # fmt: skip
    image, lane = tl.program_id(1), tl.arange(0, LANES)
    channel, used = tl.program_id(0) * SIZE + lane, lane < SIZE
    scale, shift = _gain_and_bias(gain, bias, channel, used)
    await_inputs(OVERLAP)
    means = load_joined(x, tail, image.to(tl.int64) * pixels, channel, used, split, channels)
    added = tl.zeros((LANES,), tl.float32)
    if image_bias is not None:
        added += tl.load(image_bias + image * bias_stride + channel, used, 0.0)
    total, squares = tl.zeros((64, LANES), tl.float32), tl.zeros((64, LANES), tl.float32)
    for first in range(0, runs, 64):
        run = first + tl.arange(0, 64)[:, None]
        at, mask = sums + (image * runs + run) * 2 * channels + channel[None, :], (run < runs) & used[None, :]
        total += tl.load(at, mask, 0.0)
        squares += tl.load(at + channels, mask, 0.0)
    offset = tl.sum(total, 0) / pixels
    means += offset + added
    mean = tl.sum(means) / SIZE
    spread = tl.where(used, means - mean, 0.0)
    variance = tl.sum(tl.sum(squares, 0) / pixels - offset * offset + spread * spread) / SIZE
    _store_affine(affine, scale, shift, channel, used, mean - added, variance, eps, channels)


@triton.jit(do_not_specialize=["runs"])
def _sum_carried(moments, tail_moments, sums, runs, split, channels, COLUMNS: tl.constexpr,
                 RUNS: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """Adds up RUNS entries at a time. A large picture has more than one program per group can read quickly."""
    await_inputs(OVERLAP)
    image, channel = tl.program_id(2), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    run, used = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None], channel < channels
    values = load_joined(moments, tail_moments, image * runs + run, channel, (run < runs) & used, split, channels)
    at = sums + (image * tl.num_programs(1) + tl.program_id(1)) * channels + channel
    tl.store(at, tl.sum(values, 0, keep_dims=True), used)


@triton.jit(do_not_specialize=["pixels", "runs"])
def _affine_of_carried(moments, tail_moments, gain, bias, affine, pixels, runs, eps,
                       split, channels, SIZE: tl.constexpr, LANES: tl.constexpr,
                       RUNS: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """In the moments, even lanes hold a channel pair's sum and odd ones the sum of its squares."""
    lane = tl.arange(0, LANES)
    channel, used = tl.program_id(0) * SIZE + lane, lane < SIZE
    scale, shift = _gain_and_bias(gain, bias, channel, used)
    await_inputs(OVERLAP)
    sums = tl.zeros((RUNS, LANES), tl.float32)
    for first in range(0, runs, RUNS):
        run = first + tl.arange(0, RUNS)[:, None]
        mask = (run < runs) & used[None, :]
        sums += load_joined(
            moments, tail_moments, tl.program_id(1) * runs + run, channel[None, :], mask, split, channels
        )
    total, squares = tl.sum(sums.reshape(RUNS * LANES // 2, 2), 0).split()
    mean = total / pixels / SIZE
    _store_affine(affine, scale, shift, channel, used, mean, squares / pixels / SIZE - mean * mean, eps, channels)


@triton.jit(do_not_specialize=["pixels"])
def _apply(x, tail, affine, out, pixels, split, channels, ROWS: tl.constexpr,
           COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    down = quotient(tl.program_id(0), tl.cdiv(channels, COLUMNS))
    channel = (tl.program_id(0) - down * tl.cdiv(channels, COLUMNS)) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    image, pixel, used = tl.program_id(1), down * ROWS + tl.arange(0, ROWS)[:, None], channel < channels
    row, mask = image.to(tl.int64) * pixels + pixel, (pixel < pixels) & used
    await_inputs(OVERLAP)
    values = load_joined(x, tail, row, channel, mask, split, channels)
    at = affine + image * 2 * channels + channel
    result = activate(values * tl.load(at, used, 0.0) + tl.load(at + channels, used, 0.0), ACTIVATION)
    tl.store(out + row * channels + channel, result, mask)


def kernels(op: GroupOp, precision: Precision) -> list[Kernel]:
    pixels, size = op.x.rows // op.x.images, op.out.channels // op.groups
    affine_bytes = aligned(op.x.images * 2 * op.out.channels * 4)
    carried = all(value.moments == "channel" for value in (op.x, op.tail) if value) and not op.image_bias
    if carried and size % 2 == 0:
        statistics = Kernel("carried", _carried_launches, affine_bytes * _summed_entries(op))
    else:
        statistics = Kernel("split", _split_launches, affine_bytes * _runs(op)[0])
    if not isinstance(op, GroupNorm):
        return [statistics]
    norm = Kernel(statistics.name, partial(_norm_launches, statistics), affine_bytes + statistics.scratch_bytes)
    if pixels > 1024 or carried:
        return [norm]
    holds = sorted(
        (4096, 16384, 32768), key=lambda held: (held < pixels * power_of_two(size), abs(held - pixels * size))
    )
    return [*(Kernel(f"whole {held}", partial(_whole_launches, held)) for held in holds[:2]), norm]


def at_other_sizes(op: GroupOp, precision: Precision) -> Iterator[tuple[GroupOp, Kernel]]:
    """The op and its default without moments, and for larger pictures by each method."""
    large = 2 * _MOST_RUNS * MOMENT_RUN
    for other in (
        _resized(op, op.x.tokens, None),
        _resized(op, large, None),
        _resized(op, large, "channel"),
        _resized(op, large // 4, "channel"),
    ):
        yield other, kernels(other, precision)[0]


def _resized(op: GroupOp, pixels: int, moments: Literal["channel"] | None) -> GroupOp:
    def resized(value: Value) -> Value:
        return replace(value, shape=(value.images, pixels, value.channels), moments=moments)

    out = replace(resized(op.out), moments=None) if isinstance(op, GroupNorm) else op.out
    return replace(op, x=resized(op.x), tail=op.tail and resized(op.tail), out=out)


def _runs(op: GroupOp) -> tuple[int, int]:
    """How many runs of pixels an image is summed in, and their length."""
    pixels = op.x.rows // op.x.images
    length = 64 * max(2, ceil_div(pixels, 64 * _MOST_RUNS))
    return ceil_div(pixels, length), length


def _shape(op: GroupOp) -> dict[str, int]:
    size = op.out.channels // op.groups
    return {"SIZE": size, "LANES": power_of_two(size)}


def _bias_stride(op: GroupOp) -> int:
    return op.image_bias.stride if op.image_bias else 0


def _whole_launches(held: int, site: Site[GroupNorm]) -> Iterator[Launch]:
    op, shape = site.op, _shape(site.op)
    yield TritonLaunch(
        site.card, _whole, (op.groups, op.x.images), *map(site.get, ("x", "tail", "image_bias", "gain", "bias", "out")),
        op.x.rows // op.x.images, _bias_stride(op), op.eps,
        SPLIT=op.x.channels, CHANNELS=op.out.channels, **shape, ROWS=max(1, held // shape["LANES"]),
        ACTIVATION="silu" if op.silu else None, num_warps=8 if held <= 4096 else 16,
    )  # fmt: skip


def _norm_launches(statistics: Kernel, site: Site[GroupNorm]) -> Iterator[Launch]:
    affine, rest = site.carve(torch.float32, site.op.x.images, 2, site.op.out.channels)
    yield from statistics.launches(replace(rest, tensors={**site.tensors, "out": affine}))
    yield apply(site.card, site["x"], site.get("tail"), affine, site["out"], silu=site.op.silu)


def _split_launches(site: Site[GroupOp]) -> Iterator[Launch]:
    op, (runs, length) = site.op, _runs(site.op)
    images, pixels, channels = op.x.images, op.x.rows // op.x.images, op.out.channels
    sums, _ = site.carve(torch.float32, images, runs, 2, channels)
    yield TritonLaunch(
        site.card, _sum_runs, (ceil_div(channels, _COLUMNS), runs, images), site["x"], site.get("tail"), sums, pixels,
        length, op.x.channels, channels, COLUMNS=_COLUMNS,
    )  # fmt: skip
    yield TritonLaunch(
        site.card, _affine_of_runs, (op.groups, images), *map(site.get, ("x", "tail", "image_bias", "gain", "bias")),
        sums, site["out"], pixels, runs, _bias_stride(op), op.eps, op.x.channels, channels, **_shape(op),
    )  # fmt: skip


def _summed_entries(op: GroupOp) -> int:
    """How many of an image's entries `_sum_carried` leaves, or 0 if it is not needed."""
    runs = op.x.rows // op.x.images // MOMENT_RUN
    return ceil_div(runs, _CARRIED_RUNS) if runs > _MOST_RUNS else 0


def _carried_launches(site: Site[GroupOp]) -> Iterator[Launch]:
    op, shape, split = site.op, _shape(site.op), site.op.x.channels
    images, pixels, channels = op.x.images, op.x.rows // op.x.images, op.out.channels
    moments, runs = (site["x.moments"], site.get("tail.moments")), pixels // MOMENT_RUN
    if entries := _summed_entries(op):
        sums, _ = site.carve(torch.float32, images, entries, channels)
        yield TritonLaunch(
            site.card, _sum_carried, (ceil_div(channels, _COLUMNS), entries, images), *moments, sums, runs,
            split, channels, COLUMNS=_COLUMNS, RUNS=_CARRIED_RUNS, num_warps=8,
        )  # fmt: skip
        moments, runs, split = (sums, None), entries, channels
    yield TritonLaunch(
        site.card, _affine_of_carried, (op.groups, images), *moments, site["gain"], site["bias"], site["out"],
        pixels, runs, op.eps, split, channels, **shape, RUNS=max(1, 4096 // shape["LANES"]),
    )  # fmt: skip


def apply(
    card: Card, x: torch.Tensor, tail: torch.Tensor | None, affine: torch.Tensor, out: torch.Tensor, *, silu: bool
) -> Launch:
    pixels, channels = x.shape[1:-1].numel(), out.shape[-1]
    return TritonLaunch(
        card, _apply, (ceil_div(pixels, 64) * ceil_div(channels, _COLUMNS), len(x)), x, tail, affine, out, pixels,
        x.shape[-1], channels, ROWS=64, COLUMNS=_COLUMNS, ACTIVATION="silu" if silu else None,
    )  # fmt: skip
