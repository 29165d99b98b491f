"""Builds and launches round_heads.cu and eight_bit_attention.cu."""

import ctypes
import math
from collections.abc import Iterator
from functools import cache, partial

import torch

from impasto.backends.cuda import driver
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper.schedule import PAIR, TILE, Schedule, ScheduleParams
from impasto.backends.cuda.hopper.sources import assemble, wgmma
from impasto.backends.cuda.kernel import FP8, Kernel, Launch, Site
from impasto.backends.cuda.modules import Module, ModuleLaunch
from impasto.graph.ops import Attention
from impasto.graph.values import aligned

_HEAD, _BLOCK = 128, 256  # channels and keys
_VALUE_ROWS = _HEAD + 8
_RECORD_BYTES = _BLOCK * (_HEAD + _VALUE_ROWS) + 128  # see rounded_heads.cuh
_STAGES = 3


class RoundedHeadsParams(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "records", "means")),
        *((f"{name}_stride", ctypes.c_int) for name in ("q", "k", "v", "out")),
        *((name, ctypes.c_int) for name in ("queries", "keys")),
        ("scale", ctypes.c_float),
        ("schedule", ScheduleParams),
    )


def kernels(op: Attention, card: Card) -> list[Kernel]:
    if op.head_size != _HEAD:
        return []
    heads, schedule = op.q.images * op.heads // op.group, Schedule.of(op, card, _BLOCK)
    scratch = aligned(heads * _HEAD * 4) + aligned(heads * schedule.blocks * _RECORD_BYTES) + schedule.scratch_bytes
    return [Kernel("wgmma int8 fp8", partial(_launches, schedule), scratch)]


@cache
def rounding_module(dtype: torch.dtype) -> Module:
    names = ["schedule.cuh", "rounded_heads.cuh", "round_heads.cu"]
    return Module("round_heads", assemble({"BF16": dtype == torch.bfloat16}, "", names, RoundedHeadsParams), 256, 0)


@cache
def attention_module(dtype: torch.dtype) -> Module:
    instructions = ""
    for name, adds in (("first", False), ("more", True)):
        instructions += wgmma(f"{name}_scores", _BLOCK // 2, torch.int8, adds=adds)
        instructions += wgmma(f"{name}_values", _VALUE_ROWS, FP8, adds=adds, from_registers=True)
    names = ["schedule.cuh", "rounded_heads.cuh", "eight_bit_attention.cu"]
    source = assemble({"STAGES": _STAGES, "BF16": dtype == torch.bfloat16}, instructions, names, RoundedHeadsParams)
    return Module("attention", source, 384, TILE * _HEAD + _STAGES * (_RECORD_BYTES + 16))


def _launches(schedule: Schedule, site: Site[Attention]) -> Iterator[Launch]:
    op, params = site.op, partial(_params, schedule, site)
    grid = (4 * op.heads // op.group, schedule.blocks, op.q.images)
    yield ModuleLaunch(site.card, rounding_module(site.dtype), params, grid)
    yield ModuleLaunch(site.card, attention_module(site.dtype), params, schedule.grid, PAIR)


def _params(schedule: Schedule, site: Site[Attention]) -> RoundedHeadsParams:
    op, params = site.op, driver.aligned_structure(RoundedHeadsParams)
    for field in ("q", "k", "v", "out"):
        setattr(params, field, site.address(field))
        setattr(params, f"{field}_stride", getattr(op, field).stride)
    heads = op.q.images * op.heads // op.group
    means, site = site.carve(torch.float32, heads, _HEAD)
    records, site = site.carve(torch.uint8, heads, schedule.blocks, _RECORD_BYTES)
    params.means, params.records = means.data_ptr(), records.data_ptr()
    params.queries, params.keys, params.scale = op.queries, op.keys, math.log2(math.e) / op.divisor
    params.schedule = schedule.params(site.scratch.data_ptr())
    return params
