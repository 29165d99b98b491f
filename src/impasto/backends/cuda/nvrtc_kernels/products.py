"""Convolutions, and linear layers with an activation: a library's product, then one pass for all that follows it."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.nn import functional

from impasto.backends.cuda.kernel import DTYPES, Deferred, Kernel, Launch, Site
from impasto.backends.cuda.library import cublas, torch_ops, workspace_bytes
from impasto.backends.cuda.nvrtc_kernels.pointwise import pointwise
from impasto.backends.cuda.nvrtc_kernels.sources import lanes
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import Precision, aligned, ceil_div

BAND_BYTES = 64 << 20  # of a convolution's input and result together, or of a linear layer's result


def conv_kernels(op: Conv, precision: Precision) -> list[Kernel]:
    is_whole = _band_lines(op, DTYPES[precision]) >= op.x.shape[1]
    return [Kernel("nvrtc", _conv_launches)] if op.pad == 1 and not op.tail and (op.stride == 1 or is_whole) else []


def linear_kernels(op: Linear, precision: Precision) -> list[Kernel]:
    if not op.activation or op.tail or lanes(op) == 1:
        return []
    elements = _band_rows(op, DTYPES[precision]) * op.weight.shape[0]
    room = aligned(elements * DTYPES[precision].itemsize) + workspace_bytes(elements)
    return [Kernel("nvrtc", _linear_launches, room)]


def _band_rows(op: Linear, dtype: torch.dtype) -> int:
    most = max(1, BAND_BYTES // (op.weight.shape[0] * dtype.itemsize))
    return ceil_div(op.x.rows, ceil_div(op.x.rows, most))


def _linear_launches(site: Site[Linear]) -> Iterator[Launch]:
    op, rows = site.op, _band_rows(site.op, site.dtype)
    sums, rest = site.carve(site.dtype, rows, op.weight.shape[0])
    for x, out in zip(*(site[field].flatten(0, -2).split(rows) for field in ("x", "out")), strict=True):
        yield Deferred(cublas.Matmul, x, site["weight"].T, sums[: len(x)], rest.scratch, bias=site.get("bias"))
        yield pointwise(site, sums, out, activation=op.activation, gate_block=GATE_BLOCK)


def _band_lines(op: Conv, dtype: torch.dtype) -> int:
    outputs = op.out.channels * (4 if op.upsample else 1)
    return max(1, BAND_BYTES // (op.x.shape[2] * (op.x.channels + outputs) * dtype.itemsize))


def _conv_launches(site: Site[Conv]) -> Iterator[Launch]:
    (images, height, _, _), most = site.op.x.shape, _band_lines(site.op, site.dtype)
    together, lines = max(1, most // height), ceil_div(height, ceil_div(height, most))
    for image, first in product(range(0, images, together), range(0, height, lines)):
        yield partial(_convolve, site, slice(image, image + together), first, min(first + lines, height))


def _convolve(site: Site[Conv], images: slice, first: int, end: int) -> None:
    """Of the input's lines from `first` to `end`. A line more on each side is read in place, and its result dropped."""
    op, top = site.op, max(first - 1, 0)
    x, weight = site["x"][images, top : end + 1], site["weight"]
    with torch_ops.exact_cudnn():
        sums = functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), None, op.stride, 1)
    sums = sums.permute(0, 2, 3, 1)[:, first - top : end - top + op.upsample].contiguous()
    lines = slice(2 * first, 2 * end) if op.upsample else slice(first, end)
    pointwise(
        site,
        sums,
        site["out"][images, lines],
        folded=op.upsample,
        bias=site["bias"],
        image_bias=site["image_bias"][images] if op.image_bias else None,
        y=site["residual"][images, lines] if op.residual else None,
    )()
