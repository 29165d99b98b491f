"""The Pointwise op, and the last pass of every other, as one kernel."""

import ctypes
from collections.abc import Iterator
from ctypes import c_float, c_uint32, c_void_p

import torch

from impasto.backends.cuda.kernel import Kernel, Launch, Site, row_stride
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.nvrtc_kernels.sources import THREADS, Joined, address, lanes, module
from impasto.graph import ops
from impasto.graph.activations import CODES, Activation
from impasto.graph.values import ceil_div

_STRIDED = ("times", "image_bias", "y")


class _Params(ctypes.Structure):
    _fields_ = (
        ("source", Joined),
        *((name, c_void_p) for name in ("bias", *_STRIDED, "affine", "gain", "out")),
        *((f"{name}_stride", c_uint32) for name in _STRIDED),
        *((name, c_uint32) for name in ("rows", "pixels", "channels", "activation", "gate_block")),
        ("folded_width", c_uint32),
        ("factor", c_float),
    )


def pointwise(
    site: Site[ops.Op],
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    tail: torch.Tensor | None = None,
    activation: Activation | None = None,
    gate_block: int = 0,
    folded: bool = False,
    factor: float = 1.0,
    **terms: torch.Tensor | None,
) -> Launch:
    """As pointwise.cu has it. `terms` are its other pointers, and `out` is [images, ..., channels]."""
    rows, channels, run = out.shape[:-1].numel(), out.shape[-1], lanes(site.op)
    params = _Params(
        source=Joined.of(x, tail),
        out=out.data_ptr(),
        rows=rows,
        pixels=rows // len(out),
        channels=channels,
        activation=CODES[activation],
        gate_block=gate_block or channels,
        folded_width=out.shape[-2] if folded else 0,
        factor=factor,
        **{name: address(tensor) for name, tensor in terms.items()},
        **{f"{name}_stride": row_stride(terms.get(name)) for name in _STRIDED},
    )
    code = module(site.card, "pointwise.cu", "pointwise", _Params, out.dtype, run)
    return ModuleLaunch(site.card, code, lambda: params, (ceil_div(rows * channels // run, THREADS),))


def _launches(site: Site[ops.Pointwise]) -> Iterator[Launch]:
    yield pointwise(
        site,
        site["x"],
        site["out"],
        tail=site.get("tail"),
        activation=site.op.activation,
        factor=site.op.factor,
        times=site.get("times"),
        image_bias=site.get("shift"),
        y=site.get("y"),
        gain=site.get("gain"),
    )


KERNEL = Kernel("nvrtc", _launches)
