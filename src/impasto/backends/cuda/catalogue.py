"""Which fusions a card takes, which kernels can run an op, and which of them is the default."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper import product as wgmma
from impasto.backends.cuda.kernel import DTYPES, Kernel, Launch, Site
from impasto.backends.cuda.library import cublas, cudnn_graphs, torch_ops
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.graph import ops
from impasto.graph.values import MOMENT_RUN, Precision, aligned

_LEAST_CARRIED_PIXELS = 1024  # below this one program holds a whole group, and reads it once anyway


def accepts(op: ops.Op, precision: Precision, card: Card) -> bool:
    if isinstance(op, ops.GroupNorm):
        return not op.x.moments or op.out.channels % (2 * op.groups) == 0
    if not isinstance(op, ops.Conv | ops.Linear):
        return not isinstance(op, ops.GroupStats)
    ours = card.hopper and wgmma.supports(op, precision)
    if op.affine or (op.out.moments and not (ours and _can_carry(op))):
        return False
    if isinstance(op, ops.Linear):
        if op.norm_gain and (not ours or op.tail or op.residual or op.out.moments):
            return False
        return not (op.activation and op.residual) and (op.activation != "geglu" or op.out.channels % GATE_BLOCK == 0)
    doubled = op.out.rows == 4 * op.x.rows and not (op.residual or op.image_bias)
    return (doubled or not op.upsample) and (ours or not op.image_bias)


def _can_carry(op: ops.Conv | ops.Linear) -> bool:
    if isinstance(op, ops.Linear) and (op.activation or op.norm_gain):
        return False
    if op.out.moments == "row":
        return isinstance(op, ops.Linear)
    pixels = op.out.rows // op.out.images
    tiled = pixels // 4 if isinstance(op, ops.Conv) and op.upsample else pixels
    return pixels >= _LEAST_CARRIED_PIXELS and tiled % (2 * MOMENT_RUN) == 0


def candidates(op: ops.Op, precision: Precision, card: Card) -> list[Kernel]:
    """The default first."""
    if isinstance(op, ops.Conv | ops.Linear):
        return _products(op, precision, card) or [last_resort(op, precision)]
    found = []
    if isinstance(op, ops.Attention) and card.cudnn and card.capability >= (8, 0):
        found += cudnn_graphs.attention_kernels(op, precision)
    if card.triton:
        found += _triton(op, precision, card)
    return found or [last_resort(op, precision)]


def last_resort(op: ops.Op, precision: Precision) -> Kernel:
    return _completed(torch_ops.KERNEL, op, precision, takes_image_bias=True)


def _triton(op: ops.Op, precision: Precision, card: Card) -> list[Kernel]:
    from impasto.backends.cuda.library import wide_attention
    from impasto.backends.cuda.portable import attention, elementwise, group_norm, rows

    match op:
        case ops.Attention():
            return attention.kernels(op, precision) or (wide_attention.kernels(op, precision) if card.cublas else [])
        case ops.GroupNorm():
            return group_norm.kernels(op, precision)
        case ops.LayerNorm():
            return rows.kernels(op, precision)
    return elementwise.kernels(op, precision)


def _products(op: ops.Conv | ops.Linear, precision: Precision, card: Card) -> list[Kernel]:
    found = wgmma.kernels(op, precision, card) if card.hopper else []
    ready = []
    if isinstance(op, ops.Linear) and card.cublas:
        ready = cublas.kernels(op, precision)
    if isinstance(op, ops.Conv) and card.cudnn:
        ready = cudnn_graphs.conv_kernels(op, precision)
    others = [_completed(kernel, op, precision, takes_image_bias=False) for kernel in ready]
    if card.triton and not found:
        from impasto.backends.cuda.portable import matmul

        others += [_completed(kernel, op, precision, takes_image_bias=True) for kernel in matmul.kernels(op, precision)]
    return found + others


def _completed(kernel: Kernel, op: ops.Op, precision: Precision, *, takes_image_bias: bool) -> Kernel:
    """A kernel that knows nothing of the fusions made for wgmma, with small launches around it to do them."""
    normed = aligned(op.x.data_bytes(precision)) if isinstance(op, ops.Linear) and op.norm_gain else 0
    return Kernel(
        kernel.name, partial(_completed_launches, kernel, precision, takes_image_bias), kernel.scratch_bytes + normed
    )


def _completed_launches(
    kernel: Kernel, precision: Precision, takes_image_bias: bool, site: Site[ops.Op]
) -> Iterator[Launch]:
    op = site.op
    if isinstance(op, ops.Linear) and op.norm_gain:
        from impasto.backends.cuda.portable.rows import layer_norm

        normed, site = site.carve(DTYPES[precision], *op.x.shape)
        yield layer_norm(site.card, site["x"], normed, op.norm_eps)
        site = replace(site, tensors={**site.tensors, "x": normed})
    yield from kernel.launches(site)
    if isinstance(op, ops.Conv) and op.image_bias and not takes_image_bias:
        from impasto.backends.cuda.portable import elementwise

        adding = ops.AddImageBias(out=op.out, x=op.out, image_bias=op.image_bias)
        tensors = {"x": site["out"], "out": site["out"], "image_bias": site["image_bias"]}
        yield from elementwise.launches(replace(site, op=adding, tensors=tensors))
    if op.out.moments:
        from impasto.backends.cuda.portable.rows import moments

        yield moments(site)
