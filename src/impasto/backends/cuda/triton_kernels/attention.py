"""Streaming attention: the scores of one block of keys at a time, never the whole matrix.

Triton's blocks are powers of two and SD 1's heads are 40, 80 and 160 wide, so a head is cut into two blocks, such as
128 + 32, where padding it to one would waste a third of the work.
"""

from collections.abc import Iterator
from functools import partial

import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs
from impasto.graph.ops import Attention
from impasto.graph.values import Precision, ceil_div

WIDEST_HEAD = 256


@triton.jit
def _load(head, token, stride, live, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    lane = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(head + token[:, None] * stride + lane, live[:, None] & (lane < SIZE), 0.0)


@triton.jit
def _attend(state, q, q_rest, k, v, k_stride, v_stride, query, key, keys, scale, bias, divisor,
            SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
            MASKED: tl.constexpr, CAUSAL: tl.constexpr):  # fmt: skip
    most, total, acc, acc_rest = state
    live = key < keys if MASKED else tl.full(key.shape, True, tl.int1)
    # All loads come first. Were v's two blocks to reuse one buffer, ptxas 12.8 would give wgmma a wild address.
    k_main, v_main = _load(k, key, k_stride, live, 0, MAIN, SIZE), _load(v, key, v_stride, live, 0, MAIN, SIZE)
    if REST:
        k_rest, v_rest = (
            _load(k, key, k_stride, live, MAIN, REST, SIZE),
            _load(v, key, v_stride, live, MAIN, REST, SIZE),
        )
    scores = tl.dot(q, k_main.T, input_precision="ieee")
    if REST:
        scores = tl.dot(q_rest, k_rest.T, scores, input_precision="ieee")
    if bias is not None:
        scores += tl.load(bias + key[None, :], live[None, :], 0.0) * divisor
    if MASKED:
        scores = tl.where(key[None, :] <= query[:, None] if CAUSAL else live[None, :], scores, -float("inf"))
    higher = tl.maximum(most, tl.max(scores, 1) * scale)
    shares, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(most - higher)
    total = total * decay + tl.sum(shares, 1)
    shares = shares.to(q.dtype)
    acc = tl.dot(shares, v_main, acc * decay[:, None], input_precision="ieee")
    if REST:
        acc_rest = tl.dot(shares, v_rest, acc_rest * decay[:, None], input_precision="ieee")
    return higher, total, acc, acc_rest


@triton.jit(do_not_specialize=["queries", "keys", "sharers", "table_stride", "head_stride", "query_stride"])
def _attention(q, k, v, bias, out, queries, keys, q_stride, k_stride, v_stride, out_stride, scale, divisor,
               sharers, table_stride, head_stride, query_stride,
               GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, CAUSAL: tl.constexpr,
               BM: tl.constexpr, BN: tl.constexpr, LAST: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    """Keys that do not fill a block of BN go in masked blocks of LAST. So do all keys that have a bias."""
    await_inputs(OVERLAP)
    head, image = tl.program_id(1) * SIZE, tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * BM + tl.arange(0, BM)
    live = query < queries
    q += image * queries * q_stride + head
    k += image * keys * k_stride + tl.program_id(1) // GROUP * SIZE
    v += image * keys * v_stride + tl.program_id(1) // GROUP * SIZE
    out += image * queries * out_stride + head + query[:, None] * out_stride
    if bias is not None:
        bias += image // sharers * table_stride + tl.program_id(1) * head_stride
        bias += tl.minimum(query, queries - 1)[:, None] * query_stride

    q_main = _load(q, query, q_stride, live, 0, MAIN, SIZE)
    q_rest = _load(q, query, q_stride, live, MAIN, REST, SIZE) if REST else q_main
    acc_rest = tl.zeros((BM, REST if REST else 1), tl.float32)
    state = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, MAIN), tl.float32), acc_rest
    plain = 0
    if not CAUSAL and bias is None:
        plain = keys // BN * BN
        for first in range(0, plain, BN):
            state = _attend(state, q_main, q_rest, k, v, k_stride, v_stride, query, first + tl.arange(0, BN), keys,
                            scale, None, divisor, SIZE, MAIN, REST, False, False)  # fmt: skip
    for first in tl.range(plain, keys, LAST, num_stages=1):
        state = _attend(state, q_main, q_rest, k, v, k_stride, v_stride, query, first + tl.arange(0, LAST), keys,
                        scale, bias, divisor, SIZE, MAIN, REST, True, CAUSAL)  # fmt: skip

    _, total, acc, acc_rest = state
    share, lane = (1.0 / total)[:, None], tl.arange(0, MAIN)[None, :]
    tl.store(out + lane, acc * share, live[:, None] & (lane < SIZE))
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out + rest, acc_rest * share, live[:, None] & (rest < SIZE))


def kernels(op: Attention, precision: Precision) -> list[Kernel]:
    """Blocks are (queries, keys, last keys, warps, stages). A prompt's 77 keys are 64 + 16, or one masked 128."""
    if op.head_size > WIDEST_HEAD:
        return []
    if precision == "f32" or op.head_size > 160:
        blocks = [(32, 16, 16, 4, 2)]
    elif op.head_size > 80:
        blocks = [(64, 64, 16, 4, 2)]
    elif op.cross:
        blocks = [(64, 64, 16, 4, 1), (128, 64, 16, 4, 1), (64, 128, 128, 4, 1)]
    else:
        blocks = [(64, 64, 32, 4, 3), (128, 64, 32, 8, 3), (64, 128, 32, 4, 2)]
        if op.head_size >= 64 and not (op.causal or op.bias):
            blocks.reverse()
    return [Kernel(f"triton {block[0]}x{block[1]}", partial(_launches, *block)) for block in blocks]


def _launches(bm: int, bn: int, last: int, warps: int, stages: int, site: Site[Attention]) -> Iterator[Launch]:
    op, size = site.op, site.op.head_size
    whole = max(16, power_of_two(size))
    rest = max(16, power_of_two(size - whole // 2))
    main, rest = (whole // 2, rest) if whole // 2 + rest < whole else (whole, 0)
    yield TritonLaunch(
        site.card, _attention, (ceil_div(op.queries, bm), op.heads, op.q.images),
        *map(site.get, ("q", "k", "v", "bias", "out")),
        op.queries, op.keys, op.q.stride, op.k.stride, op.v.stride, op.out.stride, 1.4426950408889634 / op.divisor,
        op.divisor, *op.bias_strides, GROUP=op.group,
        SIZE=size, MAIN=main, REST=rest, CAUSAL=op.causal, BM=bm, BN=bn, LAST=last, num_warps=warps, num_stages=stages,
    )  # fmt: skip
