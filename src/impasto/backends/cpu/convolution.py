"""Which kernels may run a convolution, and which is likely to be fastest."""

from impasto.backends.devices import ConvMode
from impasto.graph.ops import Conv

_WINOGRAD_SIDES = {"winograd2": 2, "winograd4": 4, "winograd6": 6}


def conv_kernels(op: Conv, mode: ConvMode) -> list[str]:
    """The likeliest first. Winograd needs a stride of 1; where it is forced and cannot apply, direct stands in."""
    if mode in ("direct", "im2col"):
        return [mode]
    winograd = list(_WINOGRAD_SIDES) if op.stride == 1 else []
    if mode == "winograd":
        return sorted(winograd, key=lambda kernel: _cost(op, kernel)) or ["direct"]
    return sorted([*winograd, "direct", "im2col"], key=lambda kernel: _cost(op, kernel))


def _cost(op: Conv, kernel: str) -> float:
    """Time per pair of channels, in multiplications."""
    if kernel not in _WINOGRAD_SIDES:
        return 9 * op.out.rows
    side = _WINOGRAD_SIDES[kernel]
    images, height, width, _ = op.out.shape
    squares = images * -(-height // side) * -(-width // side)
    return (side + 2 - op.upsample) ** 2 * (squares + 4) * (1.1 if side == 6 else 1)
