"""Kernels that reduce along rows: layer norm, softmax, and the moments that a library kernel does not leave behind."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs
from impasto.graph.ops import LayerNorm, Op
from impasto.graph.values import MOMENT_RUN, Precision, ceil_div


@triton.jit(do_not_specialize=["rows"])
def _layer_norm(x, gain, bias, out, rows, eps, CHANNELS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
                OVERLAP: tl.constexpr):  # fmt: skip
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    at, mask = row.to(tl.int64) * CHANNELS + channel, (row < rows) & (channel < CHANNELS)
    if gain is not None:
        scale, shift = tl.load(gain + channel, channel < CHANNELS), tl.load(bias + channel, channel < CHANNELS)
    await_inputs(OVERLAP)
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / CHANNELS, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / CHANNELS + eps)
    if gain is not None:
        values = values * scale.to(tl.float32) + shift.to(tl.float32)
    tl.store(out + at, values, mask)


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
    await_inputs(OVERLAP)
    row, channel = tl.program_id(0) * RUN + tl.arange(0, RUN), tl.program_id(1) * RUN + tl.arange(0, RUN)
    mask = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    values = tl.load(x + row.to(tl.int64)[:, None] * CHANNELS + channel[None, :], mask, 0.0).to(tl.float32)
    if BY_ROW:
        at = moments + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2
        tl.store(at, tl.sum(values, 1), row < rows)
        tl.store(at + 1, tl.sum(values * values, 1), row < rows)
    else:
        total = tl.sum(tl.sum(values, 0).reshape(RUN // 2, 2), 1)
        squares = tl.sum(tl.sum(values * values, 0).reshape(RUN // 2, 2), 1)
        at = moments + tl.program_id(0).to(tl.int64) * CHANNELS + channel
        tl.store(at, tl.join(total, squares).reshape(RUN), channel < CHANNELS)


SOFTMAX_BLOCK = 1024


def kernels(op: LayerNorm, precision: Precision) -> list[Kernel]:
    def launches(site: Site[LayerNorm]) -> Iterator[Launch]:
        yield layer_norm(site.card, site["x"], site["out"], site.op.eps, site["gain"], site["bias"])

    return [Kernel("triton", launches)]


def layer_norm(
    card: Card,
    x: torch.Tensor,
    out: torch.Tensor,
    eps: float,
    gain: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> Launch:
    channels = x.shape[-1]
    rows, lanes = x.numel() // channels, power_of_two(channels)
    together = max(1, 4096 // lanes)
    grid = (ceil_div(rows, together),)
    return TritonLaunch(
        card, _layer_norm, grid, x, gain, bias, out, rows, eps, CHANNELS=channels, LANES=lanes, ROWS=together
    )


def softmax(card: Card, scores: torch.Tensor, out: torch.Tensor, keys: int, scale: float) -> Launch:
    """Both matrices are padded to a multiple of SOFTMAX_BLOCK columns."""
    rows, blocks = len(scores), scores.shape[1] // SOFTMAX_BLOCK
    return TritonLaunch(
        card, _softmax, (rows,), scores, out, keys, blocks, scale * 1.4426950408889634, BLOCK=SOFTMAX_BLOCK
    )


def moments(site: Site[Op]) -> Launch:
    out = site.op.out
    grid = (ceil_div(out.rows, MOMENT_RUN), ceil_div(out.channels, MOMENT_RUN))
    return TritonLaunch(
        site.card, _moments, grid, site["out"], site["out.moments"], out.rows,
        CHANNELS=out.channels, RUN=MOMENT_RUN, BY_ROW=out.moments == "row",
    )  # fmt: skip
