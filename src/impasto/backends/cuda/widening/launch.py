"""Builds and launches widen.cu."""

import ctypes
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.modules import Module, ModuleLaunch, join_source, read_source
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.graph.encoding import CODE_BLOCKS, NVFP4_CODES, TILE, WeightEncoding
from impasto.graph.values import ceil_div
from impasto.graph.weight import layout_name

_THREADS, _LANES = 256, 8
_POINTERS = ("codes", "groups", "row_scales", "up", "down", "owners")


class _WideningParams(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_POINTERS, "out")),
        *((name, ctypes.c_uint32) for name in ("rows", "inputs", "rank", "values")),
    )


def widen(
    card: Card, encoding: WeightEncoding, parts: Mapping[str, torch.Tensor], out: torch.Tensor, *, gated: bool = False
) -> ModuleLaunch:
    """Fills `out`, which is [rows, inputs] or [rows, 3, 3, inputs]. ConvRot's rows stay rotated."""
    rows, inputs = len(out), out[0].numel()
    params = _WideningParams(
        *(parts[name].data_ptr() if name in parts else 0 for name in _POINTERS),
        *(out.data_ptr(), rows, inputs, encoding.rank, rows // 2 * gated),
    )
    codes, taps = layout_name(encoding.codes), inputs // out.shape[-1] if encoding.flat else 1
    code = _module(card, codes, out.dtype, taps, flat=encoding.flat, lora=encoding.rank > 0)
    return ModuleLaunch(card, code, lambda: params, (ceil_div(inputs, 32 * _LANES), ceil_div(rows, TILE)))


@cache
def _module(card: Card, codes: str, dtype: torch.dtype, taps: int, *, flat: bool, lora: bool) -> Module:
    settings = {"F16": dtype == torch.float16, "BF16": dtype == torch.bfloat16, "THREADS": _THREADS, "LANES": _LANES}
    settings |= {"BLOCK_INPUTS": CODE_BLOCKS[codes][0], "BLOCK_BYTES": CODE_BLOCKS[codes][1]}
    settings |= {
        "HAS_GROUPS": codes in NVFP4_CODES,
        "HAS_ROW_SCALES": "row_scales" in WeightEncoding(codes).parts(0, 0),
    }
    settings |= {"FLAT": flat, "TAPS": taps, "LORA": lora, "TILE": TILE, "GATE_BLOCK": GATE_BLOCK}
    texts = (
        f"#define DECODE {codes}",
        *(read_source(f"nvrtc_kernels/{name}") for name in ("half.cuh", "values.cuh")),
        f"__device__ const unsigned long long GRID[] = {{{', '.join(map(hex, _grid(codes)))}}};",
        *(read_source(f"widening/{name}") for name in ("decoders.cuh", "widen.cu")),
    )
    source = join_source(settings, texts, str(ctypes.sizeof(_WideningParams)))
    return Module("widen_codes", source, _THREADS, 0, card.architecture)


def _grid(codes: str) -> list[int]:
    """An I-quant's table, from the gguf package: each entry's values as the bytes of one number."""
    if not codes.startswith(("iq1", "iq2", "iq3")):
        return [0]
    import gguf.quants

    kind = getattr(gguf.quants, codes.upper())
    kind.init_grid()
    entries = (kind.grid.reshape(kind.grid_shape) + codes.startswith("iq1")).astype(np.uint8)
    return [int.from_bytes(entry.tobytes(), "little") for entry in entries]
