"""Whole networks and jobs: limits on one allocation and on one launch, switching weights, tuning and the demo."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.bands import banded_error, overlaid, spilled
from support.internals import set_constants
from support.opencl import H100, PHONE, recorded_allocations
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

import impasto
from impasto.backends.opencl import choices
from impasto.backends.opencl.backend import OpenClBackend
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.packing import pieces
from impasto.backends.reference.backend import ReferenceBackend
from impasto.backends.weight_store import weight_uses
from impasto.errors import OutOfMemoryError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.builder import Builder
from impasto.graph.ops import Conv, Linear
from impasto.graph.plan import make_plan
from impasto.models.config import VaeConfig
from impasto.models.vae import vae_decoder
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.runtime.planner import Planner
from impasto.tensors.quantised import quantised
from impasto.tensors.stored import ArrayTensor

MIB = 1 << 20


@cache
def decoder():
    graph = vae_decoder(VaeConfig((16, 48), blocks=1, groups=8), 1, 8, 8)
    given = graph, random_tensors(graph, dtype=np.float16), random_inputs(graph)
    return given, run_graph(ReferenceBackend(), *given, passes=False)["pixels"]


def assert_decodes(backend):
    given, want = decoder()
    assert relative_error(run_graph(backend, *given)["pixels"], want) < LIMITS["f32"]
    assert backend.take_notes() == []


def test_the_demo_model_draws_what_the_reference_draws(device):
    def draw(name):
        notes = []
        with impasto.Pipeline.load(device=name) as pipe:
            result = pipe.generate("a red circle", width=32, height=32, steps=2, seed=3, on_event=notes.append)
        assert not [note for note in notes if "takes over" in str(note)]
        return np.asarray(result.images[0], float)

    assert np.abs(draw(f"opencl:{device.index}") - draw("reference")).max() <= 1


@pytest.mark.parametrize(
    "where", [pytest.param("pocl", marks=pytest.mark.full), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_demo_model_draws_what_was_asked_and_repeats_it(device, where):
    from support.pictures import describe

    with impasto.Pipeline.load(device=f"opencl:{device.index}") as pipe:
        settings = {"width": 128, "height": 128, "steps": 10, "seed": 7}
        first, again = (
            np.asarray(pipe.generate("a yellow star on a black background", **settings).images[0]) for _ in range(2)
        )
    assert describe(first) == ("black", [("yellow", "star")])
    np.testing.assert_array_equal(first, again)


def test_weights_and_arena_are_cut_to_the_largest_allocation(device):
    limit = 16 * 16 * 48 * 4  # the largest value fills a buffer, as SD 1.5's does 256 MiB
    backend = OpenClBackend(replace(device, largest_allocation=limit))
    with recorded_allocations() as sizes:
        assert_decodes(backend)
    assert max(sizes) == limit < backend.arena_bytes

    g = Builder()
    x = g.input("x", 1, 5, 96)
    k, v = g.linear("k", x, 200), g.linear("v", x, 200)
    graph = g.graph(out=g.attention(k, k, v, heads=2), gated=g.activate(g.linear("wide", x, 600), "geglu"))
    given = graph, random_tensors(graph, dtype=np.float16), random_inputs(graph)
    with recorded_allocations() as sizes:
        got, want = run_graph(backend, *given), run_graph(ReferenceBackend(), *given)
    assert all(relative_error(got[name], want[name]) < LIMITS["f32"] for name in want)
    assert max(sizes) <= limit < 2 * 96 * 400


@pytest.mark.parametrize("cut", [overlaid, spilled])
def test_bands_and_streamed_weights_give_the_whole_result(backend, cut):
    def plain(op):
        return "direct plain" if isinstance(op, Conv | Linear) else backend.kernels(op, "f32")[0]

    for seed in range(2):
        assert banded_error(backend, cut, seed, kernel=plain, streamed=lambda op: True) < 2e-5


def test_a_streamed_weight_may_be_in_pieces(device, monkeypatch):
    backend, g = OpenClBackend(device), Builder()
    graph = g.graph(out=g.activate(g.linear("wide", g.linear("first", g.input("x", 1, 5, 8), 64), 600), "geglu"))
    tensors = quantised(random_tensors(graph, dtype=np.float16), "q8_0")
    want = run_graph(ReferenceBackend(), graph, tensors, random_inputs(graph))["out"]
    set_constants(monkeypatch, opencl_piece_bytes=1 << 14)
    got = run_graph(backend, graph, tensors, random_inputs(graph), streamed=lambda op: True)["out"]
    assert relative_error(got, want) < LIMITS["f16"]


def test_a_value_that_no_buffer_holds_is_refused(device):
    with pytest.raises(OutOfMemoryError, match="smaller size"):
        assert_decodes(OpenClBackend(replace(device, largest_allocation=32 << 10)))


@pytest.mark.parametrize("limit", [1024 * MIB, 256 * MIB])
def test_sd15_at_512_needs_no_buffer_above_a_phones_limit(limit):
    """test_opencl_full_size.py runs the same decode."""
    planner = Planner(OpenClBackend(replace(PHONE, largest_allocation=limit)))
    for stage in (
        VaeStage(ARCHITECTURES["sd15"], "f32", 64, 64),
        DenoiserStage(ARCHITECTURES["sd15"], "f32", 1, 64, 64, (DenoiserCall(77, True),)),
    ):
        planned = planner.plan(stage)
        buffers = [buffer for routine in planned.plan.routines.values() for buffer in routine.buffers]
        assert all(buffer.offset // limit == (buffer.end - 1) // limit for buffer in buffers)
        for use in weight_uses(planned.ops):
            assert all(
                (piece.end - piece.first) * 4 * use.weight.size // use.weight.shape[0] <= limit
                for piece in pieces(use, "float32", limit)
            )


@pytest.mark.parametrize("chip", [H100, pytest.param(PHONE, marks=pytest.mark.full)], ids=lambda chip: chip.name)
def test_the_compute_buffer_meets_the_cpus_limits(chip):
    limits = {("sd15", 256): 22, ("sd15", 384): 40, ("sd15", 512): 64, ("sdxl", 384): 40, ("sdxl", 1024): 210}
    stages = {
        key: DenoiserStage(ARCHITECTURES[key[0]], "f32", 1, key[1] // 8, key[1] // 8, (DenoiserCall(77, False),))
        for key in limits
    }
    limits["sd15", "vae"], stages["sd15", "vae"] = 320, VaeStage(ARCHITECTURES["sd15"], "f32", 64, 64)
    for key, stage in stages.items():
        plan = Planner(OpenClBackend(chip)).plan(stage).plan
        assert plan.arena_bytes - plan.conditioning_bytes <= limits[key] * MIB, key


def test_remembered_choices_are_those_of_the_cost_model():
    backend = OpenClBackend(H100)
    planned = Planner(backend).plan(DenoiserStage(ARCHITECTURES["sd15"], "f32", 1, 9, 12, (DenoiserCall(77, True),)))
    assert all(call.kernel == choices.kernels(call.op, H100, "auto")[0] for call in planned.plan.calls())


def test_long_launches_are_cut_up(backend, monkeypatch):
    import pyopencl as cl

    offsets, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *given: offsets.append(given[4]) or enqueue(*given))
    monkeypatch.setattr(OpenClDevice, "flops_per_launch", 5e4)
    assert_decodes(backend)
    assert sum(map(bool, offsets)) > len(offsets) / 2


def test_switching_weights_repacks_only_what_differs(backend):
    g = Builder()
    graph = g.graph(out=g.linear("second", g.linear("first", g.input("x", 3, 8), 8), 4))
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    other = tensors | {"second.weight": ArrayTensor(-tensors["second.weight"].read())}
    want = run_graph(ReferenceBackend(), graph, other, inputs)["out"]

    plan = make_plan({"main": graph}, "f32", lambda op: ("direct plain", 0))
    backend.resize_arena(plan.arena_bytes)
    weights = backend.load(tensors, "f32")
    program = backend.bind(plan, weights)
    assert weights.nbytes == backend.weights_bytes(graph.ops, "f32", tensors)
    tensors["first.weight"].read_into = None
    assert not weights.replace(random_tensors(graph, dtype=np.float32))
    assert weights.replace(other)
    program.write(graph.inputs[0], inputs["x"])
    program.run("main")
    assert relative_error(program.read(graph.outputs["out"]), want) < LIMITS["f32"]


def test_kernels_are_timed(backend):
    g = Builder()
    (op,) = g.graph(out=g.linear("only", g.input("x", 3, 8), 8)).ops
    assert backend.measure(op, ["direct plain"], "f32")["direct plain"] > 0
