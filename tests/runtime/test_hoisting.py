"""Whatever the rates of a network's inputs, its hoisted routines give what the whole graph gives."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.graphs import random_graph
from support.running import random_inputs, random_tensors, run_graph

from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.passes.hoist import hoist
from impasto.graph.values import Rate
from impasto.runtime.executor import Executor
from impasto.runtime.part_runner import PartRunner
from impasto.runtime.planner import TIME_BLOCK, Planner
from impasto.runtime.stage import Part, PartId, Slot

SEEDS = [seed for seed in range(30) if any(value.name == "x" for value in random_graph(seed).inputs)]


@dataclass(frozen=True, eq=False)
class OneNetwork:
    graph: Graph
    precision = "f32"
    slots = (Slot("net", "f32"),)

    def parts(self):
        return [Part(self.slots[0], self.graph, hoisted=True)]


def with_rates(seed):
    """A random graph whose "x" is the latent, and whose other inputs change at random rates."""
    graph, draw = random_graph(seed), random.Random(seed)
    changes = {"x": {"name": "latent"}, "single": {"rate": draw.choice(list(Rate)[:3])}}
    changes["time"] = {"rate": draw.choice(list(Rate)[:3])}
    rated = {value: replace(value, **changes[value.name]) for value in graph.inputs}
    return graph.mapped(lambda value: rated.get(value, value))


@pytest.mark.parametrize("seed", SEEDS)
def test_hoisted_routines_give_the_whole_graphs_result(seed):
    graph, noise, backend = with_rates(seed), np.random.default_rng(seed), ReferenceBackend()
    rates = {value.name: value.rate for value in graph.inputs}
    tensors, inputs, stage, calls = random_tensors(graph), random_inputs(graph), OneNetwork(graph), TIME_BLOCK + 2
    timed = [name for name, rate in rates.items() if rate == Rate.TIMESTEP]
    timesteps = {name: noise.standard_normal((calls, *inputs[name].shape[1:]), np.float32) for name in timed}
    executor = Executor(Planner(backend), {"net": tensors})
    executor.prepare([stage])
    runner = PartRunner(backend, executor[stage], PartId("net"), 2, timesteps)

    for call, changed in ((0, Rate.JOB), (1, None), (2, Rate.PROMPT), (calls - 1, None)):
        if changed is not None:
            fresh = [name for name, rate in rates.items() if changed <= rate <= Rate.PROMPT]
            inputs |= {name: noise.standard_normal(inputs[name].shape, np.float32) for name in fresh}
            slow = [name for name, rate in rates.items() if rate <= Rate.PROMPT]
            runner.condition([[{name: inputs[name][-image] for name in slow}] for image in (0, 1)], changed)
        runner.run(inputs["latent"], call)
        now = inputs | {name: np.broadcast_to(timesteps[name][call], inputs[name].shape) for name in timed}
        for name, want in run_graph(ReferenceBackend(), graph, tensors, now).items():
            got = executor[stage].program.read(runner.outputs[name])
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)


def test_each_rates_work_is_in_its_own_routine():
    g = Builder()
    job, prompt, time, step = (g.linear(rate.name, g.input(rate.name, 1, 4, rate=rate), 4) for rate in Rate)
    routines = hoist(g.graph(out=g.add(g.add(g.add(job, prompt), time), g.add(step, g.add(job, prompt)))))
    layers = {rate.name: {weight.names[0].split(".")[0] for weight in own.weights} for rate, own in routines.items()}
    assert layers == {"JOB": {"JOB"}, "PROMPT": {"PROMPT"}, "TIMESTEP": {"JOB", "PROMPT", "TIMESTEP"}, "STEP": {"STEP"}}
