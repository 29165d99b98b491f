"""Properties of memory plans, checked from their offsets alone and not from the planner's own lifetimes."""

import math
import random
import zlib
from itertools import combinations

import pytest
from support.graphs import random_graph, split_once

from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.plan import make_plan
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder

ALIGNMENT = 256  # what cuBLASLt and cuDNN ask for


def no_scratch(op):
    return "kernel", 0


def some_scratch(op):
    return "kernel", zlib.crc32(op.name.encode()) % 3 * 1111


def replay(plan, routine):
    """Asserts that nothing in use is overwritten. Returns the most bytes ever in use, which no plan can beat."""

    def span(value):
        return plan.offset(value), plan.offset(value) + value.nbytes(plan.precision)

    calls = plan.routines[routine].calls
    last_read = {value.root: index for index, call in enumerate(calls) for value in call.op.operands.values()}
    live, peak = set(plan.ports), 0
    for index, call in enumerate(calls):
        op = call.op
        assert all(value.root in live for value in op.operands.values())
        donor = op.operands.get(op.in_place)
        if donor and donor not in plan.ports and plan.offset(donor) == plan.offset(op.out):
            assert last_read[donor] == index
            assert [value.root for value in op.operands.values()].count(donor) == 1
            live.remove(donor)
        live.add(op.out)
        spans = [span(value) for value in live]
        if call.scratch_bytes:
            spans.append((call.scratch_offset, call.scratch_offset + call.scratch_bytes))
        assert all(start % ALIGNMENT == 0 and end <= plan.arena_bytes for start, end in spans)
        assert all(a[1] <= b[0] or b[1] <= a[0] for a, b in combinations(spans, 2)), op.name
        peak = max(peak, sum(math.ceil((end - start) / ALIGNMENT) * ALIGNMENT for start, end in spans))
        live = {value for value in live if value in plan.ports or last_read.get(value, 0) > index}
    return peak


def test_random_plans_are_sound_and_tight():
    for seed in range(400):
        draw = random.Random(seed)
        graph = random_graph(seed, steps=draw.choice([10, 40, 80]))
        if seed % 3:
            graph = optimise(graph, lambda op, draw=draw: draw.random() < 0.7)
        plan = make_plan({"main": graph}, draw.choice(["f32", "f16"]), draw.choice([no_scratch, some_scratch]))
        assert plan.arena_bytes <= 1.35 * replay(plan, "main"), seed


def test_routines_never_disturb_each_others_ports():
    for seed in range(100):
        graph = optimise(random_graph(seed), lambda op: True)
        once, each = split_once(graph, "x")
        plan = make_plan({"once": once, "each": each}, "f16", some_scratch, list(once.outputs.values()))
        assert {*once.outputs.values(), *each.inputs, *each.outputs.values()} <= set(plan.ports)
        replay(plan, "once")
        replay(plan, "each")
        hoisted = [value.nbytes("f16") for value in once.outputs.values()]
        assert sum(hoisted) <= plan.conditioning_bytes <= sum(hoisted) + ALIGNMENT * len(hoisted)


@pytest.mark.parametrize(
    "build",
    [
        lambda: unet(ARCHITECTURES["sd15"].unet, 1, 64, 64, 77, paired=True),
        lambda: unet(ARCHITECTURES["sdxl"].unet, 2, 115, 81, 154, paired=True),
        lambda: vae_decoder(ARCHITECTURES["sd15"].vae, 1, 128, 128),
    ],
    ids=["sd15", "sdxl", "decoder"],
)
@pytest.mark.parametrize("fused", [False, True])
def test_real_networks_are_planned_close_to_the_lower_bound(build, fused):
    plan = make_plan({"main": optimise(build(), lambda op: fused)}, "f16", no_scratch)
    assert plan.arena_bytes <= 1.15 * replay(plan, "main")


def test_an_op_works_in_place_only_on_a_temporary_that_dies_there():
    g = Builder()
    x = g.input("x", 1, 4, 4, 8)
    from_input = g.group_norm("a", x, 2, 1e-5)
    in_place = g.group_norm("b", from_input, 2, 1e-5)
    beside = g.group_norm("c", in_place, 2, 1e-5)
    plan = make_plan({"main": g.graph(out=g.add(beside, in_place))}, "f32", no_scratch)
    assert plan.offset(x) != plan.offset(from_input) == plan.offset(in_place) != plan.offset(beside)


def test_the_replay_notices_an_overlap():
    g = Builder()
    first = g.linear("a", g.input("x", 1, 4, 8), 8)
    second = g.linear("b", first, 8)
    plan = make_plan({"main": g.graph(out=g.add(first, second))}, "f32", no_scratch)
    plan.offsets[second] = plan.offsets[first]
    with pytest.raises(AssertionError):
        replay(plan, "main")
