"""native/src/bindings.cpp. commands.py has the lists that a device loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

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
    q2_k = 6
    q3_k = 7
    q4_k = 8
    q5_k = 9
    q6_k = 10
    int8 = 11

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
    int8 = 5

class LinearKernel(Enum):
    native = 0
    strassen = 1
    int8 = 2

class CommandError(ValueError): ...
class CommandList: ...

class Host(Protocol):
    """What carries out the commands that are not kernels."""

    def fill(self, segment: int, /) -> None: ...
    def wait(self, segment: int, /) -> object: ...
    def spill(self, data: memoryview, position: int, /) -> None: ...
    def restore(self, data: memoryview, position: int, /) -> None: ...

@dataclass(frozen=True)
class Isa:
    name: str
    supported: bool
    proven: bool
    has_int8: bool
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
    def load(self, data: bytes, buffers: Sequence[NDArray[np.uint8]], /) -> CommandList: ...
    def run(self, commands: CommandList, host: Host | None = None) -> None: ...
    def pack_rows(self, layout: WeightLayout, rows: int, first: int, count: int, packed: int, /) -> None: ...

def instruction_sets() -> list[Isa]: ...
def packed_bytes(layout: WeightLayout, /) -> int: ...
def allocate(nbytes: int, /) -> NDArray[np.uint8]: ...
