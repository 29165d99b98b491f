"""Lets any kernel run an op with quantised weights and Hopper's fusions, by small launches before and after it."""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from impasto.backends.cuda.kernel import DTYPES, Kernel, Launch, Site
from impasto.backends.cuda.packing import Packing
from impasto.backends.cuda.widening.launch import widen
from impasto.graph import ops
from impasto.graph.values import Precision, Value, aligned


def completed(kernel: Kernel, op: ops.Op, precision: Precision, *, has: Set[str] = frozenset()) -> Kernel:
    """`has` names what the kernel does itself: "affine", "rotations", and "moments", both to read and to write."""
    prepared = _prepared_input(op, has)
    extra = aligned(prepared.nbytes(precision)) if prepared else 0
    if (packing := Packing.of(op)).encoding:
        extra += aligned(packing.matrix.size * DTYPES[precision].itemsize)
    return Kernel(kernel.name, partial(_launches, kernel, has), kernel.scratch_bytes + extra)


def _prepared_input(op: ops.Op, has: Set[str]) -> Value | None:
    if not isinstance(op, ops.Conv | ops.Linear):
        return None
    prepared = Value(op.x.name, (*op.x.shape[:-1], op.weight.shape[1]))
    if isinstance(op, ops.Linear) and op.norm_gain and (op.byte_type or "moments" not in has):
        return replace(prepared, dtype=op.byte_type)
    return prepared if op.affine and "affine" not in has else None


def _launches(kernel: Kernel, has: Set[str], site: Site[ops.Op]) -> Iterator[Launch]:
    op, packing = site.op, Packing.of(site.op)
    if packing.encoding:
        matrix, site = site.carve(site.dtype, *packing.matrix_shape)
        yield widen(site.card, packing.encoding, site.tensors, matrix, gated=packing.layout == "gated")
        site = replace(site, tensors={**site.tensors, "weight": matrix})
    if (prepared := _prepared_input(op, has)) and isinstance(op, ops.Conv | ops.Linear):
        from impasto.backends.cuda.triton_kernels import group_norm, rows

        normed, site = site.carve(DTYPES[prepared.dtype] if prepared.dtype else site.dtype, *prepared.shape)
        made = {"": normed}
        if prepared.is_rounded:
            made[".scale"], site = site.carve(DTYPES["f32"], *prepared.shape[:-1], 1)
        if isinstance(op, ops.Linear) and op.norm_gain:
            ports = {"x": site["x"]} | {f"out{suffix}": tensor for suffix, tensor in made.items()}
            yield rows.norm(site.card, ports, op.norm_eps, hadamard=op.hadamard)
            op = replace(op, norm_gain=None, norm_bias=None)
        else:
            yield group_norm.apply(site.card, site["x"], site.get("tail"), site["affine"], normed, silu=op.silu)
        tensors = {field: tensor for field, tensor in site.tensors.items() if field not in ("tail", "affine")}
        tensors |= {f"x{suffix}": tensor for suffix, tensor in made.items()}
        site = replace(site, op=replace(op, x=prepared, tail=None, affine=None, silu=False), tensors=tensors)
    if isinstance(op, ops.Linear) and op.rotations and "rotations" not in has:
        from impasto.backends.cuda.triton_kernels import tokens

        plain = replace(op, q_gain=None, k_gain=None, head_eps=0.0, rotations=None, key_channels=0, gain_offset=False)
        yield from kernel.launches(replace(site, op=plain))
        yield tokens.rotate_heads(site, op)
    else:
        yield from kernel.launches(site)
    if op.out.moments and "moments" not in has:
        from impasto.backends.cuda.triton_kernels import rows

        yield rows.moments(site)
