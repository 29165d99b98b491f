"""native/src/bindings.cpp. The structs are described in native/src/ops.h; a pointer is an address, or 0."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

SCRATCH_BYTES: int
STATS_SLICES: int
MAX_HEAD_SIZE: int
MAX_NORM_CHANNELS: int

class Storage(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2

class Blocks(Enum):
    none = 0
    q8_0 = 1
    q5_0 = 2
    q5_1 = 3
    q4_0 = 4
    q4_1 = 5

class Activation(Enum):
    none = 0
    geglu = 1
    silu = 2
    gelu = 3
    quick_gelu = 4
    gelu_tanh = 5
    tanh = 6

class ConvKernel(Enum):
    direct = 0
    im2col = 1
    winograd2 = 2
    winograd4 = 3
    winograd6 = 4

class Input:
    def __init__(
        self,
        x: int,
        tail: int,
        affine: int,
        images: int,
        height: int,
        width: int,
        x_channels: int,
        tail_channels: int,
        silu: bool,
        upsample: bool,
        storage: Storage,
    ) -> None: ...

class Output:
    def __init__(
        self,
        out: int,
        bias: int,
        image_bias: int,
        residual: int,
        images: int,
        height: int,
        width: int,
        channels: int,
        image_bias_stride: int,
        activation: Activation,
        storage: Storage,
        gate: int,
        gate_stride: int,
    ) -> None: ...

class PackedWeights:
    def __init__(self, data: int, storage: Storage, blocks: Blocks = ...) -> None: ...

class Quantise:
    def __init__(self, packed: int, out: int, elements: int, taps: int, storage: Storage, blocks: Blocks) -> None: ...

class Linear:
    def __init__(self, input: Input, weights: PackedWeights, output: Output, strassen: bool) -> None: ...

class Conv:
    def __init__(
        self, input: Input, weights: PackedWeights, output: Output, stride: int, pad: int, kernel: ConvKernel
    ) -> None: ...

class Rows:
    def __init__(self, data: int, image_stride: int, stride: int) -> None: ...

class Pointwise:
    def __init__(
        self,
        x: Rows,
        tail: Rows,
        times: Rows,
        scale: Rows,
        shift: Rows,
        y: Rows,
        gate: Rows,
        out: Rows,
        affine: int,
        slopes: int,
        gain: int,
        images: int,
        height: int,
        width: int,
        channels: int,
        x_width: int,
        x_channels: int,
        upsample: bool,
        repeat: bool,
        activation: Activation,
        slope: float,
        factor: float,
        storage: Storage,
    ) -> None: ...

class GroupStats:
    def __init__(
        self,
        input: Input,
        image_bias: int,
        image_bias_stride: int,
        gain: int,
        bias: int,
        groups: int,
        eps: float,
        partials: int,
        affine: int,
    ) -> None: ...

class Norm:
    def __init__(
        self,
        x: Rows,
        scale: Rows,
        shift: Rows,
        gain: int,
        bias: int,
        out: int,
        images: int,
        tokens: int,
        heads: int,
        head_size: int,
        rms: bool,
        eps: float,
        storage: Storage,
    ) -> None: ...

class Rope:
    def __init__(
        self,
        x: Rows,
        rotations: int,
        out: int,
        images: int,
        tables: int,
        tokens: int,
        heads: int,
        head_size: int,
        halves: bool,
        storage: Storage,
    ) -> None: ...

class ScoreBias:
    def __init__(
        self, data: int, images_per_table: int, table_stride: int, head_stride: int, query_stride: int
    ) -> None: ...

class Attention:
    def __init__(
        self,
        q: int,
        k: int,
        v: int,
        out: int,
        q_stride: int,
        k_stride: int,
        v_stride: int,
        images: int,
        queries: int,
        keys: int,
        heads: int,
        key_heads: int,
        head_size: int,
        causal: bool,
        divisor: float,
        bias: ScoreBias,
        storage: Storage,
    ) -> None: ...

class Routine:
    def append(self, op: Linear | Conv | Pointwise | GroupStats | Norm | Rope | Attention | Quantise, /) -> None: ...

@dataclass(frozen=True)
class Isa:
    name: str
    supported: bool
    proven: bool
    panel_width: int

class WeightLayout:
    def __init__(
        self,
        outputs: int,
        inputs: int,
        taps: int,
        panel_width: int,
        storage: Storage,
        gated: bool,
        blocks: Blocks = ...,
    ) -> None: ...

class Device:
    def __init__(self, isa: Isa, threads: int, /) -> None: ...
    def run(self, routine: Routine, /) -> None: ...
    def pack_rows(self, layout: WeightLayout, rows: int, first: int, count: int, packed: int, /) -> None: ...

def instruction_sets() -> list[Isa]: ...
def packed_bytes(layout: WeightLayout, /) -> int: ...
def allocate(nbytes: int, /) -> NDArray[np.uint8]: ...
