"""Fold cheap ops into the prologue or epilogue of their neighbours, so that their results never reach memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeGuard

from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.values import Value

Accepts = Callable[[Op], bool]


class _Sources:
    """Finds the op that wrote a value."""

    def __init__(self, graph: Graph) -> None:
        self.writers: dict[Value, Op] = {}
        self._graph = graph

    @cached_property
    def _readers(self) -> dict[Value, list[Op | None]]:
        return self._graph.readers()

    def any(self, value: Value) -> Op | None:
        return self.writers.get(value)

    def sole(self, value: Value, reads: int = 1) -> Op | None:
        """The writer, if only one op reads the value, so that fusing repeats no work."""
        return self.writers.get(value) if len(self._readers[value]) == reads else None


# A rule yields ways to write `op`, best first. Ops that are then left unread are dropped.
_Rule = Callable[[Op, _Sources], Iterator[list[Op]]]


def fuse(graph: Graph, accepts: Accepts) -> Graph:
    """Apply every fusion whose result the back end accepts.

    Epilogues come first: an image bias that the convolution before it refuses is then offered to the norm after it.
    Norms move into their readers last, taking along whatever they have absorbed.
    """

    def allowed(op: Op) -> bool:
        return all(field in op.takes_views for field, value in op.operands.items() if value.base) and accepts(op)

    for rule in (_activation, _geglu, _glu, _sum, _modulation, _norm_input, _concat, _upsample, _norm, _heads, _skip):
        sources, rewritten = _Sources(graph), []
        for op in graph.ops:
            for new in next((way for way in rule(op, sources) if all(map(allowed, way))), [op]):
                sources.writers[new.out] = new
                rewritten.append(new)
        if tuple(rewritten) != graph.ops:
            graph = graph.with_ops(rewritten)
    return graph


def _only(op: Op | None, *options: str) -> TypeGuard[ops.Pointwise]:
    """Whether it is a pointwise op that does just this."""
    return isinstance(op, ops.Pointwise) and op.options == set(options)


def _is_plain(op: Op | None) -> TypeGuard[ops.Linear]:
    """Whether it is a linear layer with nothing fused."""
    return isinstance(op, ops.Linear) and op.options <= {"bias"}


def _activation(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if _only(op, "activation"):
        source = sources.sole(op.x)
        if isinstance(source, ops.Linear) and source.activation is None:
            yield [replace(source, out=op.out, activation=op.activation)]
        if isinstance(source, ops.GroupNorm) and op.activation == "silu" and not source.silu:
            yield [replace(source, out=op.out, silu=True)]


def _geglu(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if _only(op, "activation", "times") and op.activation == "gelu" and op.times and op.times.root is op.x.root:
        source, half = sources.sole(op.x.root, reads=2), op.out.channels
        in_halves = (op.times.start, op.x.start, op.x.stride) == (0, half, 2 * half)
        if in_halves and isinstance(source, ops.Linear) and source.activation is None:
            yield [replace(source, out=op.out, activation="geglu")]


def _glu(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    """A gate and its value, which `merge_linears` has stacked in either order, become one gated layer."""
    if _only(op, "activation", "times") and op.times and op.times.root is op.x.root:
        source, half = sources.sole(op.x.root, reads=2), op.out.channels
        in_halves = {op.times.start, op.x.start} == {0, half} and op.x.stride == 2 * half
        if in_halves and _is_plain(source) and len(source.weight.names) == 2:
            order = 1 if op.x.start else -1
            stacks: dict[str, Any] = {f: replace(w, names=w.names[::order]) for f, w in source.weights.items()}
            yield [replace(source, out=op.out, activation=op.activation, glu=True, **stacks)]


def _sum(op: Op, sources: _Sources) -> Iterator[list[Op]]:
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


def _modulation(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if _only(op, "scale") or _only(op, "scale", "shift"):
        source = sources.sole(op.x)
        if isinstance(source, ops.Norm) and source.scale is None and source.residual is None:
            yield [replace(source, out=op.out, scale=op.scale, shift=op.shift)]


def _norm_input(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm) and _only(source := sources.sole(op.x), "shift"):
        yield [replace(op, x=source.x, image_bias=source.shift)]


def _concat(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm | ops.Linear | ops.Conv) and _only(source := sources.any(op.x), "tail"):
        yield [replace(op, x=source.x, tail=source.tail)]


def _upsample(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv) and (op.stride, op.pad, op.tail) == (1, 1, None):
        source = sources.sole(op.x)
        if _only(source, "upsample"):
            yield [replace(op, x=source.x, upsample=True)]


def _norm(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv | ops.Linear) and op.tail is None:
        norm = sources.sole(op.x)
        if isinstance(norm, ops.GroupNorm):
            affine = Value(norm.name, (norm.out.images, 2, norm.out.channels), "f32")
            fields = {field: value for field, value in norm.settings.items() if field not in ("out", "silu")}
            reader = replace(op, x=norm.x, tail=norm.tail, affine=affine, silu=norm.silu)
            yield [ops.GroupStats(out=affine, **fields), reader]


def _heads(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    """The norms and rotations of q and k move into the product that makes q, k and v.

    Where two streams are joined first, the second one's product writes the joined value.
    """
    if not isinstance(op, ops.Attention):
        return
    copy = sources.sole(op.q)
    sliced = copy if isinstance(copy, ops.CopyTokens) and copy.more is None else None  # only some tokens ask
    q, k = sources.sole(sliced.x if sliced else op.q), sources.sole(op.k)
    if not isinstance(q, ops.Rope) or not isinstance(k, ops.Rope):
        return
    if q.rotations is not k.rotations or q.rotations.images > 1 or q.halves or k.halves:
        return
    streams = [_joined_parts(value, sources) for value in (q.x, k.x, op.v)]
    if len(set(map(len, streams))) > 1:
        return
    products: list[Op] = []
    for parts in zip(*streams, strict=True):
        if not (product := _rotating_product(parts, q.rotations, sources)):
            return
        if products:
            joined = replace(product.out, shape=(*k.x.shape[:-1], product.out.channels))
            product = replace(product, out=joined, lead=products[-1].out)
        products.append(product)
    queries, keys, values = (products[-1].out.view(n * op.v.channels, op.v.channels) for n in range(3))
    if sliced:
        sliced = replace(sliced, out=replace(sliced.out), x=queries)
        yield [*products, sliced, replace(op, q=sliced.out, k=keys, v=values)]
    else:
        yield [*products, replace(op, q=queries, k=keys, v=values)]


def _joined_parts(value: Value, sources: _Sources) -> tuple[Value, ...]:
    join = sources.sole(value)
    if isinstance(join, ops.CopyTokens) and join.more and value.tokens == join.x.tokens + join.more.tokens:
        return join.x, join.more
    return (value,)


def _rotating_product(qkv: Sequence[Value], rotations: Value, sources: _Sources) -> ops.Linear | None:
    """The stacked layer with the norms that gave q and k, and the rotations, as its epilogue."""
    q, k, v = qkv
    source, norms = sources.sole(v.root, reads=3), [sources.sole(value) for value in (q, k)]
    kept = [norm for norm in norms if isinstance(norm, ops.Norm) and norm.options - {"heads"} == {"rms", "gain"}]
    if not _is_plain(source) or len(kept) < 2 or len(v.shape) != 3:
        return None
    q_norm, k_norm = kept
    places = [(value.root, value.start, 3 * value.channels) for value in (q_norm.x, k_norm.x, v)]
    if places != [(source.out, n * v.channels, source.out.channels) for n in range(3)]:
        return None
    if q_norm.eps != k_norm.eps or {q_norm.head_size, k_norm.head_size} != {rotations.channels}:
        return None
    gains: dict[str, Any] = {"q_gain": q_norm.gain, "k_gain": k_norm.gain}
    return replace(source, out=replace(source.out), head_eps=q_norm.eps, rotations=rotations, **gains)


def _skip(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Linear) and op.tail is None and isinstance(source := sources.sole(op.x), ops.CopyTokens):
        to_the_end = source.x.shape == (op.x.images, source.first + op.x.tokens, op.x.channels)
        if source.options == {"first"} and to_the_end:
            yield [replace(op, x=source.x, skip=source.first)]
