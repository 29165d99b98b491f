"""The products of cards other than Hopper: what Triton's fuse, and when they go before cuBLAS's and cuDNN's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.library import cublas
from impasto.backends.cuda.product import Product
from impasto.backends.cuda.spares import with_spares
from impasto.backends.cuda.unfuse import completed
from impasto.graph.ops import Conv, Linear, Op, Pointwise
from impasto.graph.values import Precision, Value, aligned, ceil_div

_MOST_THIN_INPUTS, _MOST_THIN_OUTPUTS = 512, 4


def takes_moments(op: Conv | Linear, precision: Precision, card: Card) -> bool:
    """Whether the op may leave or read moments. Float32 needs exact statistics."""
    product = Product.of(op)
    suits = not (product.is_wide or product.in_bytes) and op.out.channels % 2 == 0  # channels are summed in pairs
    return card.triton and not card.hopper and precision != "f32" and suits


def folds_norm(op: Linear, precision: Precision, card: Card) -> bool:
    """On a plain product that widens, such as that of q, k and v, cuBLAS gains more than the norm's own pass costs."""
    return takes_moments(op, precision, card) and (op.halves_channels or op.out.channels <= op.x.channels)


def is_thin(op: Conv | Linear, precision: Precision, card: Card) -> bool:
    """Whether it is a network's last convolution, which has a kernel of its own that applies the norm too."""
    plain = op.options <= {"stride", "pad", "affine", "silu"} and not op.out.moments
    few = op.out.channels <= _MOST_THIN_OUTPUTS and op.x.channels <= _MOST_THIN_INPUTS
    return isinstance(op, Conv) and card.triton and precision != "f32" and plain and few


def products(ready: list[Kernel], op: Conv | Linear, precision: Precision, card: Card) -> list[Kernel]:
    """The libraries' `ready` kernels and Triton's, the default first."""
    from impasto.backends.cuda.triton_kernels import matmul, thin_conv

    own = matmul.kernels(op, precision, card)
    if isinstance(op, Conv) and is_thin(op, precision, card):
        return [thin_conv.kernel(op, precision), *own]
    if isinstance(op, Linear) and op.gate and op.residual and card.cublas and not op.byte_type:
        ready = _gated_after_cublas(op, precision)
    leads = not ready or (precision != "f32" and _triton_leads(op, own[0], card))
    first, *others = own + ready if leads else ready + own
    may_lead = isinstance(op, Conv) or (op.residual and takes_moments(op, precision, card))
    if (leads or may_lead) and not card.hopper:
        spares = partial(_at_other_sizes, op, precision, card, beside_cudnn=isinstance(op, Conv) and bool(ready))
        first = with_spares(first, spares, precision, card)
    return [first, *others]


def _triton_leads(op: Conv | Linear, best: Kernel, card: Card) -> bool:
    """The libraries' plain products are as fast or faster, unless their tiles suit the op badly."""
    product = Product.of(op)
    if isinstance(op, Conv):  # so small a picture waits on its weights, which a finer split fetches sooner
        tiles = ceil_div(product.rows, 128) * ceil_div(product.columns, 128)
        return 8 * tiles <= card.processors and "split" in best.name
    return bool(op.norm_gain or op.out.moments) or (product.columns == 320 and op.x.tokens > 1)


def _at_other_sizes(
    op: Conv | Linear, precision: Precision, card: Card, *, beside_cudnn: bool
) -> Iterator[tuple[Op, Kernel]]:
    from impasto.backends.cuda.triton_kernels import matmul

    yield from matmul.at_other_sizes(op, precision, card, only_split=beside_cudnn)
    if beside_cudnn:  # the pass that follows it
        carrying = replace(op, out=replace(op.out, moments="channel"))
        yield carrying, completed(Kernel("moments", lambda site: ()), carrying, precision)


def _gated_after_cublas(op: Linear, precision: Precision) -> list[Kernel]:
    """cuBLAS cannot multiply by a gate, so its product goes to scratch and a pass adds it to the residual."""
    plain = replace(op, out=Value(op.out.name, op.out.shape), gate=None, residual=None)
    room = aligned(plain.out.data_bytes(precision))
    gated = (
        Kernel(kernel.name, partial(_gated_launches, kernel, plain.out), room + kernel.scratch_bytes)
        for kernel in cublas.kernels(plain, precision)
    )
    return [completed(kernel, op, precision) for kernel in gated]


def _gated_launches(kernel: Kernel, product: Value, site: Site[Linear]) -> Iterator[Launch]:
    from impasto.backends.cuda.triton_kernels import pointwise

    op, (sums, site) = site.op, site.carve(site.dtype, *product.shape)
    assert op.residual
    plain = replace(op, out=product, gate=None, residual=None)
    yield from kernel.launches(replace(site, op=plain, tensors={**site.tensors, "out": sums}))
    tensors = {"x": site["residual"], "y": sums, "gate": site["gate"], "out": site["out"]}
    adding = Pointwise(out=op.out, x=op.residual, y=product, gate=op.gate)
    yield from pointwise.KERNEL.launches(Site(adding, site.card, tensors, site.scratch))
