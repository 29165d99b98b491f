"""The pass that runs the two guidance halves once for as long as they are equal."""

from impasto.graph.graph import Graph, rebased
from impasto.graph.ops import Op, Pointwise
from impasto.graph.values import Value


def delay_repeats(graph: Graph) -> Graph:
    """Move each repeat past the ops that read nothing but repeated values.

    The prompt's row and the negative's start from one latent. In SD 1 and 2 they stay equal until the first
    cross-attention, so the first residual block and the dearest self-attention run at half the batch.
    """
    single: dict[Value, Value] = {}  # a repeated value -> the same with each image once
    repeated: set[Value] = set()
    ops: list[Op] = []

    def repeat_now(value: Value) -> None:
        if value in single and value not in repeated:
            repeated.add(value)
            ops.append(Pointwise(out=value, x=single[value], repeat=True))

    for op in graph.ops:
        if isinstance(op, Pointwise) and op.options == {"repeat"}:
            repeat_now(op.x)
            single[op.out] = op.x
        elif all(value.root in single and not value.is_reshaped for value in op.operands.values()):
            single[op.out] = op.out.with_images(op.out.images // 2)
            ops.append(op.mapped(lambda value: rebased(value, single[value.root])))
        else:
            for value in op.operands.values():
                repeat_now(value.root)
            ops.append(op)
    for value in graph.outputs.values():
        repeat_now(value)
    return graph.with_ops(ops)
