"""Makes these kernels' sources, one for each type and width of run. Sizes and fusions are run-time arguments."""

import ctypes
from ctypes import c_uint32, c_void_p
from functools import cache

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import row_stride
from impasto.backends.cuda.modules import Module, join_source, read_source
from impasto.graph.activations import CODE_NAMES
from impasto.graph.ops import Op

THREADS = 256
ACROSS = 8


class Joined(ctypes.Structure):
    _fields_ = (
        ("x", c_void_p),
        ("tail", c_void_p),
        *((name, c_uint32) for name in ("split", "channels", "x_stride", "tail_stride")),
    )

    @staticmethod
    def of(x: torch.Tensor, tail: torch.Tensor | None) -> "Joined":
        channels = x.shape[-1] + (0 if tail is None else tail.shape[-1])
        return Joined(x.data_ptr(), address(tail), x.shape[-1], channels, row_stride(x), row_stride(tail))


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def lanes(op: Op) -> int:
    """How many channels a thread takes at once."""
    values = [value for field, value in {"out": op.out, **op.operands}.items() if field != "gain"]
    return 1 if any(n % 8 for value in values for n in (value.start, value.stride, value.channels)) else 8


@cache
def module(
    card: Card, file: str, function: str, params: type[ctypes.Structure], dtype: torch.dtype, run: int
) -> Module:
    types = {"F16": dtype == torch.float16, "BF16": dtype == torch.bfloat16}
    settings = {**types, **CODE_NAMES, "LANES": run, "THREADS": THREADS, "ACROSS": ACROSS}
    texts = (read_source(f"nvrtc_kernels/{name}") for name in ("half.cuh", "values.cuh", file))
    source = join_source(settings, texts, str(ctypes.sizeof(params)))
    return Module(function, source, THREADS, 0, card.architecture, overlaps=False)
