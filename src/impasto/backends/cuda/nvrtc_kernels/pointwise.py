"""The ops that only move and add values, and the last pass of every other, as one kernel."""

import ctypes
from collections.abc import Iterator
from ctypes import c_float, c_uint32, c_void_p

import torch

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.nvrtc_kernels.sources import THREADS, Joined, address, lanes, module
from impasto.graph import ops
from impasto.graph.values import ceil_div

_ACTIVATIONS = (None, "silu", "gelu", "quick_gelu", "geglu")


class _Params(ctypes.Structure):
    _fields_ = (
        ("source", Joined),
        *((name, c_void_p) for name in ("bias", "image_bias", "y", "affine", "gain", "out")),
        *((name, c_uint32) for name in ("rows", "pixels", "channels", "bias_stride", "activation", "gate_block")),
        ("folded_width", c_uint32),
        ("factor", c_float),
    )


def pointwise(
    site: Site[ops.Op],
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    tail: torch.Tensor | None = None,
    activation: ops.Activation | None = None,
    gate_block: int = 0,
    folded: bool = False,
    factor: float = 1.0,
    **terms: torch.Tensor | None,
) -> Launch:
    """As pointwise.cu has it. `terms` are its other pointers, and `out` is [images, ..., channels]."""
    rows, channels, run, image_bias = out.shape[:-1].numel(), out.shape[-1], lanes(site.op), terms.get("image_bias")
    params = _Params(
        source=Joined.of(x, tail),
        out=out.data_ptr(),
        rows=rows,
        pixels=rows // len(out),
        channels=channels,
        bias_stride=0 if image_bias is None else image_bias.stride(0),
        activation=_ACTIVATIONS.index(activation),
        gate_block=gate_block or channels,
        folded_width=out.shape[-2] if folded else 0,
        factor=factor,
        **{name: address(tensor) for name, tensor in terms.items()},
    )
    code = module(site.card, "pointwise.cu", "pointwise", _Params, out.dtype, run)
    return ModuleLaunch(site.card, code, lambda: params, (ceil_div(rows * channels // run, THREADS),))


def kernels(op: ops.Op) -> list[Kernel]:
    fits = isinstance(op, ops.Activate | ops.Add | ops.AddScaled | ops.AddImageBias | ops.Concat)
    return [Kernel("nvrtc", _launches)] if fits else []


def _launches(site: Site[ops.Op]) -> Iterator[Launch]:
    op = site.op
    yield pointwise(
        site,
        site["x"],
        site["out"],
        tail=site.get("tail"),
        activation=op.activation if isinstance(op, ops.Activate) else None,
        factor=op.scale if isinstance(op, ops.AddScaled) else 1,
        y=site.get("y"),
        gain=site.get("gain"),
        image_bias=site.get("image_bias"),
    )
