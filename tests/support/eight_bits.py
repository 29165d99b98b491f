"""The yardstick for 8-bit modes: plain torch, with a scale for each token and each output channel."""

import torch


def rounded_rows(matrix, kind="int8"):
    scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (127 if kind == "int8" else 448)
    scaled = matrix / scales
    return (scaled.round() if kind == "int8" else scaled.to(torch.float8_e4m3fn).to(matrix.dtype)) * scales


def torch_rounded(x, weight, bias=None, kind="int8"):
    return torch.nn.functional.linear(rounded_rows(x, kind), rounded_rows(weight, kind), bias)


def torch_rounded_attention(q, k, v, *, fp8=True):
    """Of [..., tokens, channels]: q and k in int8, and with `fp8` the shares and each channel of v in e4m3."""
    shares = (rounded_rows(q) @ rounded_rows(k).mT / q.shape[-1] ** 0.5).softmax(-1)
    return rounded_rows(shares, "fp8") @ rounded_rows(v.mT, "fp8").mT if fp8 else shares @ v
