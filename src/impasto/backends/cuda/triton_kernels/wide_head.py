"""The VAE's one 512-wide head, too wide for a streaming kernel's registers: two products per block of queries.

The softmax is in their ends. The first leaves each tile's exponentials, from that tile's own maximum, in 16 bits. The
second rescales its sums from each tile's maximum to the next. So a score takes 4 bytes of traffic, and not 12.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from impasto.backends.cuda.kernel import DTYPES, Kernel, Launch, Site, heads_are_aligned
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs
from impasto.backends.cuda.triton_kernels.tiles import SQUARE
from impasto.graph.ops import Attention
from impasto.graph.values import Precision, aligned, ceil_div

_MOST_SCORES = 1 << 27  # 256 MiB, which is under the decoder's own peak at every size that needs that many
_KEYS = 128  # that share a maximum
_QUERIES = 128


@triton.jit
def _load(matrix, top, left, rows, STRIDE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
          DESCRIBED: tl.constexpr):  # fmt: skip
    """A block through a tensor descriptor or a pointer, with zeros past the last row."""
    if DESCRIBED:
        block = matrix.load([top, left])
    else:
        row = top + tl.arange(0, HEIGHT)[:, None]
        block = tl.load(matrix + left + (row * STRIDE + tl.arange(0, WIDTH)[None, :]), row < rows, 0.0)
    return block


@triton.jit(do_not_specialize=["queries", "keys"])
def _exponentials(q, k, shares, peaks, totals, queries, keys, scale, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
                  SIZE: tl.constexpr, DESCRIBED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
                  OVERLAP: tl.constexpr):  # fmt: skip
    """shares: [tiles down, tiles across, BM, BN]. peaks and totals: [tiles down, tiles across, BM]."""
    await_inputs(OVERLAP)
    row, column, top, left = tl.arange(0, BM), tl.arange(0, BN), tl.program_id(0) * BM, tl.program_id(1) * BN
    scores = tl.zeros((BM, BN), tl.float32)
    for first in range(0, SIZE, BK):
        a = _load(q, top, first, queries, Q_STRIDE, BM, BK, DESCRIBED)
        scores = tl.dot(a, _load(k, left, first, keys, K_STRIDE, BN, BK, DESCRIBED).T, scores)
    scores = tl.where((left + column < keys)[None, :], scores, -float("inf"))
    peak = tl.max(scores, 1) * scale
    values = tl.exp2(scores * scale - peak[:, None])
    at = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * BM + row
    tl.store(shares + at[:, None] * BN + column[None, :], values)
    tl.store(peaks + at, peak)
    tl.store(totals + at, tl.sum(values, 1))


@triton.jit(do_not_specialize=["queries", "keys"])
def _weighted_sums(shares, peaks, totals, v, out, queries, keys, V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
                   KEYS: tl.constexpr, DESCRIBED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
                   OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    row, left, tiles = tl.arange(0, BM), tl.program_id(0) * BN, tl.cdiv(keys, KEYS)
    at = tl.program_id(1) * tiles * BM + row
    most, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    for first in range(0, tiles, 32):
        tile = first + tl.arange(0, 32)[:, None]
        some = tl.load(peaks + at[None, :] + tile * BM, tile < tiles, -1e30)
        higher = tl.maximum(most, tl.max(some, 0))
        added = tl.load(totals + at[None, :] + tile * BM, tile < tiles, 0.0) * tl.exp2(some - higher[None, :])
        most, total = higher, total * tl.exp2(most - higher) + tl.sum(added, 0)

    # The sums are kept in units of the current tile's maximum. One far below the row's counts for nothing either way.
    acc, unit = tl.zeros((BM, BN), tl.float32), most
    for step in range(tl.cdiv(keys, BK)):
        top = (tl.program_id(1) * tiles + step // (KEYS // BK)) * BM
        peak = tl.maximum(tl.load(peaks + top + row), most - 60)
        values = _load(shares, top, step % (KEYS // BK) * BK, top + BM, KEYS, BM, BK, DESCRIBED)
        acc *= tl.exp2(unit - peak)[:, None]
        acc, unit = tl.dot(values, _load(v, step * BK, left, keys, V_STRIDE, BK, BN, DESCRIBED), acc), peak
    column = left + tl.arange(0, BN)
    query = tl.program_id(1) * BM + row[:, None]
    tl.store(out + query * OUT_STRIDE + column[None, :], acc * (tl.exp2(unit - most) / total)[:, None], query < queries)


def kernels(op: Attention, precision: Precision) -> list[Kernel]:
    if op.causal or op.bias or op.key_heads or op.head_size % 128 or not heads_are_aligned(op) or precision == "f32":
        return []
    entries = _queries_at_once(op) * ceil_div(op.keys, _KEYS)
    room = aligned(entries * _KEYS * DTYPES[precision].itemsize) + 2 * aligned(4 * entries)
    return [Kernel("triton two products", _launches, room)]


def _queries_at_once(op: Attention) -> int:
    blocks = ceil_div(op.queries * op.keys, _MOST_SCORES)
    return ceil_div(op.queries, blocks * _QUERIES) * _QUERIES


def _launches(site: Site[Attention]) -> Iterator[Launch]:
    op, queries, across = site.op, _queries_at_once(site.op), ceil_div(site.op.keys, _KEYS)
    shares, site = site.carve(site.dtype, queries * across, _KEYS)
    peaks, site = site.carve(torch.float32, queries * across)
    totals, site = site.carve(torch.float32, queries * across)
    (depth, stages), described = SQUARE.pipeline(site.card, 2), site.card.copies_tiles
    tile = {"DESCRIBED": described, "BM": _QUERIES, "BN": _KEYS, "BK": depth, "num_stages": stages}

    def read(matrix: torch.Tensor, *block: int) -> object:
        return TensorDescriptor.from_tensor(matrix, list(block)) if described else matrix

    for image in range(op.q.images):
        operands = (site[name][image].flatten(0, -2).split(op.head_size, 1) for name in ("q", "k", "v", "out"))
        for q, k, v, out in zip(*operands, strict=True):
            for block, result in zip(q.split(queries), out.split(queries), strict=True):
                down = ceil_div(len(block), _QUERIES)
                yield TritonLaunch(
                    site.card, _exponentials, (down, across), read(block, _QUERIES, depth), read(k, _KEYS, depth),
                    shares, peaks, totals, len(block), op.keys, 1.4426950408889634 / op.divisor,
                    Q_STRIDE=op.q.stride, K_STRIDE=op.k.stride, SIZE=op.head_size, **tile,
                )  # fmt: skip
                yield TritonLaunch(
                    site.card, _weighted_sums, (op.head_size // _KEYS, down), read(shares, _QUERIES, depth), peaks,
                    totals, read(v, depth, _KEYS), result, len(block), op.keys,
                    V_STRIDE=op.v.stride, OUT_STRIDE=op.out.stride, KEYS=_KEYS, **tile,
                )  # fmt: skip
