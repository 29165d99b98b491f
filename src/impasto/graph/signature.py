"""Names for the work an op does, under which timings and kernel choices are stored."""

from typing import NamedTuple

from impasto.graph.ops import Attention, Op
from impasto.graph.values import Value
from impasto.graph.weight import Weight


class Signature(NamedTuple):
    """Ops with equal signatures do the same work. Ops of one family differ only in batch, size and prompt length."""

    family: str
    size: tuple[int, ...]


def signature(op: Op, *, formats: bool = True) -> Signature:
    """Without `formats`, every weight counts as floats.

    Stored engines and timings hold these words, so an op's name and the names and order of its fields must stay.
    """
    words = [type(op).__name__.lower()]
    for field, setting in op.settings.items():
        if isinstance(setting, Value):
            words.append(f"{field}={setting.channels}{'+' + setting.moments if setting.moments else ''}")
        elif isinstance(setting, Weight):
            words.append(f"{field}={setting.format}" if formats and setting.format != "float" else field)
        elif setting is True or (isinstance(setting, float) and getattr(type(op), field, 0) is None):
            words.append(field)  # a number's size changes no kernel, but whether there is one may
        elif setting and not isinstance(setting, float):
            words.append(f"{field}={setting}")
    words += [f"to {value.dtype}" for value in op.results if value.is_rounded]
    if isinstance(op, Attention):
        return Signature(" ".join(words if op.cross else [*words, "self"]), (op.q.images, op.queries, op.keys))
    source = op.operands["x"]
    return Signature(" ".join(words), (source if source.rows > op.out.rows else op.out).shape[:-1])
