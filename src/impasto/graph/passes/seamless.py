"""The pass that makes a network's convolutions wrap around the picture's edges, so that its result can be tiled."""

from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import Conv, CopyTokens, Op, Pointwise
from impasto.graph.values import Value, ceil_div


def wrap_convolutions(graph: Graph) -> Graph:
    """Pad each convolution with the opposite edge, as torch's circular padding does. It comes before all fusion.

    The input gets a border by copies, and the part of the result that has seen zeros is cut off. So no back end needs
    a kernel for it.
    """
    ops: list[Op] = []

    def reshaped(x: Value, *shape: int, out: Value | None = None) -> Value:
        ops.append(Pointwise(out=(out := out or Value(x.name, shape)), x=Value(x.name, shape, base=x)))
        return out

    def tokens(x: Value, first: int, count: int, more: Value | None = None) -> Value:
        ops.append(CopyTokens(out=(out := Value(x.name, (x.images, count, x.channels))), x=x, more=more, first=first))
        return out

    def bordered(x: Value, unit: int, lead: int) -> Value:
        """x's last `unit` tokens `lead` times, then x, then its first `unit` tokens."""
        longer = x
        for _ in range(lead):
            longer = tokens(longer, longer.tokens - unit, longer.tokens + unit, longer)
        return tokens(longer, 0, longer.tokens + unit, x)

    for op in graph.ops:
        if not isinstance(op, Conv) or not op.pad:
            ops.append(op)
            continue
        # With a stride of 2 the border leads by two, so that the same pixels stay at the filters' centres.
        (images, height, width, channels), lead = op.x.shape, op.stride
        tall, wide = height + lead + 1, width + lead + 1
        x = bordered(reshaped(bordered(op.x, width, lead), images * tall, width, channels), 1, lead)
        tall, wide, x = ceil_div(tall, lead), ceil_div(wide, lead), reshaped(x, images, tall, wide, channels)
        ops.append(replace(op, x=x, out=(y := Value(op.name, (images, tall, wide, op.out.channels)))))
        _, height, width, channels = op.out.shape
        y = tokens(reshaped(tokens(y, wide, height * wide), images * height, wide, channels), 1, width)
        reshaped(y, *op.out.shape, out=op.out)
    return Graph(tuple(ops), graph.outputs)
