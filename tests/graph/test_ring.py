"""Properties of the ring of slots, checked by playing a routine's steps with fills as early and as late as allowed."""

import random
from itertools import combinations

import numpy as np
import pytest
from support.graphs import random_graph
from support.running import random_inputs, random_tensors, run_graph

from impasto.backends.cpu.backend import CpuBackend
from impasto.graph.plan import AwaitSlot, Call, FillSlot, make_plan
from impasto.graph.ring import SLOT_NAME, with_ring


def meet(a, b):
    return a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes


@pytest.mark.parametrize("chunk", [None, 1 << 15])
def test_every_call_finds_its_weights_and_the_next_are_on_their_way(chunk):
    for seed in range(60):
        draw, graph = random.Random(seed), random_graph(seed)
        sizes = {op: draw.choice([1, 300, 5000, 20000]) for op in graph.ops if op.weights and draw.random() < 0.8}
        plan = with_ring(make_plan({"main": graph}, "f32", lambda op: ("kernel", 0), chunk_bytes=chunk), sizes)
        routine, filling, arrived = plan.routines["main"], set(), []
        for step in routine.steps():
            if isinstance(step, FillSlot):  # it may write at once, so what it meets is gone
                filling.add(step.segment)
                arrived = [old for old in arrived if not any(meet(old, new) for new in routine.segments[step.segment])]
            elif isinstance(step, AwaitSlot):  # and it may not write until now
                filling.remove(step.segment)
                assert filling or step.segment + 1 == len(routine.segments)
                arrived += routine.segments[step.segment]
            elif isinstance(step, Call):
                places = [each.offset for each in arrived if each.op is step.op and each.nbytes == sizes[step.op]]
                assert places == ([step.weights_offset] if step.op in sizes else []), seed
        assert not filling
        assert not any(meet(a, b) for segment in routine.segments for a, b in combinations(segment, 2))
        others = [buffer for buffer in routine.buffers if buffer.name != SLOT_NAME]
        for each in (each for segment in routine.segments for each in segment):
            end = each.offset + each.nbytes
            assert not any(meet(each, buffer) for buffer in others) and end <= plan.arena_bytes
            assert each.offset >= max(plan.offset(port) + port.nbytes("f32") for port in plan.ports)
            assert chunk is None or each.offset // chunk == (end - 1) // chunk


def test_streamed_weights_give_the_same_bits():
    backend = CpuBackend(2)
    for seed in range(10):
        graph, draw = random_graph(seed), random.Random(seed)
        given = graph, random_tensors(graph, seed, np.float16), random_inputs(graph)
        want, got = run_graph(backend, *given), run_graph(backend, *given, streamed=lambda op, d=draw: d.random() < 0.7)
        for name in want:
            np.testing.assert_array_equal(got[name], want[name])
