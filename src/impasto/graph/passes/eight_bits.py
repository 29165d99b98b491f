"""The pass that gives a denoiser's large products 8-bit operands, with a scale for each token and output channel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from impasto.graph.graph import Graph
from impasto.graph.ops import HadamardTransform, Linear, Norm, Op, Pointwise, Quantise
from impasto.graph.passes.fuse import Accepts
from impasto.graph.values import ByteType, Rate, Value
from impasto.graph.weight import ROTATED, Weight

# Rounding an input takes a pass over it, which only a product of so many weights and outputs pays for.
_LEAST_WEIGHTS, _LEAST_OUTPUTS = 1 << 20, 1024
_LEAST_WIDENING = 3  # one that widens a norm's result so much pays at any size, and so does the one after its gate


class EightBits(NamedTuple):
    """What a network may do in 8 bits."""

    products: ByteType | None = None  # the type that its large products are rounded to
    as_stored: bool = False  # whether weights that are stored in such a type are multiplied in it
    attention: bool = False  # see eight_bit_attention.py


class _Rounding(NamedTuple):
    dtype: ByteType
    hadamard: int


def round_products(graph: Graph, accepts: Accepts, allowed: EightBits) -> Graph:
    """A norm rounds its own result where all its readers want the same. Other inputs get one `Quantise` each."""
    writers, large = {op.out: op for op in graph.ops}, _large_weights(graph)
    rounded: dict[tuple[Value, Value | None, _Rounding], Value] = {}

    def rewritten(op: Op) -> list[Op]:
        if not isinstance(op, Linear) or op.x.tokens == 1 or op.affine:
            return [op]
        x, tail = _plain_input(op, writers)
        for way in _roundings(op, allowed, op.weight in large):
            shared = rounded.get((x, tail, way))
            value = shared or Value(x.name, (*x.shape[:-1], op.weight.shape[1]), way.dtype)
            rounder = Quantise(out=value, x=x, tail=tail, hadamard=way.hadamard)
            is_fp8 = way.dtype == "fp8"
            product = replace(op, x=value, tail=None, fp8=is_fp8, int8=not is_fp8, hadamard=way.hadamard)
            if accepts(product) and accepts(rounder):
                rounded[x, tail, way] = value
                return [product] if shared else [rounder, product]
        return [op]

    return _rounding_in_norms(graph.with_ops([new for op in graph.ops for new in rewritten(op)]), accepts)


def _large_weights(graph: Graph) -> set[Weight]:
    """Those that are worth rounding. It goes by the weight, so that one that is also read ahead is packed once."""
    stepping = {value for value in graph.inputs if value.rate == Rate.STEP}
    normed, gated = {op.out for op in graph.ops if isinstance(op, Norm)}, set[Value]()
    found = set()
    for op in graph.ops:
        if stepping.isdisjoint(value.root for value in op.operands.values()):
            continue
        stepping.add(op.out)
        if isinstance(op, Linear):
            outputs, inputs = op.weight.shape
            widens = outputs >= _LEAST_WIDENING * inputs and op.x in normed
            if widens or op.x in gated or (op.weight.size >= _LEAST_WEIGHTS and outputs >= _LEAST_OUTPUTS):
                found.add(op.weight)
            if widens and op.halves_channels:
                gated.add(op.out)
    return found


def _plain_input(op: Linear, writers: dict[Value, Op]) -> tuple[Value, Value | None]:
    """The input and its tail, from before they were joined or rotated: rounding does both on the way."""
    x = source.x if isinstance(source := writers.get(op.x), HadamardTransform) else op.x
    if op.tail is None and isinstance(join := writers.get(x), Pointwise) and join.options == {"tail"}:
        return join.x, join.tail
    return x, op.tail


def _roundings(op: Linear, allowed: EightBits, is_large: bool) -> Iterator[_Rounding]:
    """The ways to round a product, best first. Weights that are in 8 bits already are not rounded a second time."""
    stored: str = op.weight.format
    if allowed.as_stored and stored == "fp8":
        yield _Rounding("fp8", 0)
    if allowed.as_stored and (stored == "int8" or stored in ROTATED):
        yield _Rounding("int8", ROTATED.get(stored, 0))
    if allowed.products == "fp8" and is_large and stored not in ROTATED:
        yield _Rounding("fp8", 0)
    if allowed.products == "int8" and is_large:
        # Integers have no exponent, so one large channel would drown a token's others. A rotation spreads it out.
        sizes = [size for size in ROTATED.values() if op.weight.shape[1] % size == 0]
        yield _Rounding("int8", ROTATED.get(stored) or max(sizes, default=0))


def _rounding_in_norms(graph: Graph, accepts: Accepts) -> Graph:
    """Drop each `Quantise` that is the only reader of a norm. A layer norm with one product goes into that product."""
    writers, readers = {op.out: op for op in graph.ops}, graph.readers()
    changed: dict[Op | None, Op] = {}
    for op in graph.ops:
        if not isinstance(op, Quantise) or op.tail or len(readers[op.x]) > 1:
            continue
        if not isinstance(norm := writers.get(op.x), Norm):
            continue
        product, *others = readers[op.out]
        if norm.is_layer_norm and isinstance(product, Linear) and product.weight.format == "float" and not others:
            folded = replace(product, x=norm.x, norm_gain=norm.gain, norm_bias=norm.bias, norm_eps=norm.eps)
            if accepts(folded):
                changed[product] = folded
                continue
        if norm.heads == 1 and not norm.residual and accepts(both := replace(norm, out=op.out, hadamard=op.hadamard)):
            changed[op] = both
    return graph.with_ops(changed.get(op, op) for op in graph.ops)
