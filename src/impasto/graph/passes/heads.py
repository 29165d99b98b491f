"""Moves the norms and rotations of q and k into the product that makes q, k and v."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from impasto.graph.graph import Graph
from impasto.graph.ops import Attention, CopyTokens, Linear, Norm, Op, Rope
from impasto.graph.passes.sources import Accepts, Sources, is_plain
from impasto.graph.values import Value


def fuse_heads(graph: Graph, accepts: Accepts) -> Graph:
    """For streams that are rotated by themselves. Whatever read q or k then reads a view of the product."""
    sources, rotated = Sources(graph), defaultdict[Value, list[Rope]](list)
    for op in graph.ops:
        sources.writers[op.out] = op
        if isinstance(op, Rope) and isinstance(norm := sources.sole(op.x), Norm):
            rotated[norm.x.root].append(op)

    fused: dict[Value, Op] = {}
    views: dict[Value, Value] = {}
    for ropes in (ropes for ropes in rotated.values() if len(ropes) == 2):
        for q, k in (ropes, ropes[::-1]):
            product = _rotate_alike(q, k) and _rotating_product(q.x, k.x, q.rotations, sources)
            if product and accepts(product) and all(_may_be_view(each.out, sources) for each in ropes):
                fused[product.out] = product
                views[q.out], views[k.out], _ = _heads_in(product)
    if not fused:
        return graph
    ops = tuple(fused.get(op.out, op) for op in graph.ops if op.out not in views)
    viewing = Graph(ops, graph.outputs).mapped(lambda value: views.get(value, value))
    return viewing.with_ops(viewing.ops)


def joined_heads(op: Op, sources: Sources) -> Iterator[list[Op]]:
    """A rule of `fuse`, for streams that are joined and then rotated. Each product writes behind those before it."""
    if not isinstance(op, Attention):
        return
    copy = sources.sole(op.q)
    sliced = copy if isinstance(copy, CopyTokens) and copy.more is None else None  # only some tokens ask
    q, k = sources.sole(sliced.x if sliced else op.q), sources.sole(op.k)
    if not isinstance(q, Rope) or not isinstance(k, Rope) or not _rotate_alike(q, k):
        return
    streams = [_joined_parts(value, sources) for value in (q.x, k.x, op.v)]
    if len(set(map(len, streams))) > 1:
        return
    products: list[Linear] = []
    for q_part, k_part, v, tokens in zip(*streams, accumulate(v.tokens for v in streams[2]), strict=True):
        product = _rotating_product(q_part, k_part, q.rotations, sources)
        if not product or v.root is not product.out or v.start + v.channels != product.out.channels:
            return
        if len(sources.readers[v.root]) != 2 * len(_norms_of(q_part, sources)) + 1:
            return
        out = replace(product.out, shape=(v.images, tokens, product.out.channels))
        products.append(replace(product, out=out, lead=products[-1].out if products else None))
    queries, keys, values = _heads_in(products[-1])
    if sliced:
        sliced = replace(sliced, out=replace(sliced.out), x=queries)
        yield [*products, sliced, replace(op, q=sliced.out, k=keys, v=values)]
    else:
        yield [*products, replace(op, q=queries, k=keys, v=values)]


def _rotate_alike(q: Rope, k: Rope) -> bool:
    return q.rotations is k.rotations and q.rotations.images == 1 and not (q.halves or k.halves)


def _may_be_view(value: Value, sources: Sources) -> bool:
    reads = ((op, field, x) for op in sources.readers[value] if op for field, x in op.operands.items())
    suited = (field in op.takes_views and x is value for op, field, x in reads if x.root is value)
    return None not in sources.readers[value] and all(suited)


def _joined_parts(value: Value, sources: Sources) -> tuple[Value, ...]:
    join = sources.sole(value)
    if isinstance(join, CopyTokens) and join.more and value.tokens == join.x.tokens + join.more.tokens:
        return *_joined_parts(join.x, sources), join.more
    return (value,)


def _heads_in(product: Linear) -> list[Value]:
    queries, keys = product.head_channels
    return [product.out.view(0, queries), *(product.out.view(queries + n * keys, keys) for n in range(2))]


def _norms_of(value: Value, sources: Sources) -> list[Norm]:
    """The RMS norm of heads that gave this value. One whose gain is stored less one adds a second, which has none."""
    norm = sources.sole(value)
    if not isinstance(norm, Norm) or norm.options - {"heads", "residual"} != {"rms", "gain"}:
        return []
    if norm.residual is None:
        return [norm]
    bare = sources.sole(norm.residual)
    if not isinstance(bare, Norm) or bare.options - {"heads"} != {"rms"}:
        return []
    return [norm, bare] if (bare.x, bare.eps, bare.heads) == (norm.x, norm.eps, norm.heads) else []


def _rotating_product(q: Value, k: Value, rotations: Value, sources: Sources) -> Linear | None:
    """The stacked layer with the norms that gave q and k, and the rotations, as its epilogue."""
    of_q, of_k = _norms_of(q, sources), _norms_of(k, sources)
    if not of_q or len(of_q) != len(of_k):
        return None
    q_norm, k_norm, stack = of_q[0], of_k[0], of_q[0].x.root
    if not is_plain(source := sources.any(stack)) or len(stack.shape) != 3 or k_norm.x.root is not stack:
        return None
    if (q_norm.x.start, k_norm.x.start, stack.channels) != (0, q.channels, q.channels + 2 * k.channels):
        return None
    if q_norm.eps != k_norm.eps or {q_norm.head_size, k_norm.head_size} != {rotations.channels}:
        return None
    others = [op for op in sources.readers[stack] if op not in (*of_q, *of_k)]
    read = (x for op in others if op for x in op.operands.values() if x.root is stack)
    if None in others or any(x.start < q.channels + k.channels for x in read):  # only v stays as it was
        return None
    fields: dict[str, Any] = {"q_gain": q_norm.gain, "k_gain": k_norm.gain, "gain_offset": len(of_q) > 1}
    fields["key_channels"] = 0 if k.channels == q.channels else k.channels
    return replace(source, head_eps=q_norm.eps, rotations=rotations, **fields)
