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
    silu = 1
    gelu = 2
    quick_gelu = 3
    geglu = 4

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

class Copy:
    def __init__(self, input: Input, output: Output) -> None: ...

class Rectify:
    def __init__(
        self, x: int, slopes: int, out: int, rows: int, channels: int, slope: float, storage: Storage
    ) -> None: ...

class AddScaled:
    def __init__(
        self, x: int, y: int, gain: int, out: int, rows: int, channels: int, scale: float, storage: Storage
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

class LayerNorm:
    def __init__(
        self, x: int, gain: int, bias: int, out: int, rows: int, channels: int, eps: float, storage: Storage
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
        head_size: int,
        causal: bool,
        storage: Storage,
    ) -> None: ...

class Routine:
    def append(
        self, op: Linear | Conv | Copy | Rectify | AddScaled | GroupStats | LayerNorm | Attention | Quantise, /
    ) -> None: ...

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
