"""Rounding rows to 8 bits with torch: for weights as they are packed, and for activations as the last resort."""

import torch

from impasto.backends.cuda.kernel import LARGEST

LEAST_SCALE = 1e-30  # for a row of zeros


def rotated(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Each run of `size` elements times ConvRot's matrix, in float32. That is a Kronecker power of a 4x4 one."""
    values, inner = rows.float(), 1
    while inner < size:
        fours = values.unflatten(-1, (-1, 4, inner))
        values, inner = (0.5 * fours.sum(-2, keepdim=True) - fours.flip(-2)).flatten(-3), 4 * inner
    return values


def rounded(
    rows: torch.Tensor, dtype: torch.dtype, hadamard: int = 0, noise: torch.Generator | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in an 8-bit type, and a column of their scales.

    With `noise`, each value goes up or down with the odds that make it right on average.
    """
    values = rotated(rows, hadamard)
    scales = (values.abs().amax(-1, keepdim=True) / LARGEST[dtype]).clamp(min=LEAST_SCALE)
    values = values / scales
    if noise:
        steps = values.abs().log2().floor().clamp(min=-6).exp2() / 8 if dtype.is_floating_point else 1
        values = (values / steps + torch.empty_like(values).uniform_(generator=noise)).floor() * steps
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return (values if dtype.is_floating_point else values.round()).to(dtype), scales
