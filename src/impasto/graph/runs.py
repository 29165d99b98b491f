"""Finds the values that can lie within others, so that joining and slicing them along tokens moves nothing."""

from collections.abc import Collection, Iterator

from impasto.graph.graph import Band, Graph
from impasto.graph.ops import CopyTokens, Linear, Op
from impasto.graph.values import ALIGNMENT, Precision, Value


def runs_in_place(graph: Graph, precision: Precision, ports: Collection[Value]) -> dict[Value, Band]:
    """Each such value as a band of the outermost one. The copies stay in the graph, and find their work done.

    Only a single image's tokens are one run of memory. A port has its own place, though others may lie within it.
    """
    found: dict[Value, Band] = {}
    for part, band in (pair for op in graph.ops for pair in _runs(op)):
        both = part, band.whole
        if part in found or part in ports or any(each.base or each.dtype or each.moments for each in both):
            continue
        if {(len(each.shape), each.images) for each in both} == {(3, 1)}:
            found |= {} if band.start * part.item_bytes(precision) % ALIGNMENT else {part: band}

    def outermost(band: Band) -> Band:
        around = found.get(band.whole)
        return outermost(Band(around.whole, around.first + band.first)) if around else band

    return {part: outermost(band) for part, band in found.items()}


def _runs(op: Op) -> Iterator[tuple[Value, Band]]:
    if isinstance(op, Linear) and op.lead:
        yield op.lead, Band(op.out, 0)
    elif isinstance(op, CopyTokens) and op.more is None:
        yield op.out, Band(op.x, op.first)
    elif isinstance(op, CopyTokens):
        for field, _, target, count in op.runs():
            if count == op.operands[field].tokens:
                yield op.operands[field], Band(op.out, target)
