"""The back end's own duties: choices, weights, memory, signals and errors."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.graphs import split_once
from support.op_cases import KINDS, random_op
from support.running import random_inputs, random_tensors, run_graph

from impasto.backends.cpu import extension
from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.processor import processor_name, usable_cpus
from impasto.errors import DeviceError, ModelError, RequestError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.builder import Builder
from impasto.graph.ops import Conv
from impasto.graph.passes import optimise
from impasto.graph.plan import make_plan
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.tensors.stored import ArrayTensor

MIB = 1 << 20


def accepts(backend):
    return lambda op: backend.accepts(op, "f32")


def plan_for(backend, graphs, conditioning=(), precision="f32"):
    def choose(op):
        kernel = backend.kernels(op, precision)[0]
        return kernel, backend.scratch_bytes(op, kernel, precision)

    return make_plan(graphs, backend.storage(precision), choose, conditioning)


def bind(backend, graph, weights):
    plan = plan_for(backend, {"main": optimise(graph, accepts(backend))})
    backend.resize_arena(plan.arena_bytes)
    return backend.bind(plan, weights)


def small_graph():
    """A filter bank, a stack of three matrices and a gated one, none of which fills its panels."""
    g = Builder()
    x = g.conv("conv", g.input("x", 1, 5, 6, 7), 20)
    x = g.attention(*(g.linear(name, x, 20) for name in "qkv"), heads=2)
    return g.graph(out=g.activate(g.linear("gated", x, 26), "geglu"))


def result(program, graph):
    source, out = program.plan.ports
    program.write(source, random_inputs(graph)["x"])
    program.run("main")
    return program.read(out)


def conv(side, channels, **options):
    g = Builder()
    return g.graph(out=g.conv("conv", g.input("x", 2, side, side, channels), channels, **options)).ops[0]


def test_a_forced_mode_narrows_the_kernels_and_the_fingerprint():
    backends = {mode: CpuBackend(1, mode) for mode in ("auto", "winograd", "direct", "im2col")}
    stored_under = (
        f"cpu {processor_name()}, {extension.choose_isa().name}, 1 thread"  # users' engines hang on this wording
    )
    assert [backend.fingerprint for backend in backends.values()] == [
        stored_under,
        *(f"{stored_under}, {mode} convolution" for mode in ("winograd", "direct", "im2col")),
    ]
    assert sorted(backends["winograd"].kernels(conv(8, 8), "f32")) == ["winograd2", "winograd4", "winograd6"]
    assert backends["winograd"].kernels(conv(8, 8, stride=2), "f32") == ["direct"]
    assert backends["direct"].kernels(conv(8, 8), "f32") == ["direct"]
    assert backends["im2col"].kernels(conv(8, 8, stride=2), "f32") == ["im2col"]


def test_auto_picks_larger_squares_for_larger_pictures():
    first = [CpuBackend(1).kernels(conv(side, 640), "f32")[0] for side in (1, 4, 8, 128)]
    assert first == ["direct", "winograd2", "winograd4", "winograd6"]


@pytest.mark.parametrize("kind", KINDS)
def test_measure_times_every_kernel(kind):
    backend = CpuBackend(2, "winograd")
    for seed, precision in enumerate(backend.precisions):
        op = random_op(kind, seed, backend)
        seconds = backend.measure(op, backend.kernels(op, precision), precision)
        assert list(seconds) == list(backend.kernels(op, precision))
        assert min(seconds.values()) > 0


@pytest.mark.parametrize(("stride", "upsample", "source"), [(1, False, 1024), (2, False, 2048), (1, True, 512)])
def test_measure_times_only_a_band_of_a_large_picture(stride, upsample, source):
    """The whole output would take 16 TiB."""
    x, out = Value("x", (1, source << 20, source, 4)), Value("out", (1, 1 << 30, 1024, 4))
    weights = {"weight": Weight(("w",), (4, 4, 3, 3)), "bias": Weight(("bias",), (4,))}
    op = Conv(out=out, x=x, stride=stride, upsample=upsample, **weights)
    assert CpuBackend(2).measure(op, ["direct"], "f32")["direct"] > 0


def test_16_bit_activations_halve_the_arena():
    backend = CpuBackend(1)
    graphs = {"all": optimise(vae_decoder(ARCHITECTURES["sd15"].vae, 1, 64, 64), accepts(backend))}
    sizes = {
        precision: plan_for(backend, graphs, precision=precision).arena_bytes for precision in ("f32", "f16", "bf16")
    }
    assert sizes["f16"] == sizes["bf16"] == pytest.approx(sizes["f32"] / 2, rel=0.01)


@pytest.mark.parametrize(
    ("name", "auto", "convolutions", "linear"),
    [
        ("avx512", "f32", ["winograd6", "winograd4"], "strassen"),
        ("avx512_bf16", "f32", ["winograd6", "winograd4"], "native"),
        ("amx", "bf16", ["direct", "im2col"], "native"),
    ],
)
def test_only_amx_makes_bfloat16_the_default_and_displaces_winograd(monkeypatch, name, auto, convolutions, linear):
    monkeypatch.setattr(extension.native, "instruction_sets", lambda: [FakeIsa(name, True, True)])
    monkeypatch.delenv("IMPASTO_CPU_ISA", raising=False)
    backend, g = CpuBackend(1), Builder()
    assert backend.precisions[0] == auto
    assert [backend.kernels(conv(side, 640), "bf16")[0] for side in (128, 8)] == convolutions
    (layer,) = g.graph(out=g.linear("layer", g.input("x", 2, 256, 1280), 1280)).ops
    assert backend.kernels(layer, "bf16")[0] == linear


@pytest.mark.parametrize(
    ("name", "model", "asked", "denoiser", "vae"),
    [
        ("avx512_bf16", "flux2-klein-4b", "auto", "bf16", "f32"),
        ("avx512_bf16", "flux2-klein-4b", "bf16", "bf16", "f32"),  # so that a recorded precision repeats the picture
        ("avx512_bf16", "flux2-klein-4b", "f32", "f32", "f32"),
        ("avx512_bf16", "sd15", "auto", "f32", "f32"),
        ("avx512_bf16", "sd15", "bf16", "bf16", "bf16"),
        ("avx512", "flux2-klein-4b", "auto", "f32", "f32"),
    ],
)
def test_auto_is_bfloat16_for_a_transformer_where_that_is_faster(monkeypatch, name, model, asked, denoiser, vae):
    monkeypatch.setattr(extension.native, "instruction_sets", lambda: [FakeIsa(name, True, True)])
    monkeypatch.delenv("IMPASTO_CPU_ISA", raising=False)
    setup = ModelOnDevice.open(Model.named(model), DeviceOptions("cpu", asked))
    assert (setup.precision, setup.safe_precision("unet"), setup.safe_precision("vae")) == (denoiser, denoiser, vae)


def test_measure_takes_stacked_weights():
    backend = CpuBackend(1)
    (op,) = (op for op in optimise(small_graph(), accepts(backend)).ops if op.name == "q+2")
    assert backend.measure(op, ["native"], "f32")["native"] > 0


def test_replaced_weights_reach_a_bound_program():
    backend, graph = CpuBackend(2), small_graph()
    old, new = (random_tensors(graph, seed, np.float16) for seed in (0, 1))
    weights = backend.load(old, "f32")
    program = bind(backend, graph, weights)
    before = result(program, graph)

    assert not weights.replace(random_tensors(graph, 1, np.float32))
    assert not weights.replace(new | {"gated.bias": ArrayTensor(np.zeros(30, np.float16))})
    np.testing.assert_array_equal(result(program, graph), before)

    assert weights.replace(new)
    fresh = run_graph(CpuBackend(2), graph, new, random_inputs(graph))["out"]
    np.testing.assert_array_equal(result(program, graph), fresh)


def test_a_stack_of_mixed_types_is_kept_exactly():
    graph = small_graph()
    mixed = random_tensors(graph, 0, np.float16) | {"k.weight": random_tensors(graph, 1)["k.weight"]}
    widened = {name: ArrayTensor(tensor.read().astype(np.float32)) for name, tensor in mixed.items()}
    got, want = (run_graph(CpuBackend(2), graph, each, random_inputs(graph))["out"] for each in (mixed, widened))
    np.testing.assert_array_equal(got, want)


def test_a_tensor_of_the_wrong_size_is_refused():
    backend, graph = CpuBackend(1), small_graph()
    tensors = random_tensors(graph) | {"conv.weight": ArrayTensor(np.zeros((40, 7, 3, 3), np.float32))}
    with pytest.raises(ModelError, match=r"conv\.weight"):
        bind(backend, graph, backend.load(tensors, "f32"))


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_weights_take_what_was_predicted_and_are_packed_once(stored):
    backend, graph = CpuBackend(1), small_graph()
    tensors = random_tensors(graph, 0, stored)
    weights = backend.load(tensors, "f32")
    assert weights.nbytes == 0
    for _ in range(2):
        program = bind(backend, graph, weights)
        assert weights.nbytes == backend.weights_bytes((call.op for call in program.plan.calls()), "f32", tensors)


def test_sd15_weights_stay_at_their_stored_size():
    graph = unet(ARCHITECTURES["sd15"].unet, 1, 64, 64, 77)
    stored = 2 * sum(weight.size for weight in graph.weights)
    assert stored < CpuBackend(1).weights_bytes(graph.ops, "f32", None) < 1.002 * stored


def compute_bytes(backend, network, pixels):
    side = pixels // 8
    if network == "vae":
        plan = plan_for(
            backend, {"all": optimise(vae_decoder(ARCHITECTURES["sd15"].vae, 1, side, side), accepts(backend))}
        )
    else:
        graph = optimise(unet(ARCHITECTURES[network].unet, 1, side, side, 77), accepts(backend))
        once, step = split_once(graph, "latent")
        plan = plan_for(backend, {"once": once, "step": step}, list(once.outputs.values()))
    return plan.arena_bytes - plan.conditioning_bytes + backend.fixed_scratch_bytes


@pytest.mark.parametrize(
    ("network", "pixels", "limit"),
    [
        *[(network, *column) for network in ("sd15", "sdxl") for column in ((256, 22), (384, 40), (512, 64))],
        ("sdxl", 1024, 210),
        ("vae", 512, 540),  # whole; test_bands.py has it in bands
    ],
)
def test_winograd_keeps_to_its_memory_limit_and_needs_no_more_than_im2col(network, pixels, limit):
    winograd, im2col = (compute_bytes(CpuBackend(2, mode), network, pixels) for mode in ("winograd", "im2col"))
    assert winograd <= min(im2col, limit * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_freed_weights_and_arena_return_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    g = Builder()
    x = g.input("x", 1, 1024)
    for index in range(32):
        x = g.linear(f"layer{index}", x, 1024, bias=False)
    graph, backend = g.graph(out=x), CpuBackend(2)
    matrix = ArrayTensor(np.ones((1024, 1024), np.float16))

    start = resident()
    program = bind(backend, graph, backend.load({weight.names[0]: matrix for weight in graph.weights}, "f32"))
    assert resident() - start == pytest.approx(64 * MIB, abs=6 * MIB)
    del program
    assert resident() - start < 6 * MIB

    g = Builder()
    program = bind(backend, g.graph(out=g.silu(g.input("x", 8, MIB))), backend.load({}, "f32"))
    program.write(program.plan.ports[0], np.float32(1))
    program.run("main")
    assert resident() - start == pytest.approx(64 * MIB, abs=6 * MIB)
    del program
    backend.close()
    assert resident() - start < 6 * MIB


def test_an_impossible_arena_is_a_memory_error():
    with pytest.raises(MemoryError):
        CpuBackend(1).resize_arena(1 << 60)


def test_ctrl_c_stops_a_routine_between_ops():
    """The signal comes from a thread that has seen the routine's first result, so the GIL is released too."""
    g = Builder()
    x = first = g.silu(g.input("x", 1, 2048, 64))
    for _ in range(1000):  # 1 TFLOP
        x = g.attention(x, x, x, heads=1)
    backend = CpuBackend(1)
    program = bind(backend, g.graph(first=first, last=x), backend.load({}, "f32"))
    source, started, last = map(program.port, program.plan.ports)
    source[...] = 1

    def interrupt():
        while not started.any():
            pass
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program.run("main")
    assert not last.any()


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_a_senseless_thread_count_is_refused(threads):
    with pytest.raises(RequestError, match="1 to 1024"):
        CpuBackend(threads)


class FakeIsa:
    has_int8 = False

    def __init__(self, name, supported, proven):
        self.name, self.supported, self.proven = name, supported, proven


@pytest.mark.parametrize(("cap", "chosen"), [("", "b"), ("a", "a"), (" B ", "b"), ("c", "c"), ("d", "b")])
def test_the_instruction_set_is_the_best_that_is_allowed(monkeypatch, cap, chosen):
    known = [FakeIsa("a", True, True), FakeIsa("b", True, True), FakeIsa("c", True, False), FakeIsa("d", False, True)]
    monkeypatch.setattr(extension.native, "instruction_sets", lambda: known)
    monkeypatch.setenv("IMPASTO_CPU_ISA", cap)
    assert extension.choose_isa().name == chosen


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("IMPASTO_CPU_ISA", "mmx")
    with pytest.raises(DeviceError, match="choose from: portable"):
        CpuBackend()


def test_without_the_extension_the_error_gives_the_fix():
    script = (
        "import sys; sys.modules['impasto.backends.cpu._native'] = None\n"
        "from impasto.backends.cpu.backend import CpuBackend; CpuBackend()"
    )
    last = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "DeviceError: Impasto's CPU kernels were not built." in last and "--force-reinstall" in last


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "3200000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ("nonsense", {"cpu.max": "1 0"}, 8),
    ],
)
def test_threads_respect_affinity_and_quota(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus
