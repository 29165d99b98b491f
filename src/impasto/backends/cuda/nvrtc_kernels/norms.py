"""Group norm, with the concatenation before it and the SiLU after it, and layer norm."""

import ctypes
from collections.abc import Iterator
from ctypes import c_float, c_uint32, c_void_p

import torch

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.nvrtc_kernels.pointwise import pointwise
from impasto.backends.cuda.nvrtc_kernels.sources import ACROSS, THREADS, Joined, lanes, module
from impasto.graph.ops import GroupNorm, Norm
from impasto.graph.values import aligned, ceil_div

_LEAST_SPAN, _MOST_SPANS = 128, 512


class _GroupParams(ctypes.Structure):
    _fields_ = (
        ("source", Joined),
        *((name, c_void_p) for name in ("image_bias", "gain", "bias", "sums", "affine")),
        *((name, c_uint32) for name in ("pixels", "spans", "span", "group_size", "bias_stride")),
        ("eps", c_float),
    )


class _LayerParams(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "gain", "bias", "out")),
        *((name, c_uint32) for name in ("rows", "channels", "x_stride")),
        ("eps", c_float),
    )


def kernels(op: GroupNorm | Norm) -> list[Kernel]:
    if isinstance(op, Norm):
        return [Kernel("nvrtc", _layer_launches)]
    affine_bytes = aligned(op.x.images * 2 * op.out.channels * 4)
    return [Kernel("nvrtc", _group_launches, affine_bytes * (1 + _spans(op)[0]))]


def _spans(op: GroupNorm) -> tuple[int, int]:
    """How many spans of pixels an image is summed in, and their length."""
    pixels = op.x.rows // op.x.images
    length = max(_LEAST_SPAN, ceil_div(pixels, _MOST_SPANS))
    return ceil_div(pixels, length), length


def _group_launches(site: Site[GroupNorm]) -> Iterator[Launch]:
    op, (spans, span) = site.op, _spans(site.op)
    images, channels, run = op.x.images, op.out.channels, lanes(op)
    affine, rest = site.carve(torch.float32, images, 2, channels)
    sums, _ = rest.carve(torch.float32, images, spans, channels, 2)
    params = _GroupParams(
        Joined.of(site["x"], site.get("tail")),
        *map(site.address, ("image_bias", "gain", "bias")),
        *(sums.data_ptr(), affine.data_ptr()),
        *(op.x.rows // images, spans, span, channels // op.groups, op.image_bias.stride if op.image_bias else 0),
        op.eps,
    )
    grids = {"sum_spans": (ceil_div(channels, ACROSS * run), spans, images), "affine_of_sums": (op.groups, images)}
    for function, grid in grids.items():
        code = module(site.card, "group_norm.cu", function, _GroupParams, site.dtype, run)
        yield ModuleLaunch(site.card, code, lambda: params, grid)
    yield pointwise(
        site, site["x"], site["out"], tail=site.get("tail"), activation="silu" if op.silu else None, affine=affine
    )


def _layer_launches(site: Site[Norm]) -> Iterator[Launch]:
    op = site.op
    params = _LayerParams(
        *map(site.address, ("x", "gain", "bias", "out")), op.x.rows, op.x.channels, op.x.stride, op.eps
    )
    code = module(site.card, "layer_norm.cu", "layer_norm", _LayerParams, site.dtype, lanes(op))
    yield ModuleLaunch(site.card, code, lambda: params, (ceil_div(op.x.rows, THREADS // 32),))
