"""Seeded noise, drawn on the card. NumPy would take longer over a transformer's than its text encoder does."""

import ctypes
from collections.abc import Sequence

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.nvrtc_kernels.sources import THREADS, module
from impasto.graph.values import ceil_div

_unable: set[Card] = set()  # those for which NVRTC cannot compile, which may be newer than it is


class _NoiseParams(ctypes.Structure):
    _fields_ = (
        ("out", ctypes.c_void_p),
        ("seed", ctypes.c_uint64),
        ("draw", ctypes.c_uint32),
        ("count", ctypes.c_uint32),
    )


def philox_noise(card: Card, seeds: Sequence[int], draw: int, shape: Sequence[int]) -> torch.Tensor | None:
    """As `Backend.philox_noise`."""
    if not card.nvrtc or card in _unable:
        return None
    noise = torch.empty((len(seeds), *shape), dtype=torch.float32, device=card.device)
    try:
        for seed, image in zip(seeds, noise, strict=True):
            _fill(card, _NoiseParams(image.data_ptr(), seed, draw, image.numel()))
    except RuntimeError:
        _unable.add(card)
        return None
    return noise


def _fill(card: Card, params: _NoiseParams) -> None:
    code = module(card, "noise.cu", "philox_normal", _NoiseParams, torch.float32, 1)
    ModuleLaunch(card, code, lambda: params, (ceil_div(params.count, THREADS),))()
