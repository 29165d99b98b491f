"""The yardstick for 8-bit modes: plain torch, with a scale for each token and each output channel."""

import torch


def rounded_rows(matrix):
    scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (matrix / scales).round() * scales


def torch_int8(x, weight, bias=None):
    return torch.nn.functional.linear(rounded_rows(x), rounded_rows(weight), bias)
