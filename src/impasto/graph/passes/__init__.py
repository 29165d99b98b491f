"""Rewrites of a graph. None reads a weight's values, so one result serves every checkpoint of an architecture."""

from impasto.graph.graph import Graph
from impasto.graph.passes.eight_bit_attention import round_attention
from impasto.graph.passes.eight_bits import EightBits, round_products
from impasto.graph.passes.fuse import Accepts, fuse
from impasto.graph.passes.merge import merge_duplicates, merge_linears, merge_maps
from impasto.graph.passes.moments import carry_moments
from impasto.graph.passes.share import delay_repeats


def optimise(graph: Graph, accepts: Accepts, *, hoisted: bool = True, eight_bits: EightBits | None = None) -> Graph:
    """Run the passes in order.

    Duplicates go first, so that sibling linears are seen to share their input. Merging comes before the repeats are
    delayed, so that a merged result is repeated once. Fusion comes late because it hides the ops the others match,
    and moments last, when it is known which op writes each value.
    Without `hoisted`, only linears of one layer are merged: a wider merge keeps its result alive all through the step.
    """
    graph = merge_maps(merge_linears(merge_duplicates(graph), across_layers=hoisted))
    graph = fuse(delay_repeats(graph), accepts)
    graph = round_attention(graph, accepts) if eight_bits and eight_bits.attention else graph
    return carry_moments(round_products(graph, accepts, eight_bits) if eight_bits else graph, accepts)
