"""Which fusions a card takes, which kernels can run an op, and which of them is the default."""

from dataclasses import replace
from functools import partial

from impasto.backends.cuda import portable
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper import attention as wgmma_attention
from impasto.backends.cuda.hopper import eight_bit_attention as wgmma_eight_bits
from impasto.backends.cuda.hopper import product as wgmma
from impasto.backends.cuda.hopper.tiling import fits_halo
from impasto.backends.cuda.kernel import Kernel, heads_are_aligned
from impasto.backends.cuda.library import cublas, cudnn_graphs, torch_ops
from impasto.backends.cuda.nvrtc_kernels import norms, pointwise, products
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.backends.cuda.product import Product
from impasto.backends.cuda.spares import with_spares
from impasto.backends.cuda.token_runs import by_run, has_runs, one_run
from impasto.backends.cuda.unfuse import completed
from impasto.graph import ops
from impasto.graph.coverage import Coverage
from impasto.graph.values import MOMENT_RUN, Precision, ceil_div

_LEAST_CARRIED_PIXELS = 1024  # below this one program holds a whole group, and reads it once anyway
_MOST_PROMPT_TOKENS = 512
_MOST_SHORT_KEYS = 1024  # up to here Triton's attention starts and ends sooner than cuDNN's


# What each source of kernels implements. For products that includes what `completed` adds around them.
_CONV = "stride pad tail affine silu upsample residual moments"
_LINEAR = "bias norm_gain norm_bias norm_eps tail affine silu residual moments q_gain k_gain head_eps rotations"
_LINEAR += " key_channels gain_offset"
_BYTES = "fp8 int8 hadamard"
_TRITON = Coverage(
    "Triton",
    {
        ops.Conv: f"{_CONV} image_bias",
        ops.Linear: f"{_LINEAR} activation glu gate {_BYTES}",
        ops.Quantise: f"tail moments {_BYTES}",
        ops.HadamardTransform: "moments",
        ops.GroupNorm: "tail image_bias silu moments",
        ops.GroupStats: "tail image_bias moments",
        ops.Norm: f"heads rms gain bias scale shift gate residual moments {_BYTES} next_gain next_scale next_out",
        ops.Rope: "halves moments",
        ops.Attention: "causal key_heads scale bias cross moments",
        ops.Pointwise: "tail upsample repeat activation slope slopes times scale shift y gate factor gain moments",
        ops.CopyTokens: "more first moments",
    },
)
_HOPPER = Coverage(
    "Hopper",
    {
        ops.Conv: f"{_CONV} image_bias",
        ops.Linear: f"{_LINEAR} activation glu gate {_BYTES}",
        ops.Attention: "key_heads scale cross moments",
    },
)
_LIBRARIES = Coverage("cuBLAS and cuDNN", {ops.Conv: _CONV, ops.Linear: _LINEAR, ops.Attention: "scale cross moments"})
_CUDNN = Coverage("cuDNN", {ops.Attention: "key_heads scale cross moments"})
_EIGHT_BIT = Coverage("8-bit attention", {ops.Attention: "key_heads scale eight_bit"})
_NVRTC = Coverage(
    "NVRTC",
    {
        ops.Conv: f"{_CONV} image_bias",
        ops.Linear: f"{_LINEAR} activation",
        ops.GroupNorm: "tail image_bias silu",
        ops.Norm: "gain bias",
        ops.Pointwise: "tail activation times shift y factor gain",
    },
)


def accepts(op: ops.Op, precision: Precision, card: Card) -> bool:
    if not torch_ops.COVERAGE.covers(op):
        return False
    if torch_ops.is_band(op):
        return not isinstance(op, ops.Conv) or accepts(replace(op, band=False, affine=None), precision, card)
    if isinstance(op, ops.GroupOp):
        able = card.triton or isinstance(op, ops.GroupNorm)
        return able and (not op.x.moments or op.out.channels % (2 * op.groups) == 0)
    if isinstance(op, ops.Attention) and op.eight_bit:
        return bool(_eight_bit_attention(op, precision, card))
    if len(op.results) > 1:
        return card.triton
    if not isinstance(op, ops.Conv | ops.Linear):
        return not op.out.is_rounded or op.out.dtype in card.byte_types
    if has_runs(op):
        whole_only = op.tail or op.affine or op.norm_gain or op.out.moments or (op.lead and op.residual)
        return card.triton and not whole_only and accepts(one_run(op), precision, card)
    ours = card.hopper and _HOPPER.covers(op) and wgmma.supports(op, precision)
    if op.affine and not (_suits_halo(op, card) if ours else portable.is_thin(op, precision, card)):
        return False
    if op.out.moments and not (_can_carry(op) and (ours or portable.takes_moments(op, precision, card))):
        return False
    if isinstance(op, ops.Linear):
        return _accepts_linear(op, precision, card, ours=ours)
    doubled = op.out.rows == 4 * op.x.rows and not (op.residual or op.image_bias)
    return (doubled or not op.upsample) and (ours or not op.image_bias)


def _accepts_linear(op: ops.Linear, precision: Precision, card: Card, *, ours: bool) -> bool:
    if (op.glu or op.rotations) and (not card.triton or op.norm_gain or op.out.moments):
        return False
    if op.rotations and (op.activation or op.gate or op.residual):
        return False
    if op.gate and (not card.triton or op.activation or op.norm_gain):
        return False
    if op.byte_type and (op.byte_type not in card.byte_types or precision == "f32" or op.x.channels % 16):
        return False
    folds = portable.folds_norm(op, precision, card)
    if op.norm_gain and (not (ours or op.byte_type or folds) or op.tail or op.residual or op.out.moments):
        return False
    return not (op.activation and op.residual) and (not op.halves_channels or op.out.channels % GATE_BLOCK == 0)


def _suits_halo(op: ops.Conv | ops.Linear, card: Card) -> bool:
    """The halo kernel cannot split its depth, so it needs nearly a tile per processor."""
    product = Product.of(op)
    tiles = product.rows // 128 * ceil_div(product.columns, 160)
    return fits_halo(product) and product.side == 3 and tiles >= 0.9 * card.processors


def _can_carry(op: ops.Conv | ops.Linear) -> bool:
    if isinstance(op, ops.Linear) and (op.activation or op.norm_gain):
        return False
    if op.out.moments == "row":
        return isinstance(op, ops.Linear)
    pixels = op.out.rows // op.out.images
    tiled = pixels // 4 if isinstance(op, ops.Conv) and op.upsample else pixels
    return pixels >= _LEAST_CARRIED_PIXELS and tiled % (2 * MOMENT_RUN) == 0


def candidates(op: ops.Op, precision: Precision, card: Card) -> list[Kernel]:
    """The kernels that can run an op, the default first. All that any kernel covers, torch's do too."""
    torch_ops.COVERAGE.require(op)
    if has_runs(op):
        return list(map(by_run, candidates(one_run(op), precision, card)))
    if isinstance(op, ops.Conv | ops.Linear):
        return _products(op, precision, card) or [last_resort(op, precision)]
    if isinstance(op, ops.Attention) and op.eight_bit:
        return _eight_bit_attention(op, precision, card) or [last_resort(op, precision)]
    ours = card.hopper and _HOPPER.covers(op)
    if isinstance(op, ops.Attention) and ours and (found := wgmma_attention.kernels(op, precision, card)):
        if op.head_size < wgmma_attention.WIDE_HEAD:
            return found
        # cuBLAS is ahead where too few queries leave processors idle.
        others = [kernel for kernel in _triton(op, precision, card) if kernel.name == "cublas"]
        return others + found if op.q.rows < 48 * card.processors else found + others
    found = _triton(op, precision, card) if card.triton else _nvrtc(op, precision, card) if card.nvrtc else []
    if isinstance(op, ops.Attention) and card.cudnn and card.capability >= (8, 0) and _CUDNN.covers(op):
        ready = cudnn_graphs.attention_kernels(op, precision, card)
        found = found + ready if op.keys <= _MOST_SHORT_KEYS and op.head_size in (64, 80) else ready + found
    return found or [last_resort(op, precision)]


def last_resort(op: ops.Op, precision: Precision) -> Kernel:
    if has_runs(op):
        return by_run(last_resort(one_run(op), precision))
    return completed(torch_ops.KERNEL, op, precision, has={"affine"} if torch_ops.is_band(op) else set())


def _eight_bit_attention(op: ops.Attention, precision: Precision, card: Card) -> list[Kernel]:
    if precision == "f32" or not card.byte_types or not _EIGHT_BIT.covers(op) or not heads_are_aligned(op):
        return []
    if card.hopper:
        return wgmma_eight_bits.kernels(op, card)
    from impasto.backends.cuda.triton_kernels import eight_bit_attention

    return eight_bit_attention.kernels(op, card)


def _triton(op: ops.Op, precision: Precision, card: Card) -> list[Kernel]:
    from impasto.backends.cuda.library import wide_attention
    from impasto.backends.cuda.triton_kernels import attention, group_norm, pointwise, quantise, rows, tokens, wide_head

    if not _TRITON.covers(op):
        return []
    match op:
        case ops.Attention():
            wide = wide_attention.kernels(op, precision) if card.cublas and _LIBRARIES.covers(op) else []
            return attention.kernels(op, precision) or wide_head.kernels(op, precision) + wide
        case ops.GroupOp():
            first, *others = group_norm.kernels(op, precision)
            if not card.hopper and precision != "f32":
                first = with_spares(first, partial(group_norm.at_other_sizes, op, precision), precision, card)
            return [first, *others]
        case ops.Norm():
            return [rows.NORM]
        case ops.Quantise() | ops.HadamardTransform():
            return [quantise.KERNEL]
        case ops.Rope():
            return [tokens.ROPE]
        case ops.Pointwise():
            return [pointwise.KERNEL]
        case ops.CopyTokens():
            return [tokens.COPY]
    return []


def _nvrtc(op: ops.Op, precision: Precision, card: Card) -> list[Kernel]:
    if not _NVRTC.covers(op) or "affine" in op.operands:
        return []
    match op:
        case ops.Conv():
            return products.conv_kernels(op, precision)
        case ops.Linear():
            return products.linear_kernels(op, precision) if card.cublas else []
        case ops.GroupNorm() | ops.Norm():
            return norms.kernels(op)
        case ops.Pointwise():
            return [pointwise.KERNEL]
    return []


def _products(op: ops.Conv | ops.Linear, precision: Precision, card: Card) -> list[Kernel]:
    found = [
        completed(wgmma.kernel(tiling), op, precision, has=wgmma.done_by(tiling.tile, op))
        for tiling in (wgmma.tilings(op, precision, card) if card.hopper and _HOPPER.covers(op) else ())
    ]
    ready = []
    if isinstance(op, ops.Linear) and card.cublas and _LIBRARIES.covers(op):
        ready = cublas.kernels(op, precision)
    if isinstance(op, ops.Conv) and card.cudnn and not found and _LIBRARIES.covers(op):
        ready = cudnn_graphs.conv_kernels(op, precision)
    others = [completed(kernel, op, precision) for kernel in ready]
    if Product.of(op).is_wide and op.x.tokens <= _MOST_PROMPT_TOKENS and found:
        return others + found  # cuBLAS has smaller tiles for so few rows
    if card.triton and not found and _TRITON.covers(op):
        others = portable.products(others, op, precision, card)
    # Beside Triton, no room is kept for the temporaries of these convolutions.
    if card.nvrtc and not found and (isinstance(op, ops.Linear) or not card.triton):
        others += [completed(kernel, op, precision) for kernel in _nvrtc(op, precision, card)]
    return found + others
