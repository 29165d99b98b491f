"""Joins and slices along tokens that the memory planner makes free, and what the published steps are left with."""

import random

import pytest
from support.running import random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.reference.backend import ReferenceBackend
from impasto.backends.reference.kernels import evaluate
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.passes.hoist import hoist
from impasto.graph.plan import make_plan
from impasto.graph.values import Rate
from impasto.pipeline.conditioning.reference import ReferenceWiring


def token_graph(seed):
    """Values are joined twice, with themselves and with their own slices, and worked on in place meanwhile."""
    draw, g = random.Random(seed), Builder()
    values = [g.input("x", 1, draw.randint(1, 5), draw.choice([32, 64]))]
    for step in range(25):
        x, other = (draw.choice(values[-3:] * 3 + values) for _ in range(2))
        match draw.randrange(5):
            case 0 | 1 if x.tokens + other.tokens < 40:
                values.append(g.join_tokens(x, other))
            case 2:
                first = draw.randrange(x.tokens)
                values.append(g.slice_tokens(x, first, draw.randint(1, x.tokens - first)))
            case 3:
                values.append(g.add(x, g.linear(f"op{step}", x, x.channels)))
            case _:
                values.append(g.activate(x, "tanh"))
    return g.graph(**{f"out{n}": value for n, value in enumerate([values[-1], *draw.sample(values[1:-1], 2)])})


def copied_tokens(graph, precision="bf16"):
    """For each run that an op has to move, its tokens."""
    plan, moved = make_plan({"main": graph}, precision, lambda op: ("kernel", 0)), []

    def address(value, token):
        return plan.offset(value) + token * value.stride * value.item_bytes(precision)

    for op in graph.ops:
        runs = op.runs() if isinstance(op, ops.CopyTokens) else []
        runs += [("lead", 0, 0, op.lead.tokens)] if isinstance(op, ops.Linear) and op.lead else []
        moved += [n for field, a, b, n in runs if address(op.operands[field], a) != address(op.out, b)]
    return moved


def test_runs_in_place_leave_the_result_alone():
    runs = moved = 0
    for seed in range(100):
        graph = token_graph(seed)
        tensors, inputs = random_tensors(graph), random_inputs(graph)
        apart = {value: inputs[value.name] for value in graph.inputs}
        for op in graph.ops:  # with no memory shared
            weights = {field: tensors[weight.names[0]].read() for field, weight in op.weights.items()}
            apart[op.out] = evaluate(op, weights | {field: apart[value] for field, value in op.operands.items()})
        got = run_graph(ReferenceBackend(), graph, tensors, inputs)
        assert all(relative_error(got[name], apart[value]) < 1e-5 for name, value in graph.outputs.items()), seed
        runs += sum(len(op.runs()) for op in graph.ops if isinstance(op, ops.CopyTokens))
        moved += len(copied_tokens(graph, "f32"))
    assert 0 < moved < 0.8 * runs


@pytest.mark.parametrize(
    ("name", "references"),
    [("flux2-klein-4b", ()), ("flux3-klein", ()), ("qwen-image-2.1", ()), ("krea2", ()), ("qwen-image", (64,))],
)
def test_a_published_step_seldom_moves_or_rotates_the_picture_by_itself(name, references):
    architecture, training = published()[name]
    architecture = architecture.for_variant("edit-2511" if references else training.variant)
    rewrites = [ReferenceWiring(references).rewrite()] if references else []
    side = 8 * architecture.patch
    graph = architecture.denoiser(DenoiserShape(1, side, side, 16, references=references), rewrites)
    step = hoist(optimise(graph, lambda op: True))[Rate.STEP]
    assert not any(isinstance(op, ops.Rope) for op in step.ops)
    assert not any(isinstance(op, ops.Pointwise) and op.activation == "silu" for op in step.ops)
    assert sum(tokens >= 64 for tokens in copied_tokens(step)) <= 2 + len(references)


@pytest.mark.full
def test_qwen_image_21_keeps_only_the_keys_and_values_of_references():
    architecture = published()["qwen-image-2.1"][0]
    with_them, without = (
        optimise(architecture.denoiser(DenoiserShape(1, 8, 8, 16, references=references)), lambda op: True)
        for references in ((64,), ())
    )
    kept = hoist(with_them)[Rate.PROMPT].outputs.values()
    assert sum(value.channels for value in kept) == 2 * architecture.config.width * architecture.config.blocks
    assert set(with_them.weights) == set(without.weights)
