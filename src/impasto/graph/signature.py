"""Names for the work an op does, under which timings and kernel choices are stored."""

from typing import NamedTuple

from impasto.graph.ops import Attention, Op
from impasto.graph.values import Value
from impasto.graph.weight import Weight


class Signature(NamedTuple):
    """Ops with equal signatures do the same work. Ops of one family differ only in batch, size and prompt length."""

    family: str
    size: tuple[int, ...]


def signature(op: Op) -> Signature:
    words = [type(op).__name__.lower()]
    for field, setting in vars(op).items():
        if isinstance(setting, Value):
            words.append(f"{field}={setting.channels}{'+' + setting.moments if setting.moments else ''}")
        elif isinstance(setting, Weight) or setting is True:
            words.append(field)
        elif setting and not isinstance(setting, float):
            words.append(f"{field}={setting}")
    if isinstance(op, Attention):
        # Self-attention's keys grow with the picture and cross-attention's do not: they are tuned apart.
        words.append("self" if op.q.shape == op.k.shape else "cross")
        return Signature(" ".join(words), (op.q.images, op.queries, op.keys))
    source = op.operands["x"]
    return Signature(" ".join(words), (source if source.rows > op.out.rows else op.out).shape[:-1])
