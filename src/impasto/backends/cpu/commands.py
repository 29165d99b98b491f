"""The command list as plain data. native/src/runtime/commands.h gives its format, and ops.h what the kernels compute.

Each struct here has the fields of its namesake in C++, in the order of native/src/runtime/fields.h.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

if TYPE_CHECKING:
    from impasto.backends.cpu._native import Activation, Blocks, ConvKernel, LinearKernel, Storage

MAGIC = int.from_bytes(b"IMPCMDS", "little")
VERSION = 1


class Operand(NamedTuple):
    """A place in one of the buffers that are given when the list is loaded."""

    buffer: int
    offset: int = 0

    def after(self, nbytes: int) -> Operand:
        return Operand(self.buffer, self.offset + nbytes)


UNUSED = Operand(-1)


class Input(NamedTuple):
    x: Operand
    tail: Operand
    affine: Operand
    images: int
    height: int
    width: int
    x_channels: int
    tail_channels: int
    silu: bool
    upsample: bool
    storage: Storage
    skip: int = 0


class Output(NamedTuple):
    out: Operand
    bias: Operand
    image_bias: Operand
    residual: Operand
    images: int
    height: int
    width: int
    channels: int
    image_bias_stride: int
    activation: Activation
    storage: Storage
    gate: Operand
    gate_stride: int


class PackedWeights(NamedTuple):
    data: Operand
    storage: Storage
    blocks: Blocks


class Rows(NamedTuple):
    data: Operand
    image_stride: int
    stride: int


class ScoreBias(NamedTuple):
    data: Operand
    images_per_table: int
    table_stride: int
    head_stride: int
    query_stride: int


class FillCommand(NamedTuple):
    segment: int


class AwaitCommand(NamedTuple):
    segment: int


class SpillCommand(NamedTuple):
    data: Operand
    nbytes: int
    position: int


class RestoreCommand(NamedTuple):
    data: Operand
    nbytes: int
    position: int


class LinearCommand(NamedTuple):
    input: Input
    weights: PackedWeights
    output: Output
    kernel: LinearKernel


class ConvCommand(NamedTuple):
    input: Input
    weights: PackedWeights
    output: Output
    stride: int
    pad: int
    kernel: ConvKernel


class PointwiseCommand(NamedTuple):
    x: Rows
    tail: Rows
    times: Rows
    scale: Rows
    shift: Rows
    y: Rows
    gate: Rows
    out: Rows
    affine: Operand
    slopes: Operand
    gain: Operand
    images: int
    height: int
    width: int
    channels: int
    x_width: int
    x_channels: int
    upsample: bool
    repeat: bool
    activation: Activation
    slope: float
    factor: float
    storage: Storage


class GroupStatsCommand(NamedTuple):
    input: Input
    image_bias: Operand
    image_bias_stride: int
    gain: Operand
    bias: Operand
    groups: int
    eps: float
    partials: Operand
    affine: Operand
    earlier: Operand = UNUSED
    running: bool = False


class NormCommand(NamedTuple):
    x: Rows
    scale: Rows
    shift: Rows
    gain: Operand
    bias: Operand
    out: Operand
    images: int
    tokens: int
    heads: int
    head_size: int
    rms: bool
    eps: float
    storage: Storage


class RopeCommand(NamedTuple):
    x: Rows
    rotations: Operand
    out: Operand
    images: int
    tables: int
    tokens: int
    heads: int
    head_size: int
    halves: bool
    storage: Storage


class AttentionCommand(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    out: Operand
    q_stride: int
    k_stride: int
    v_stride: int
    images: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    causal: bool
    divisor: float
    bias: ScoreBias
    storage: Storage


class QuantiseCommand(NamedTuple):
    packed: Operand
    out: Operand
    elements: int
    taps: int
    storage: Storage
    blocks: Blocks


class HadamardCommand(NamedTuple):
    x: Operand
    out: Operand
    runs: int
    size: int
    storage: Storage


class EmphasisCommand(NamedTuple):
    x: Operand
    out: Operand
    images: int
    pixels: int
    channels: int
    storage: Storage


# A command's number is its place here, as in the C++ variant.
Command = (
    FillCommand
    | AwaitCommand
    | SpillCommand
    | RestoreCommand
    | LinearCommand
    | ConvCommand
    | PointwiseCommand
    | GroupStatsCommand
    | NormCommand
    | RopeCommand
    | AttentionCommand
    | QuantiseCommand
    | HadamardCommand
    | EmphasisCommand
)
_NUMBERS = {kind: number for number, kind in enumerate(get_args(Command))}


def encode(commands: Iterable[Command], segments: int = 0, spill_bytes: int = 0) -> bytes:
    words = [MAGIC, VERSION, segments, spill_bytes]
    for command in commands:
        fields = list(_words(command))
        words += (_NUMBERS[type(command)], len(fields), *fields)
    return struct.pack(f"<{len(words)}q", *words)


def _words(fields: tuple[Any, ...]) -> Iterator[int]:
    """A field is known by its value's type, so one that is declared a float has to be given as one."""
    for field in fields:
        if isinstance(field, tuple):
            yield from _words(field)
        elif isinstance(field, float):
            yield from struct.unpack("<q", struct.pack("<d", field))
        else:
            yield field.value if isinstance(field, Enum) else field
