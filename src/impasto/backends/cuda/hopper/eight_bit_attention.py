"""Builds and launches round_heads.cu and eight_bit_attention.cu."""

import ctypes
import math
from collections.abc import Iterator
from functools import cache, partial

import torch

from impasto.backends.cuda import driver
from impasto.backends.cuda.hopper.sources import assemble, wgmma
from impasto.backends.cuda.kernel import FP8, Kernel, Launch, Site
from impasto.backends.cuda.modules import Module, ModuleLaunch
from impasto.graph.ops import Attention
from impasto.graph.values import aligned, ceil_div

_HEAD, _TILE, _BLOCK = 128, 128, 256  # channels, queries and keys
_VALUE_ROWS = _HEAD + 8
_RECORD_BYTES = _BLOCK * (_HEAD + _VALUE_ROWS) + 128  # see rounded_heads.cuh
_STAGES = 3


class RoundedHeadsParams(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "records", "means")),
        *((f"{name}_stride", ctypes.c_int) for name in ("q", "k", "v", "out")),
        *((name, ctypes.c_int) for name in ("queries", "keys", "tiles")),
        *((name, ctypes.c_uint * 2) for name in ("across", "heads", "group")),
        ("scale", ctypes.c_float),
    )


def kernels(op: Attention) -> list[Kernel]:
    heads = op.q.images * op.heads // op.group
    scratch = aligned(heads * _HEAD * 4) + heads * ceil_div(op.keys, _BLOCK) * _RECORD_BYTES
    return [Kernel("wgmma int8 fp8", _launches, scratch)] if op.head_size == _HEAD else []


@cache
def rounding_module(dtype: torch.dtype) -> Module:
    names = ["rounded_heads.cuh", "round_heads.cu"]
    return Module("round_heads", assemble({"BF16": dtype == torch.bfloat16}, "", names, RoundedHeadsParams), 256, 0)


@cache
def attention_module(dtype: torch.dtype) -> Module:
    instructions = ""
    for name, adds in (("first", False), ("more", True)):
        instructions += wgmma(f"{name}_scores", _BLOCK // 2, torch.int8, adds=adds)
        instructions += wgmma(f"{name}_values", _VALUE_ROWS, FP8, adds=adds, from_registers=True)
    names = ["rounded_heads.cuh", "eight_bit_attention.cu"]
    source = assemble({"STAGES": _STAGES, "BF16": dtype == torch.bfloat16}, instructions, names, RoundedHeadsParams)
    return Module("attention", source, 384, _TILE * _HEAD + _STAGES * (_RECORD_BYTES + 16))


def _launches(site: Site[Attention]) -> Iterator[Launch]:
    op = site.op
    tiles = op.q.images * op.heads * ceil_div(op.queries, _TILE)
    params, grid = partial(_params, site, tiles), (4 * op.heads // op.group, ceil_div(op.keys, _BLOCK), op.q.images)
    yield ModuleLaunch(site.card, rounding_module(site.dtype), params, grid)
    yield ModuleLaunch(site.card, attention_module(site.dtype), params, (min(tiles, site.card.processors),))


def _params(site: Site[Attention], tiles: int) -> RoundedHeadsParams:
    op, params = site.op, driver.aligned_structure(RoundedHeadsParams)
    for field in ("q", "k", "v", "out"):
        setattr(params, field, site.address(field))
        setattr(params, f"{field}_stride", getattr(op, field).stride)
    means, rest = site.carve(torch.float32, op.q.images, op.heads // op.group, _HEAD)
    params.means, params.records = means.data_ptr(), rest.scratch.data_ptr()
    params.queries, params.keys, params.tiles = op.queries, op.keys, tiles
    for field, divisor in (("across", ceil_div(op.queries, _TILE)), ("heads", op.heads), ("group", op.group)):
        getattr(params, field)[:] = divisor, ceil_div(1 << 31, divisor)
    params.scale = math.log2(math.e) / op.divisor
    return params
