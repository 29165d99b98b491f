"""Which kernels may run a convolution, and which is likely to be fastest."""

from impasto.backends.devices import ConvMode
from impasto.graph.ops import Conv

_WINOGRAD_SIDES = {"winograd2": 2, "winograd4": 4, "winograd6": 6}

# Fitted to AVX2 timings of the SD 1.5 UNet and VAE.
_FILTER_SQUARES = 5.5  # transforming the filters costs as much as multiplying this many more squares
_TRANSFORM_CHANNELS = 38  # transforming a square in or out, as much as multiplying it by this many more channels
_LARGER_SQUARES = 1.02  # per step in the side: fewer squares fit the scratch, and more spills from L1
_HOPELESS = 1.6  # times the best estimate: not worth timing


def conv_kernels(op: Conv, mode: ConvMode) -> list[str]:
    """The likeliest first. Winograd needs a stride of 1; where it is forced and cannot apply, direct stands in."""
    if mode in ("direct", "im2col"):
        return [mode]
    winograd = list(_WINOGRAD_SIDES) if op.stride == 1 else []
    if mode == "winograd":
        return sorted(winograd, key=lambda kernel: _cost(op, kernel)) or ["direct"]
    ranked = sorted([*winograd, "direct", "im2col"], key=lambda kernel: _cost(op, kernel))
    return [kernel for kernel in ranked if _cost(op, kernel) <= _HOPELESS * _cost(op, ranked[0])]


def _cost(op: Conv, kernel: str) -> float:
    """Time per pair of channels, in multiplications."""
    if kernel not in _WINOGRAD_SIDES:
        return 9 * (op.out.rows + _FILTER_SQUARES)
    side = _WINOGRAD_SIDES[kernel]
    images, height, width, _ = op.out.shape
    squares = images * -(-height // side) * -(-width // side)
    points = side + 1 if op.upsample and height % 2 == width % 2 == 0 else side + 2
    transforms = sum(_TRANSFORM_CHANNELS / max(channels, 16) for channels in op.weight.shape[:2])  # 16: the padding
    return points**2 * (squares + _FILTER_SQUARES) * (1 + transforms) * _LARGER_SQUARES**side
