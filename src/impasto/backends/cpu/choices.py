"""Which kernels may run a convolution or a linear layer, and which is likely to be fastest."""

from impasto.backends.base import ConvMode
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import Precision, ceil_div

_WINOGRAD_SIDES = {"winograd2": 2, "winograd4": 4, "winograd6": 6}

# Fitted to AVX2 timings of the SD 1.5 UNet and VAE.
_FILTER_SQUARES = 5.5  # transforming the filters costs as much as multiplying this many more squares
_TRANSFORM_CHANNELS = 38  # transforming a square in or out, as much as multiplying it by this many more channels
_LARGER_SQUARES = 1.02  # per step in the side: fewer squares fit the scratch, and more spills from L1
_HOPELESS = 1.6  # times the best estimate: not worth timing

# How much faster the plain kernels multiply in 16 bits; Winograd and Strassen stay in float32. The first is measured
# on Zen 5. The others are estimates: the instructions' peak rates are 16, 2 and 2 times float32's.
_SPEEDUPS: dict[tuple[str, Precision], float] = {
    ("avx512_bf16", "bf16"): 1.9,
    ("amx", "bf16"): 6,
    ("neon_fp16", "f16"): 1.5,
    ("neon_bf16", "f16"): 1.5,
    ("neon_bf16", "bf16"): 1.5,
}
# The same for bytes. AVX2's and avx512_bf16's, with VNNI, are measured; the others are estimates.
_INT8_SPEEDUPS = {"avx2": 1.6, "avx512": 2, "avx512_bf16": 2.5, "amx": 4, "neon_fp16": 2.5, "neon_bf16": 3.5}
# A narrower layer is cheap and has few errors to average out, and its blocks are no finer than a scale for each token.
_INT8_INPUTS, _INT8_OUTPUTS = 128, 32
_AMX_ROWS = 16  # direct takes a register's rows from one line of the picture; im2col from any

_STRASSEN_ROWS, _STRASSEN_WEIGHTS = 128, 1 << 18  # the least at which its sums cost less than it saves


def linear_kernels(op: Linear, isa: str, precision: Precision) -> list[str]:
    if _suits_int8(op, precision):
        return ["int8"]
    large = op.out.rows >= _STRASSEN_ROWS and op.weight.size >= _STRASSEN_WEIGHTS
    return ["strassen", "native"] if large and (isa, precision) not in _SPEEDUPS else ["native"]


def conv_kernels(op: Conv, mode: ConvMode, isa: str, precision: Precision) -> list[str]:
    """The kernels for a convolution, likeliest first. Winograd needs a stride of 1; elsewhere direct stands in."""
    if mode in ("direct", "im2col"):
        return ["int8" if mode == "im2col" and _suits_int8(op, precision) else mode]
    costs = {kernel: _winograd_cost(op, side) for kernel, side in _WINOGRAD_SIDES.items() if op.stride == 1}
    if mode == "winograd":
        return sorted(costs, key=costs.__getitem__) or ["direct"]
    costs["direct"] = costs["im2col"] = 9 * (op.out.rows + _FILTER_SQUARES) / _SPEEDUPS.get((isa, precision), 1)
    if _suits_int8(op, precision):
        costs["int8"] = costs["im2col"] / _INT8_SPEEDUPS.get(isa, 1)
    if (isa, precision) == ("amx", "bf16"):
        width = op.out.shape[2]
        costs["direct"] *= ceil_div(width, _AMX_ROWS) * _AMX_ROWS / width
    ranked = sorted(costs, key=costs.__getitem__)
    return [kernel for kernel in ranked if costs[kernel] <= _HOPELESS * costs[ranked[0]]]


def _suits_int8(op: Conv | Linear, precision: Precision) -> bool:
    """Layers with one row for each image, such as modulations, stay in float32: their errors reach every token."""
    outputs, inputs = op.weight.shape[:2]
    return precision == "int8" and op.out.tokens > 1 and inputs >= _INT8_INPUTS and outputs >= _INT8_OUTPUTS


def _winograd_cost(op: Conv, side: int) -> float:
    """Time per pair of channels, in float32 multiplications."""
    images, height, width, _ = op.out.shape
    squares = images * ceil_div(height, side) * ceil_div(width, side)
    points = side + 1 if op.upsample and height % 2 == width % 2 == 0 else side + 2
    transforms = sum(_TRANSFORM_CHANNELS / max(channels, 16) for channels in op.weight.shape[:2])  # 16: the padding
    return points**2 * (squares + _FILTER_SQUARES) * (1 + transforms) * _LARGER_SQUARES**side
