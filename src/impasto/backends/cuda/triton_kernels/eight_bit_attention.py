"""Attention with q k^T in int8, and the shares times the values in e4m3 on the cards that have it.

A first kernel rounds the keys and values, and the second rounds its own queries. Queries and keys are rotated first, so
that a channel of outliers does not drown the others, and each token has a scale. hopper/round_heads.cu says why a mean
is taken off keys and values.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import FP8, Kernel, Launch, Site
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs
from impasto.graph.ops import Attention
from impasto.graph.values import aligned, ceil_div

_KEYS = 64  # in a block
_SAMPLES = tl.constexpr(32)


@triton.jit
def _rotated_bytes(tokens):
    """The tokens times a Hadamard matrix whose rows have arbitrary signs, as int8, and each one's scale."""
    index = tl.arange(0, tokens.shape[1])
    bits = (index[:, None] & index[None, :]) ^ (index * index * index * 157 >> 5 & 255)[:, None]
    bits ^= bits >> 4
    bits ^= bits >> 2
    rotated = tl.dot(tokens, tl.where((bits ^ bits >> 1) & 1 == 0, 1.0, -1.0).to(tokens.dtype))
    scales = tl.maximum(tl.max(tl.abs(rotated), 1), 1e-30) / 127
    return tl.floor(rotated * (1.0 / scales)[:, None] + 0.5).to(tl.int8), scales


@triton.jit
def _centred(channels, stride, key, keys):
    """These tokens less the mean of a few, and that mean. One under the deviation counts as zero."""
    samples = tl.load(channels + ((2 * tl.arange(0, _SAMPLES) + 1) * keys // (2 * _SAMPLES))[:, None] * stride)
    sums, squares = tl.sum(samples.to(tl.float32), 0), tl.sum(samples.to(tl.float32) * samples.to(tl.float32), 0)
    mean = tl.where(2 * sums * sums > _SAMPLES * squares, sums / _SAMPLES, 0.0)
    return tl.load(channels + tl.minimum(key, keys - 1)[:, None] * stride).to(tl.float32) - mean[None, :], mean


@triton.jit(do_not_specialize=["keys"])
def _round_heads(k, v, k_bytes, k_scales, v_bytes, v_scales, means, keys, k_stride, v_stride,
                 SIZE: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """The last token fills up the last block. Each block of values is transposed, and has one scale."""
    await_inputs(OVERLAP)
    image, channel, token = tl.program_id(2).to(tl.int64), tl.arange(0, SIZE)[None, :], tl.arange(0, BN)
    head, key = image * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * BN + token
    block, column = head * tl.num_programs(1) + tl.program_id(1), tl.program_id(0) * SIZE + channel
    centred, _ = _centred(k + image * keys * k_stride + column, k_stride, key, keys)
    rounded, scales = _rotated_bytes(centred.to(k.dtype.element_ty))
    tl.store(k_bytes + block * BN * SIZE + token[:, None] * SIZE + channel, rounded)
    tl.store(k_scales + block * BN + token, scales)
    if v_bytes is not None:
        values, mean = _centred(v + image * keys * v_stride + column, v_stride, key, keys)
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 448
        tl.store(
            v_bytes + block * BN * SIZE + channel * BN + token[:, None], (values * (1.0 / scale)).to(tl.float8e4nv)
        )
        tl.store(v_scales + block, scale)
        tl.store(means + head * SIZE + tl.arange(0, SIZE), mean, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["queries", "keys"])
def _eight_bit_attention(q, v, out, k_bytes, k_scales, v_bytes, v_scales, means, queries, keys,
                         q_stride, v_stride, out_stride, scale, GROUP: tl.constexpr, SIZE: tl.constexpr,
                         BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    image, channel, token = tl.program_id(2).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, BN)
    query, column = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * SIZE + channel[None, :]
    q_bytes, q_scales = _rotated_bytes(tl.load(q + (image * queries + query) * q_stride + column, query < queries, 0.0))
    q_scales *= scale / SIZE
    key_head, blocks = (image * tl.num_programs(1) + tl.program_id(1)) // GROUP, tl.cdiv(keys, BN)
    v += image * keys * v_stride + tl.program_id(1) // GROUP * SIZE + channel[None, :]

    most, total, acc = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, SIZE), tl.float32)
    for index in range(blocks):
        block, key = key_head * blocks + index, index * BN + token
        sums = tl.dot(q_bytes, tl.load(k_bytes + block * BN * SIZE + token[None, :] * SIZE + channel[:, None]))
        scores = sums.to(tl.float32) * q_scales[:, None] * tl.load(k_scales + block * BN + token)[None, :]
        scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        own = tl.max(scores, 1)
        higher = tl.maximum(most, own)
        decay = tl.exp2(most - higher)
        if v_bytes is None:
            shares = tl.exp2(scores - higher[:, None])
            values = tl.load(v + key[:, None] * v_stride, key[:, None] < keys, 0.0)
            acc = tl.dot(shares.to(values.dtype), values, acc * decay[:, None])
            total = total * decay + tl.sum(shares, 1)
        else:  # each block's largest share is exact, and its product starts from zero: FP8 sums keep few bits
            shares, weight = (448 * tl.exp2(scores - own[:, None])).to(tl.float8e4nv), tl.exp2(own - higher)
            values = tl.load(v_bytes + block * BN * SIZE + channel[None, :] * BN + token[:, None])
            acc = acc * decay[:, None] + tl.dot(shares, values) * (weight * tl.load(v_scales + block))[:, None]
            total = total * decay + tl.sum(shares.to(tl.float32), 1) * weight
        most = higher

    acc *= (1.0 / total)[:, None]
    if v_bytes is not None:
        acc += tl.load(means + key_head * SIZE + channel)[None, :]
    tl.store(out + (image * queries + query) * out_stride + column, acc, query < queries)


def kernels(op: Attention, card: Card) -> list[Kernel]:
    """Blocks are (queries, warps, stages)."""
    scratch = sum(aligned(count * dtype.itemsize) for dtype, count in _buffers(op, card))
    name = "triton int8 fp8" if "fp8" in card.byte_types else "triton int8"
    blocks = ((128, 8, 3), (64, 4, 2))
    return [Kernel(f"{name} {block[0]}x{_KEYS}", partial(_launches, *block), scratch) for block in blocks]


def _buffers(op: Attention, card: Card) -> list[tuple[torch.dtype, int]]:
    """The type and length of the keys' bytes and scales, and with FP8 of the values' bytes, scales and means."""
    heads = op.q.images * op.heads // op.group
    blocks = heads * ceil_div(op.keys, _KEYS)
    keys = [(torch.int8, blocks * _KEYS * op.head_size), (torch.float32, blocks * _KEYS)]
    values = [(FP8, blocks * _KEYS * op.head_size), (torch.float32, blocks), (torch.float32, heads * op.head_size)]
    return keys + values if "fp8" in card.byte_types else keys


def _launches(bm: int, warps: int, stages: int, site: Site[Attention]) -> Iterator[Launch]:
    op, rest = site.op, site
    buffers: list[torch.Tensor | None] = [None] * 5
    for index, (dtype, count) in enumerate(_buffers(op, site.card)):
        buffers[index], rest = rest.carve(dtype, count)
    yield TritonLaunch(
        site.card, _round_heads, (op.heads // op.group, ceil_div(op.keys, _KEYS), op.q.images),
        site["k"], site["v"], *buffers, op.keys, op.k.stride, op.v.stride, SIZE=op.head_size, BN=_KEYS, num_warps=8,
    )  # fmt: skip
    yield TritonLaunch(
        site.card, _eight_bit_attention, (ceil_div(op.queries, bm), op.heads, op.q.images),
        site["q"], site["v"], site["out"], *buffers, op.queries, op.keys, op.q.stride, op.v.stride, op.out.stride,
        math.log2(math.e) / op.divisor, GROUP=op.group, SIZE=op.head_size, BM=bm, BN=_KEYS,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
