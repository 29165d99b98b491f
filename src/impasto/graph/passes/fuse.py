"""Fold cheap ops into the prologue or epilogue of their neighbours, so that their results never reach memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeGuard

from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.passes.heads import fuse_heads, joined_heads
from impasto.graph.passes.merge import merge_joins
from impasto.graph.passes.sources import Accepts as Accepts
from impasto.graph.passes.sources import Sources, is_plain
from impasto.graph.values import Value

# A rule yields ways to write `op`, best first. Ops that are then left unread are dropped.
_Rule = Callable[[Op, Sources], Iterator[list[Op]]]


def fuse(graph: Graph, accepts: Accepts) -> Graph:
    """Apply every fusion whose result the back end accepts.

    Epilogues come first: an image bias that the convolution before it refuses is then offered to the norm after it.
    Norms move into their readers last, taking along whatever they have absorbed.
    """

    def allowed(op: Op) -> bool:
        return all(field in op.takes_views for field, value in op.operands.items() if value.base) and accepts(op)

    for rule in (_activation, _geglu, _glu, _sum, _modulation, _norm_input, _concat, _upsample, _norm):
        graph = _rewritten(graph, rule, allowed)
    graph = _rewritten(fuse_heads(graph, allowed), joined_heads, allowed)
    return _rewritten(merge_joins(graph), _skip, allowed)


def _rewritten(graph: Graph, rule: _Rule, allowed: Accepts) -> Graph:
    sources, rewritten = Sources(graph), []
    for op in graph.ops:
        for new in next((way for way in rule(op, sources) if all(map(allowed, way))), [op]):
            sources.writers[new.out] = new
            rewritten.append(new)
    return graph if tuple(rewritten) == graph.ops else graph.with_ops(rewritten)


def _only(op: Op | None, *options: str) -> TypeGuard[ops.Pointwise]:
    """Whether it is a pointwise op that does just this."""
    return isinstance(op, ops.Pointwise) and op.options == set(options)


def _activation(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if _only(op, "activation"):
        source = sources.sole(op.x)
        if isinstance(source, ops.Linear) and source.activation is None:
            yield [replace(source, out=op.out, activation=op.activation)]
        if isinstance(source, ops.GroupNorm) and op.activation == "silu" and not source.silu:
            yield [replace(source, out=op.out, silu=True)]


def _geglu(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if _only(op, "activation", "times") and op.activation == "gelu" and op.times and op.times.root is op.x.root:
        source, half = sources.sole(op.x.root, reads=2), op.out.channels
        in_halves = (op.times.start, op.x.start, op.x.stride) == (0, half, 2 * half)
        if in_halves and isinstance(source, ops.Linear) and source.activation is None:
            yield [replace(source, out=op.out, activation="geglu")]


def _glu(op: Op, sources: Sources) -> Iterator[list[Op]]:
    """A gate and its value, which `merge_linears` has stacked in either order, become one gated layer."""
    if _only(op, "activation", "times") and op.times and op.times.root is op.x.root:
        source, half = sources.sole(op.x.root, reads=2), op.out.channels
        in_halves = {op.times.start, op.x.start} == {0, half} and op.x.stride == 2 * half
        if in_halves and is_plain(source) and len(source.weight.names) == 2:
            order = 1 if op.x.start else -1
            stacks: dict[str, Any] = {f: replace(w, names=w.names[::order]) for f, w in source.weights.items()}
            yield [replace(source, out=op.out, activation=op.activation, glu=True, **stacks)]


def _sum(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if _only(op, "shift"):
        source = sources.sole(op.x)
        if isinstance(source, ops.Conv) and source.image_bias is None:
            yield [replace(source, out=op.out, image_bias=op.shift)]
    if _only(op, "y") and op.y:
        for term, other in ((op.y, op.x), (op.x, op.y)):
            source = sources.sole(term)
            if isinstance(source, ops.Conv | ops.Linear | ops.Norm) and source.residual is None:
                yield [replace(source, out=op.out, residual=other)]
    if _only(op, "y", "gate") and op.y:
        source = sources.sole(op.y)
        if isinstance(source, ops.Linear | ops.Norm) and source.residual is None:
            yield [replace(source, out=op.out, gate=op.gate, residual=op.x)]


def _modulation(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if _only(op, "scale") or _only(op, "scale", "shift"):
        source = sources.sole(op.x)
        if isinstance(source, ops.Norm) and source.scale is None and source.residual is None:
            yield [replace(source, out=op.out, scale=op.scale, shift=op.shift)]


def _norm_input(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm) and _only(source := sources.sole(op.x), "shift"):
        yield [replace(op, x=source.x, image_bias=source.shift)]


def _concat(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm | ops.Linear | ops.Conv) and _only(source := sources.any(op.x), "tail"):
        yield [replace(op, x=source.x, tail=source.tail)]


def _upsample(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv) and (op.stride, op.pad, op.tail) == (1, 1, None):
        source = sources.sole(op.x)
        if _only(source, "upsample"):
            yield [replace(op, x=source.x, upsample=True)]


def _norm(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv | ops.Linear) and op.tail is None:
        norm = sources.sole(op.x)
        if isinstance(norm, ops.GroupNorm):
            affine = Value(norm.name, (norm.out.images, 2, norm.out.channels), "f32")
            fields = {field: value for field, value in norm.settings.items() if field not in ("out", "silu")}
            reader = replace(op, x=norm.x, tail=norm.tail, affine=affine, silu=norm.silu)
            yield [ops.GroupStats(out=affine, **fields), reader]


def _skip(op: Op, sources: Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Linear) and op.tail is None and isinstance(source := sources.sole(op.x), ops.CopyTokens):
        to_the_end = source.x.shape == (op.x.images, source.first + op.x.tokens, op.x.channels)
        if source.options == {"first"} and to_the_end:
            yield [replace(op, x=source.x, skip=source.first)]
