"""Quantises the full-size transformers' seeded matrices on the card, whenever they are needed.

Each encoder works row by row, and gives the values that its codes stand for beside the parts that a file would hold.
"""

import math
from functools import lru_cache

import numpy as np
import torch

from impasto.graph.encoding import WeightEncoding
from impasto.tensors.files.scaled import rotation
from impasto.tensors.stored import ResidentTensor

_LEAST_QUANTISED = 1 << 22  # elements; files spare the small layers at the network's ends too
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _bytes(*fields):
    return torch.cat([field.contiguous().view(torch.uint8).flatten(1) for field in fields], 1)


def _q8_0(matrix):
    blocks = matrix.view(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    codes = (blocks / scales).round().clamp(-127, 127)
    return codes * scales, {"codes": _bytes(scales, codes.char())}


def _q4_k(matrix):
    runs = matrix.view(-1, 8, 32)
    lows = -runs.amin(2).clamp(max=0)
    steps = (runs.amax(2) + lows) / 15
    step_unit, low_unit = ((each.amax(1, keepdim=True) / 63).half() for each in (steps, lows))
    steps, lows = (steps / step_unit).round().clamp(1, 63), (lows / low_unit).round().clamp(0, 63)
    step, low = (steps * step_unit)[..., None], (lows * low_unit)[..., None]
    codes = ((runs + low) / step).round().clamp(0, 15)
    (s, t), (m, n), nibbles = steps.byte().chunk(2, 1), lows.byte().chunk(2, 1), codes.byte()
    small = s | t >> 4 << 6, m | n >> 4 << 6, t & 15 | n << 4
    return codes * step - low, {"codes": _bytes(step_unit, low_unit, *small, nibbles[:, ::2] | nibbles[:, 1::2] << 4)}


def _nvfp4(matrix):
    groups, table = matrix.view(-1, 16), matrix.new_tensor(_E2M1)
    whole = matrix.new_tensor(8 / math.sqrt(matrix.shape[1]) / (6 * 448))  # no weight is 8 deviations out
    scales = (groups.abs().amax(1, keepdim=True) / 6 / whole).to(torch.float8_e4m3fn)
    sizes = torch.bucketize(groups.abs() / (scales.float() * whole), (table[1:] + table[:-1]) / 2)
    codes = sizes.byte() | (groups < 0).byte() << 3
    parts = {"codes": codes[:, ::2] | codes[:, 1::2] << 4, "groups": _bytes(scales)}
    return table[sizes].copysign(groups) * scales.float() * whole, parts | {"row_scales": whole.repeat(len(matrix))}


def _fp8(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 448
    codes = (matrix / scales).to(torch.float8_e4m3fn)
    return codes.float() * scales, {"codes": _bytes(codes), "row_scales": scales}


def _convrot256(matrix):
    turn = torch.tensor(rotation(256), device=matrix.device)
    turned = (matrix.view(-1, 256) @ turn).view(matrix.shape)
    scales = turned.abs().amax(1, keepdim=True) / 127
    codes = (turned / scales).round()
    values = (codes.view(-1, 256) @ turn).view(matrix.shape) * scales
    return values, {
        "codes": _bytes(codes.char()),
        "row_scales": scales,
    }


ENCODERS = {"q4_k": _q4_k, "q8_0": _q8_0, "nvfp4": _nvfp4, "fp8": _fp8, "convrot256": _convrot256}


@lru_cache(1)
def quantise(drawn, codes):
    return ENCODERS[codes](drawn.resident.float())


class _DrawnPart(ResidentTensor):
    read_into = None

    def __init__(self, drawn, codes, name, length, dtype):
        self.shape, self.dtype, self.source = (length,), np.dtype(dtype), (drawn, codes, name)

    @property
    def resident(self):
        drawn, codes, name = self.source
        return quantise(drawn, codes)[1][name].flatten()


class DrawnCodes(ResidentTensor):
    """A drawn matrix in an encoding. `resident` has its exact values."""

    dtype, encoding, is_coarse, read_into = np.dtype(np.float32), None, True, None

    def __init__(self, drawn, format_name):
        self.shape, self.drawn, self.encoding = drawn.shape, drawn, WeightEncoding.named(format_name)

    @property
    def resident(self):
        return quantise(self.drawn, self.encoding.codes)[0].view(self.shape)

    @property
    def encoded(self):
        parts = self.encoding.parts(self.shape[0], math.prod(self.shape))
        return {name: _DrawnPart(self.drawn, self.encoding.codes, name, *part) for name, part in parts.items()}


def in_format(tensors, format_name):
    """The tensors with their large matrices quantised."""
    large = {name for name, tensor in tensors.items() if math.prod(tensor.shape) >= _LEAST_QUANTISED}
    return {name: DrawnCodes(tensor, format_name) if name in large else tensor for name, tensor in tensors.items()}


def with_format(module, format_name):
    """Gives a module that draws its large matrices at each use the values of `in_format`."""
    for layer in module.modules():
        if hasattr(layer, "tensor"):
            layer.tensor = DrawnCodes(layer.tensor, format_name)
    return module


def file_bytes(tensors):
    """What a file of these tensors would hold. One scale serves a whole NVFP4 matrix."""
    parts = [part for tensor in tensors.values() for part in (tensor.encoded.values() if tensor.encoding else [tensor])]
    stored = (part for part in parts if getattr(part, "source", ())[1:] != ("nvfp4", "row_scales"))
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in stored)
