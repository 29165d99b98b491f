"""Each pass leaves the result alone and does what it claims."""

import random
from collections import Counter

import numpy as np
import pytest
from support.graphs import random_graph, small_transformers, split_once, transformer_block
from support.running import random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.reference.backend import ReferenceBackend
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.graph import ops
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.passes.formats import assign_formats
from impasto.graph.passes.fuse import fuse
from impasto.graph.passes.hoist import hoist, repeat_batch
from impasto.graph.passes.merge import MAX_STACK_ELEMENTS, merge_duplicates, merge_linears
from impasto.graph.passes.share import delay_repeats
from impasto.graph.plan import make_plan
from impasto.graph.signature import signature
from impasto.graph.values import Rate
from impasto.models.clip import clip
from impasto.models.config import ClipConfig, Level, UNetConfig, VaeConfig
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder

LEVELS = (Level(16, 2, (1,), (1, 1)), Level(32, 2, (2,), (0, 1)))
SD1 = UNetConfig(LEVELS, (1, 0), context_width=24, time_width=32, groups=4, guidance_width=8)
SDXL = UNetConfig(LEVELS, (1, 0), context_width=24, time_width=32, groups=4, added_width=20)
VAE = VaeConfig((8, 16), blocks=1, groups=4)
GRAPHS = {
    "sd1": unet(SD1, 2, 5, 6, 7, paired=True),
    "sdxl": unet(SDXL, 1, 4, 4, 7, paired=True),
    "decoder": vae_decoder(VAE, 2, 3, 4),
    "encoder": vae_encoder(VAE, 1, 6, 8),
    "transformer": transformer_block(),
    **small_transformers(images=2),
    "clip": clip(ClipConfig(16, 2, 32, 2, "quick_gelu", 0, projection_width=8), 1, 1, normed=False),
}
FUSED = ("tail", "affine", "silu", "upsample", "image_bias", "residual", "activation")


def everything(op):
    return True


PASSES = {
    "merge_duplicates": merge_duplicates,
    "merge_linears": merge_linears,
    "delay_repeats": delay_repeats,
    "fuse": lambda graph: fuse(graph, everything),
    "optimise": lambda graph: optimise(graph, everything),
    "optimise unhoisted": lambda graph: optimise(graph, everything, hoisted=False),
}


def run(graph, tensors, inputs):
    return run_graph(ReferenceBackend(), graph, tensors, inputs, passes=False)


def assert_same(before, after):
    tensors, inputs = random_tensors(before), random_inputs(before)
    want, got = run(before, tensors, inputs), run(after, tensors, inputs)
    assert got.keys() == want.keys()
    assert all(relative_error(got[name], want[name]) < 2e-5 for name in want)
    for op in after.ops:
        assert all(value.base is None or field in op.takes_views for field, value in op.operands.items())


def fusions(op):
    fusable = isinstance(op, ops.Conv | ops.Linear | ops.GroupOp)
    return {(type(op).__name__, field) for field in FUSED if fusable and getattr(op, field, None)}


def kinds(graph):
    return Counter(type(op) for op in graph.ops)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("rewrite", PASSES)
def test_a_pass_keeps_a_networks_result(rewrite, name):
    assert_same(GRAPHS[name], PASSES[rewrite](GRAPHS[name]))


@pytest.mark.parametrize("rewrite", PASSES)
def test_a_pass_keeps_a_random_graphs_result(rewrite):
    for seed in range(100):
        graph = random_graph(seed)
        assert_same(graph, PASSES[rewrite](graph))


@pytest.mark.parametrize("seed", range(12))
def test_any_choice_of_fusions_keeps_the_result_and_is_obeyed(seed):
    offered = sorted({(kind, field) for kind in ("Conv", "Linear", "GroupNorm", "GroupStats") for field in FUSED})
    allowed = set(random.Random(seed).sample(offered, 18))
    for graph in (GRAPHS["sd1"], GRAPHS["decoder"], *(random_graph(1000 + 10 * seed + n) for n in range(10))):
        fused = optimise(graph, lambda op: fusions(op) <= allowed)
        assert all(fusions(op) <= allowed for op in fused.ops)
        assert_same(graph, fused)


def test_the_time_embedding_is_activated_once():
    def activations(graph):
        return sum(getattr(op, "activation", None) == "silu" and op.name.endswith("linear_2") for op in graph.ops)

    assert (activations(GRAPHS["sd1"]), activations(merge_duplicates(GRAPHS["sd1"]))) == (8, 1)


@pytest.mark.parametrize(
    ("across_layers", "stacks"),
    [(True, {("to_q", 3): 7, ("to_k", 14): 1, ("time_emb_proj", 8): 1}), (False, {("to_q", 3): 7, ("to_k", 2): 7})],
)
def test_linears_that_share_an_input_are_stacked(across_layers, stacks):
    graph = merge_linears(merge_duplicates(GRAPHS["sd1"]), across_layers=across_layers)
    names = [weight.names for weight in graph.weights if len(weight.names) > 1 and len(weight.shape) == 2]
    assert Counter((stack[0].split(".")[-2], len(stack)) for stack in names) == stacks


def _projections(count, width):
    """Attentions whose keys and values all come from one input."""
    g = Builder()
    x = g.input("x", 1, 2, width)
    return g.graph(
        **{f"out{n}": g.attention(x, *(g.linear(f"{name}{n}", x, width) for name in "kv"), 1) for n in range(count)}
    )


def test_a_stack_stays_well_within_32_bit_indices():
    """FLUX.1's modulations come to as much."""
    graph = _projections(171, 3072)
    matrices = [weight for weight in merge_linears(graph).weights if len(weight.shape) == 2]
    assert sum(weight.size for weight in matrices) == 342 * 3072**2 > 2**31
    assert max(weight.size for weight in matrices) <= MAX_STACK_ELEMENTS <= 2**30
    assert len(matrices) == 25


def test_only_weights_of_one_format_are_stacked():
    graph = merge_linears(assign_formats(_projections(2, 32), {"k0.weight": "q8_0", "v1.weight": "q8_0"}))
    stacks = {weight.names: weight.format for weight in graph.weights if len(weight.shape) == 2}
    assert stacks == {("k0.weight", "v1.weight"): "q8_0", ("v0.weight", "k1.weight"): "float"}


def test_a_transformers_modulations_and_gates_are_fused_and_its_projections_stacked():
    graph = optimise(GRAPHS["transformer"], everything)
    stacks = {tuple(name.split(".")[0] for name in weight.names) for weight in graph.weights if len(weight.names) > 1}
    assert stacks == {("modulation", "scale"), ("q", "k", "v"), ("w3", "w1")}
    assert [op.name for op in graph.ops if isinstance(op, ops.Linear) and op.gate] == ["out"]
    assert sum(isinstance(op, ops.Norm) and op.scale is not None for op in graph.ops) == 2


@pytest.mark.parametrize("f16", [False, True])
@pytest.mark.parametrize(("name", "most_handed"), [("flux1", 58), ("flux2-klein-4b", 4), ("z-image", 3)])
def test_a_published_transformers_step_is_fused_and_is_handed_few_vectors(name, most_handed, f16):
    routines = hoist(optimise(published()[name][0].denoiser(DenoiserShape(1, 16, 16, 32, f16=f16)), everything))
    step, counts = routines[Rate.STEP].ops, kinds(routines[Rate.STEP])
    assert len(routines[Rate.TIMESTEP].outputs) <= most_handed
    assert counts[ops.Rope] == 0
    assert f16 or counts[ops.Pointwise] == 0
    assert counts[ops.CopyTokens] <= 3 + sum(isinstance(op, ops.Linear) and op.lead is not None for op in step)


def test_guidance_halves_share_the_work_before_the_first_cross_attention():
    graph = delay_repeats(GRAPHS["sd1"])
    attentions = [op for op in graph.ops if isinstance(op, ops.Attention)]
    assert [op.out.images for op in attentions] == [2] + [4] * 13
    assert [op.out.images for op in graph.ops if isinstance(op, ops.Conv)][:4] == [2, 2, 2, 4]


def test_sdxl_halves_part_where_the_pooled_prompt_enters():
    graph = delay_repeats(GRAPHS["sdxl"])
    assert [op.out.images for op in graph.ops if isinstance(op, ops.Conv)][:3] == [1, 1, 2]


def test_fusion_leaves_no_cheap_op_in_a_unet():
    before = delay_repeats(merge_duplicates(GRAPHS["sd1"]))
    after = fuse(before, everything)
    left = set(kinds(after))
    assert left == {ops.Conv, ops.Linear, ops.GroupStats, ops.Norm, ops.Attention, ops.Pointwise}
    assert all(op.repeat for op in after.ops if isinstance(op, ops.Pointwise))
    assert kinds(after)[ops.Conv] == kinds(before)[ops.Conv]


def test_a_back_end_that_takes_no_fusion_gets_none():
    graph = GRAPHS["sd1"]
    assert fuse(graph, lambda op: not fusions(op)).ops == graph.ops


def test_a_result_that_is_read_twice_is_not_computed_twice():
    g = Builder()
    y = g.linear("a", g.input("x", 1, 3, 4), 4)
    assert kinds(fuse(g.graph(plain=y, activated=g.silu(y)), everything)) == {ops.Linear: 1, ops.Pointwise: 1}


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_hoisting_moves_prompt_and_time_work_out_and_keeps_the_result(name):
    plain = GRAPHS[name]
    graph = optimise(plain, everything)
    once, each = split_once(graph, "latent")
    assert len(once.ops) + len(each.ops) == len(graph.ops)
    outside = {name for weight in once.weights for name in weight.names}
    words = ("attn2.to_k", "attn2.to_v", "time_emb", "add_embedding")
    assert outside == {weight.names[0] for weight in plain.weights if any(word in weight.names[0] for word in words)}

    tensors, inputs = random_tensors(plain), random_inputs(plain)
    backend, plan = ReferenceBackend(), make_plan({"once": once, "each": each}, "f32", lambda op: ("numpy", 0))
    backend.resize_arena(plan.arena_bytes)
    program = backend.bind(plan, backend.load(tensors, "f32"))
    for value in {*once.inputs, *each.inputs} - {*once.outputs.values()}:
        program.write(value, inputs[value.name])
    program.run("once")
    for _ in range(2):  # a step must leave the hoisted results as they were
        program.run("each")
        got = program.read(each.outputs["prediction"])
        assert relative_error(got, run(plain, tensors, inputs)["prediction"]) < 2e-5


def test_a_repeated_batch_equals_separate_calls():
    plain = GRAPHS["sd1"]
    tensors, calls = random_tensors(plain), [random_inputs(plain, seed) for seed in range(3)]
    joined = {name: np.concatenate([inputs[name] for inputs in calls]) for name in calls[0]}
    got = run(repeat_batch(optimise(plain, everything), 3), tensors, joined)["prediction"]
    assert relative_error(got, np.concatenate([run(plain, tensors, inputs)["prediction"] for inputs in calls])) < 2e-5


def test_signatures_keep_their_family_across_sizes():
    small, large = (optimise(unet(SD1, *size), everything).ops for size in ((1, 4, 4, 7), (3, 8, 12, 14)))
    assert [signature(op).family for op in small] == [signature(op).family for op in large]
    assert all(signature(a).size != signature(b).size for a, b in zip(small, large, strict=True))
