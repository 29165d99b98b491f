"""Builds and launches attention.cu, narrow_attention.cu, wide_attention.cu and persistent_attention.cu."""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from impasto.backends.cuda import driver
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper.schedule import PAIR, Schedule, ScheduleParams
from impasto.backends.cuda.hopper.sources import assemble, wgmma
from impasto.backends.cuda.kernel import DTYPES, Kernel, Launch, Site, heads_are_aligned
from impasto.backends.cuda.modules import Module, ModuleLaunch
from impasto.graph.ops import Attention
from impasto.graph.values import Precision, ceil_div

_PROMPT_BLOCK = 80  # one chunk's 77 keys


class AttentionParams(ctypes.Structure):
    _fields_ = (
        *((name, driver.TensorMap) for name in ("q", "k", "v", "out")),
        *((name, ctypes.c_int) for name in ("queries", "keys", "heads", "whole")),
        ("scale", ctypes.c_float),
        ("schedule", ScheduleParams),
    )


@dataclass(frozen=True)
class Blocking:
    groups: int
    keys: int
    stages: int
    resident: int
    cluster: int = 1  # blocks that share a head's columns
    halves: bool = False  # whether the last round's blocks are halved
    guesses: bool = True  # whether the first block's maximum is kept while it serves

    def tiles(self, op: Attention) -> int:
        return op.q.images * op.heads * ceil_div(op.queries, 64 * self.groups)

    def halved_tiles(self, op: Attention, card: Card) -> int:
        at_once = self.resident * card.processors
        last = self.tiles(op) % at_once
        return last if self.halves and 2 * last <= at_once else 0


WIDE_HEAD, WIDE = 512, Blocking(2, 64, 2, 1, cluster=2)
NARROW_HEAD, LARGEST = 40, Blocking(4, 128, 6, 1)  # in float16 these two have a kernel of their own
TRANSFORMER_HEAD, PERSISTENT = 128, Blocking(2, 128, 5, 1)


def kernels(op: Attention, precision: Precision, card: Card) -> list[Kernel]:
    if precision == "f32" or op.causal or 192 < op.head_size != WIDE_HEAD or not heads_are_aligned(op):
        return []
    if op.head_size == TRANSFORMER_HEAD:  # the default is the same at every length, so a new prompt needs no new code
        schedule = Schedule.of(op, card, PERSISTENT.keys)
        return [Kernel("wgmma persistent", partial(_persistent_launches, schedule), schedule.scratch_bytes)]
    if op.group > 1:
        return []
    if op.head_size == WIDE_HEAD:
        found = [WIDE]
    elif op.cross:
        stages = 1 if op.keys <= _PROMPT_BLOCK else 2
        at_once = 6 if stages == 1 and op.head_size <= 64 else 4 if op.head_size <= 80 else 2  # warpgroups
        found = [Blocking(groups, _PROMPT_BLOCK, stages, at_once // groups, guesses=False) for groups in (2, 1)]
    elif op.head_size <= 64:
        found = [Blocking(2, 128, 3, 2), LARGEST, Blocking(1, 128, 2, 3)]
        if (halving := replace(found[0], halves=True)).halved_tiles(op, card):
            found.insert(0, halving)
    else:
        found = [Blocking(2, 128 if op.head_size <= 128 else 64, 3, 1), Blocking(1, 64, 3, 1)]

    def rounds(blocking: Blocking) -> float:
        """The busiest processor's queries, dearer where few warpgroups share the keys. Unaligned heads load slowest."""
        loading = 0 if op.cross and op.head_size % 64 == 0 else 0.8 if op.head_size % 64 else 0.6
        pace = 0.85 if _is_narrow(blocking, op.head_size, DTYPES[precision]) else 1
        return ceil_div(blocking.tiles(op), card.processors) * (blocking.groups + loading) * pace

    found.sort(key=rounds)
    return [Kernel(f"wgmma {64 * b.groups}x{b.keys}{' halved' * b.halves}", partial(_launches, b)) for b in found]


def _scoring(keys: int, dtype: torch.dtype, *, from_registers: bool) -> str:
    first = wgmma("first_scores", keys, dtype, adds=False, from_registers=from_registers)
    return first + wgmma("more_scores", keys, dtype, from_registers=from_registers)


def _is_narrow(blocking: Blocking, head: int, dtype: torch.dtype) -> bool:
    return (blocking, head, dtype) == (LARGEST, NARROW_HEAD, torch.float16)


@cache
def module(blocking: Blocking, head: int, dtype: torch.dtype) -> Module:
    groups, keys, stages, head = blocking.groups, blocking.keys, blocking.stages, head // blocking.cluster
    settings = {"HEAD": head, "BN": keys, "GROUPS": groups, "RESIDENT": blocking.resident, "STAGES": stages}
    settings |= {"HALVES": blocking.halves, "GUESSES": blocking.guesses}
    narrow, wide = _is_narrow(blocking, head, dtype), blocking.cluster > 1
    instructions = wgmma("mix_values", head + 8 * narrow, dtype, from_registers=True, transposed=True)
    for width in (keys, keys // 2)[: 1 + blocking.halves]:
        instructions += _scoring(width, dtype, from_registers=narrow)
    names = [
        "schedule.cuh",
        "softmax.cuh",
        "wide_attention.cu" if wide else "narrow_attention.cu" if narrow else "attention.cu",
    ]
    source = assemble(settings | {"BF16": dtype == torch.bfloat16}, instructions, names, AttentionParams)
    shared = ceil_div(head, 64) * 128 * (64 * groups + 2 * stages * keys) + 16 * stages
    inboxes = 64 * groups * keys * 4 + 256  # with their barriers
    return Module("attention", source, 128 * (groups + wide), shared + inboxes * wide)


def _launches(blocking: Blocking, site: Site[Attention]) -> Iterator[Launch]:
    op, code = site.op, module(blocking, site.op.head_size, site.dtype)
    grid: tuple[int, ...] = (blocking.tiles(op) + blocking.halved_tiles(op, site.card),)
    if blocking.cluster > 1:
        grid = (ceil_div(op.queries, 64 * blocking.groups) * blocking.cluster, op.heads, op.q.images)
    params = partial(_params, blocking, site, blocking.tiles(op) - blocking.halved_tiles(op, site.card))
    yield ModuleLaunch(site.card, code, params, grid, blocking.cluster)


@cache
def persistent_module(dtype: torch.dtype) -> Module:
    head, groups, keys, stages = TRANSFORMER_HEAD, PERSISTENT.groups, PERSISTENT.keys, PERSISTENT.stages
    settings = {"HEAD": head, "BN": keys, "GROUPS": groups, "STAGES": stages}
    instructions = wgmma("mix_values", head, dtype, from_registers=True, transposed=True)
    instructions += _scoring(keys, dtype, from_registers=True)
    names = ["schedule.cuh", "softmax.cuh", "persistent_attention.cu"]
    source = assemble(settings | {"BF16": dtype == torch.bfloat16}, instructions, names, AttentionParams)
    return Module("attention", source, 384, 2 * head * (2 * 64 * groups + stages * keys) + 16 * (stages + 1))


def _persistent_launches(schedule: Schedule, site: Site[Attention]) -> Iterator[Launch]:
    def params() -> AttentionParams:
        made = _params(PERSISTENT, site)
        made.schedule = schedule.params(site.scratch.data_ptr())
        return made

    yield ModuleLaunch(site.card, persistent_module(site.dtype), params, schedule.grid, PAIR)


def _params(blocking: Blocking, site: Site[Attention], whole: int = 0) -> AttentionParams:
    op, params = site.op, driver.aligned_structure(AttentionParams)
    for field, rows in (("q", 64 * blocking.groups), ("k", blocking.keys), ("v", blocking.keys), ("out", 16)):
        tokens, stride = op.keys if field in ("k", "v") else op.queries, getattr(op, field).stride
        heads = 1 if field in ("k", "v") else op.heads
        size = getattr(op, field).channels // heads
        by_head = site[field].as_strided((op.q.images, tokens, heads, size), (tokens * stride, stride, size, 1))
        driver.map_boxes(getattr(params, field), by_head, 1, rows, 1)
    params.queries, params.keys, params.scale = op.queries, op.keys, math.log2(math.e) / op.divisor
    params.heads, params.whole = op.heads, whole
    return params
