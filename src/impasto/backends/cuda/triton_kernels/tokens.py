"""The ops that depend on a token's place: rotary positions, and joining and slicing along tokens."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two, row_stride
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs, load_rows
from impasto.graph.ops import CopyTokens, Linear, Op, Rope
from impasto.graph.values import ceil_div

_ELEMENTS = 2048  # that one program takes
_COLUMNS = 128


@triton.jit(do_not_specialize=["count", "tokens", "sharers"])
def _rope(x, rotations, out, count, tokens, sharers, STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
          HALVES: tl.constexpr, LANES: tl.constexpr, UNITS: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """A unit is one of the `count` heads of all tokens. `sharers` images in a row use one table."""
    await_inputs(OVERLAP)
    unit, lane = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None], tl.arange(0, LANES)[None, :]
    row, first, mask = unit // HEADS, unit % HEADS * SIZE, (unit < count) & (lane < SIZE)
    place = row // tokens // sharers * tokens + row % tokens
    cos, sin = load_rows(rotations, place, SIZE, lane, mask).reshape(UNITS, LANES // 2, 2).split()
    row, out = row.to(tl.int64), out + unit.to(tl.int64) * SIZE
    if HALVES:
        pair = tl.arange(0, LANES // 2)[None, :]
        live = (unit < count) & (pair < SIZE // 2)
        a = load_rows(x, row, STRIDE, first + pair, live)
        b = load_rows(x, row, STRIDE, first + SIZE // 2 + pair, live)
        tl.store(out + pair, a * cos - b * sin, live)
        tl.store(out + SIZE // 2 + pair, a * sin + b * cos, live)
    else:
        a, b = load_rows(x, row, STRIDE, first + lane, mask).reshape(UNITS, LANES // 2, 2).split()
        tl.store(out + lane, tl.join(a * cos - b * sin, a * sin + b * cos).reshape(UNITS, LANES), mask)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_heads(out, q_gain, k_gain, rotations, tokens, eps, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
                  SIZE: tl.constexpr, OFFSET: tl.constexpr, LANES: tl.constexpr, UNITS: tl.constexpr,
                  OVERLAP: tl.constexpr):  # fmt: skip
    """In place, on UNITS heads of one token's q and k, which lie side by side."""
    row = tl.program_id(0)
    head, lane = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[:, None], tl.arange(0, LANES)[None, :]
    gains = tl.where(head < HEADS, tl.load(q_gain + lane, lane < SIZE, 0.0), tl.load(k_gain + lane, lane < SIZE, 0.0))
    await_inputs(OVERLAP)
    at = out + (row.to(tl.int64) * (HEADS + 2 * KEY_HEADS) + head) * SIZE + lane
    mask = (head < HEADS + KEY_HEADS) & (lane < SIZE)
    values = tl.load(at, mask, 0.0).to(tl.float32)
    cos, sin = load_rows(rotations, row % tokens + 0 * head, SIZE, lane, mask).reshape(UNITS, LANES // 2, 2).split()
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * (gains.to(tl.float32) + OFFSET)
    a, b = values.reshape(UNITS, LANES // 2, 2).split()
    tl.store(at, tl.join(a * cos - b * sin, a * sin + b * cos).reshape(UNITS, LANES), mask)


@triton.jit(do_not_specialize=["x_tokens", "out_tokens", "source", "target", "count"])
def _copy_tokens(x, out, x_tokens, out_tokens, source, target, count, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
                 ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, image = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2).to(tl.int64)
    mask = (token < count) & (channel < CHANNELS)
    values = tl.load(x + (image * x_tokens + source + token) * STRIDE + channel, mask)
    tl.store(out + (image * out_tokens + target + token) * CHANNELS + channel, values, mask)


def _rope_launches(site: Site[Rope]) -> Iterator[Launch]:
    op, lanes = site.op, power_of_two(site.op.head_size)
    count, units = op.x.rows * op.heads, max(1, _ELEMENTS // lanes)
    yield TritonLaunch(
        site.card, _rope, (ceil_div(count, units),), site["x"], site["rotations"], site["out"],
        count, op.x.tokens, op.x.images // op.rotations.images,
        STRIDE=op.x.stride, HEADS=op.heads, SIZE=op.head_size, HALVES=op.halves, LANES=lanes, UNITS=units,
    )  # fmt: skip


def rotate_heads(site: Site[Op], op: Linear) -> Launch:
    """The norms and rotations of a linear layer's q and k, for a kernel that has left them out."""
    out, size = op.out, site["rotations"].shape[-1]
    (heads, key_heads), lanes = (channels // size for channels in op.head_channels), power_of_two(size)
    units = max(1, _ELEMENTS // 2 // lanes)
    return TritonLaunch(
        site.card, _rotate_heads, (out.rows, ceil_div(heads + key_heads, units)),
        site["out"], site["q_gain"], site["k_gain"], site["rotations"], out.tokens, op.head_eps,
        HEADS=heads, KEY_HEADS=key_heads, SIZE=size, OFFSET=int(op.gain_offset), LANES=lanes, UNITS=units,
    )  # fmt: skip


def copy_tokens(card: Card, x: torch.Tensor, out: torch.Tensor, source: int, target: int, count: int) -> Launch:
    """Copies `count` tokens of each image, from `source` on in x to `target` on in out."""
    rows, channels = _ELEMENTS // _COLUMNS, out.shape[-1]
    if not x.is_meta and len(out) == 1 and _address(x, source) == _address(out, target):
        return lambda: None  # the plan has put them there
    return TritonLaunch(
        card, _copy_tokens, (ceil_div(count, rows), ceil_div(channels, _COLUMNS), len(out)),
        x, out, x.shape[1:-1].numel(), out.shape[1:-1].numel(), source, target, count,
        STRIDE=row_stride(x), CHANNELS=channels, ROWS=rows, COLUMNS=_COLUMNS,
    )  # fmt: skip


def _address(x: torch.Tensor, token: int) -> int:
    return x.data_ptr() + token * row_stride(x) * x.itemsize


def _copy_launches(site: Site[CopyTokens]) -> Iterator[Launch]:
    for field, *run in site.op.runs():
        yield copy_tokens(site.card, site[field], site["out"], *run)


ROPE = Kernel("triton", _rope_launches)
COPY = Kernel("triton", _copy_launches)
