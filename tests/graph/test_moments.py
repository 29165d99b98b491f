"""Norms take their statistics from the product before them only where that product can supply them."""

import pytest
from support.graphs import normed_chain, random_graph
from support.running import random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.passes.fuse import fuse
from impasto.graph.passes.moments import carry_moments


def like_a_card(op):
    """Norms stay ops of their own, and products take epilogues."""
    return getattr(op, "affine", None) is None


def carried(graph, accepts=like_a_card):
    return carry_moments(fuse(graph, like_a_card), accepts)


def of_kind(graph, kind):
    return [op for op in graph.ops if isinstance(op, kind)]


def test_layer_norms_fold_away_and_group_norms_read_moments():
    graph = carried(normed_chain(2, 4, 4, 8, 2))
    assert of_kind(graph, ops.Norm) == []
    assert [op.x.moments for op in of_kind(graph, ops.Linear) if op.norm_gain] == ["row", "row"]
    assert [op.x.moments for op in of_kind(graph, ops.GroupNorm)] == ["channel"] * 3
    assert [op.tail.moments for op in of_kind(graph, ops.GroupNorm) if op.tail] == ["channel"]


@pytest.mark.parametrize(
    "accepts",
    [lambda op: not op.out.moments, lambda op: not any(value.moments for value in op.operands.values())],
    ids=["no writer", "no reader"],
)
def test_a_back_end_that_declines_gets_the_graph_as_it_was(accepts):
    graph = fuse(normed_chain(2, 4, 4, 8, 2), like_a_card)
    assert list(map(repr, carry_moments(graph, accepts).ops)) == list(map(repr, graph.ops))


def test_an_input_carries_nothing_and_a_value_carries_one_kind():
    g = Builder()
    x = g.input("x", 1, 4, 4, 8)
    h = g.linear("product", x, 8)
    outputs = {"a": g.group_norm("of_input", x, 2, 1e-5), "b": g.group_norm("of_product", h, 2, 1e-5)}
    graph = carried(g.graph(**outputs, c=g.linear("after", g.layer_norm("second_kind", h), 8)))
    assert [op.x.moments for op in of_kind(graph, ops.GroupNorm)] == [None, "channel"]
    assert len(of_kind(graph, ops.Norm)) == 1


@pytest.mark.parametrize("seed", [None, *range(30)])
def test_results_stay_and_every_carried_value_has_a_product_that_writes_it(seed):
    before = normed_chain(2, 4, 4, 8, 2) if seed is None else random_graph(seed)
    after = carried(before)
    written = {op.out for op in of_kind(after, ops.Conv | ops.Linear)}
    assert {value for op in after.ops for value in op.operands.values() if value.moments} <= written
    assert all(op.x.moments == "row" for op in of_kind(after, ops.Linear) if op.norm_gain)
    given = random_tensors(before), random_inputs(before)
    want, got = (run_graph(ReferenceBackend(), graph, *given, passes=False) for graph in (before, after))
    assert all(relative_error(got[name], want[name]) < 1e-5 for name in want)


def test_the_back_end_is_asked_about_a_product_with_all_its_fusions():
    g = Builder()
    h = g.linear("first", g.input("x", 1, 4, 8), 8)
    h = g.linear("second", g.layer_norm("norm1", h), 8)
    graph = g.graph(out=g.linear("third", g.layer_norm("norm2", h), 8))

    def one_or_the_other(op):
        return not (op.norm_gain and op.out.moments)

    linears = of_kind(carried(graph, one_or_the_other), ops.Linear)
    assert [op.norm_gain is not None for op in linears] == [False, True, False]
    assert all(map(one_or_the_other, linears))
