"""The VAE's one 512-wide head, too wide for a streaming kernel's registers: two products per block of rows."""

from collections.abc import Iterator

import torch

from impasto.backends.cuda.kernel import DTYPES, Deferred, Kernel, Launch, Site
from impasto.backends.cuda.library.cublas import Matmul
from impasto.backends.cuda.triton_kernels import rows
from impasto.graph.ops import Attention
from impasto.graph.values import Precision, ceil_div

_MOST_SCORES = 1 << 26  # 384 MiB in all, which is under the decoder's own peak at every size that needs that many
_WORKSPACE = 16 << 20


def kernels(op: Attention, precision: Precision) -> list[Kernel]:
    if op.causal or op.head_size % 8:
        return []
    queries, columns = _block(op)
    return [Kernel("cublas", _launches, queries * columns * (4 + DTYPES[precision].itemsize) + _WORKSPACE)]


def _block(op: Attention) -> tuple[int, int]:
    columns = ceil_div(op.keys, rows.SOFTMAX_BLOCK) * rows.SOFTMAX_BLOCK
    blocks = ceil_div(op.queries * columns, _MOST_SCORES)
    return ceil_div(op.queries, blocks), columns


def _launches(site: Site[Attention]) -> Iterator[Launch]:
    op, (queries, columns) = site.op, _block(site.op)
    scores, site = site.carve(torch.float32, queries, columns)
    shares, site = site.carve(site.dtype, queries, columns)
    for image in range(op.q.images):
        operands = (site[name][image].flatten(0, -2).split(op.head_size, 1) for name in ("q", "k", "v", "out"))
        for q, k, v, out in zip(*operands, strict=True):
            for block, result in zip(q.split(queries), out.split(queries), strict=True):
                yield Deferred(Matmul, block, k.T, scores[: len(block), : op.keys], site.scratch)
                yield rows.softmax(site.card, scores[: len(block)], shares, op.keys, 1 / op.divisor)
                yield Deferred(Matmul, shares[: len(block), : op.keys], v, result, site.scratch)
