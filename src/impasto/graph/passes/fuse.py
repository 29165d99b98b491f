"""Fold cheap ops into the prologue or epilogue of their neighbours, so that their results never reach memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.values import Value

Accepts = Callable[[Op], bool]


class _Sources:
    """Finds the op that wrote a value."""

    def __init__(self, graph: Graph) -> None:
        self.writers: dict[Value, Op] = {}
        self._readers = graph.readers()

    def any(self, value: Value) -> Op | None:
        return self.writers.get(value)

    def sole(self, value: Value) -> Op | None:
        """The writer, if the value is read only once, so that fusing repeats no work."""
        return self.writers.get(value) if len(self._readers[value]) == 1 else None


# A rule yields ways to write `op`, best first. Ops that are then left unread are dropped.
_Rule = Callable[[Op, _Sources], Iterator[list[Op]]]


def fuse(graph: Graph, accepts: Accepts) -> Graph:
    """Apply every fusion whose result the back end accepts.

    Epilogues come first: an image bias that the convolution before it refuses is then offered to the norm after it.
    Norms move into their readers last, taking along whatever they have absorbed.
    """
    for rule in (_activation, _sum, _norm_input, _concat, _upsample, _norm):
        sources, rewritten = _Sources(graph), []
        for op in graph.ops:
            for new in next((way for way in rule(op, sources) if all(map(accepts, way))), [op]):
                sources.writers[new.out] = new
                rewritten.append(new)
        graph = graph.with_ops(rewritten)
    return graph


def _activation(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Activate):
        source = sources.sole(op.x)
        if isinstance(source, ops.Linear) and source.activation is None:
            yield [replace(source, out=op.out, activation=op.activation)]
        if isinstance(source, ops.GroupNorm) and op.activation == "silu" and not source.silu:
            yield [replace(source, out=op.out, silu=True)]


def _sum(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.AddImageBias):
        source = sources.sole(op.x)
        if isinstance(source, ops.Conv) and source.image_bias is None:
            yield [replace(source, out=op.out, image_bias=op.image_bias)]
    if isinstance(op, ops.Add):
        for term, other in ((op.y, op.x), (op.x, op.y)):
            source = sources.sole(term)
            if isinstance(source, ops.Conv | ops.Linear) and source.residual is None:
                yield [replace(source, out=op.out, residual=other)]


def _norm_input(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm) and isinstance(source := sources.sole(op.x), ops.AddImageBias):
        yield [replace(op, x=source.x, image_bias=source.image_bias)]


def _concat(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.GroupNorm | ops.Linear | ops.Conv) and isinstance(source := sources.any(op.x), ops.Concat):
        yield [replace(op, x=source.x, tail=source.tail)]


def _upsample(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv) and (op.stride, op.pad, op.tail) == (1, 1, None):
        source = sources.sole(op.x)
        if isinstance(source, ops.Upsample):
            yield [replace(op, x=source.x, upsample=True)]


def _norm(op: Op, sources: _Sources) -> Iterator[list[Op]]:
    if isinstance(op, ops.Conv | ops.Linear) and op.tail is None:
        norm = sources.sole(op.x)
        if isinstance(norm, ops.GroupNorm):
            affine = Value(norm.name, (norm.out.images, 2, norm.out.channels), float32=True)
            fields = {field: value for field, value in vars(norm).items() if field not in ("out", "silu")}
            reader = replace(op, x=norm.x, tail=norm.tail, affine=affine, silu=norm.silu)
            yield [ops.GroupStats(out=affine, **fields), reader]
