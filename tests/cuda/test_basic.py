"""The kernels for where Triton is missing. Without a card, their own source runs as C++ on the CPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.cards import InterpretedBackend, imaginary_card, stand_ins
from support.emulation import emulate_modules
from support.internals import cuda_kernels
from support.op_cases import KINDS, OP_LIMITS, covering_ops, op_error, random_op
from support.ptx import unwritten_registers

from impasto.backends.cuda import shared_objects
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.sample_sites import empty_site
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph import ops
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.runtime.planner import Planner

STAGES = (
    DenoiserStage(ARCHITECTURES["sd15"], "f16", 1, 128, 128, (DenoiserCall(77, True),)),
    VaeStage(ARCHITECTURES["sd15"], "f16", 128, 128),
)


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "card":
        return CudaBackend(replace(find_card(0), hopper=False, triton=False, cudnn=False))

    def matmul(x, other, out, workspace, *, bias=None):
        return lambda: out.copy_(x.float() @ other.float() + (0 if bias is None else bias))

    emulate_modules(monkeypatch)
    monkeypatch.setattr("impasto.backends.cuda.library.cublas.Matmul", matmul)
    made = InterpretedBackend(triton=False)
    made.card = replace(made.card, nvrtc=True, cublas=True)
    return made


def checked_error(backend, op, precision, **options):
    error = op_error(backend, op, "nvrtc", precision, **options)
    assert not stand_ins(backend)
    return error


@pytest.mark.parametrize(
    ("kind", "band_bytes"),
    [
        *((kind, 64 << 20) for kind in KINDS if kind not in ("attention", "rope", "emphasis", "copy_tokens")),
        ("conv", 3000),
        ("linear", 3000),
    ],
)
def test_every_kernel_equals_the_reference(backend, monkeypatch, kind, band_bytes):
    monkeypatch.setattr("impasto.backends.cuda.nvrtc_kernels.products.BAND_BYTES", band_bytes)
    on_card, cases = backend.device.startswith("cuda"), []
    for seed in range(500):
        precision = ("f16", "f32", "bf16")[seed // 2 % 3] if on_card or seed % 2 == 0 else "f16"
        if "nvrtc" in backend.kernels(op := random_op(kind, seed, backend, precision), precision):
            cases.append((op, precision))
    assert len(cases) >= 20
    covering = covering_ops(kind, backend, "f16", range(0, 400, 2), lambda op: "nvrtc" in backend.kernels(op, "f16"))
    for op, precision in cases[: 60 if on_card else 2 if "norm" in kind else 12] + [(op, "f16") for op in covering]:
        assert checked_error(backend, op, precision) < OP_LIMITS[precision], (op, precision)


@pytest.mark.parametrize(("precision", "offset", "limit"), [("f16", 200.0, 1.5e-3), ("f32", 3000.0, 1e-3)])
def test_group_norm_survives_a_large_mean(backend, precision, offset, limit):
    x, gain, bias = Value("x", (1, 20, 20, 24)), Weight(("gain",), (24,)), Weight(("bias",), (24,))
    op = ops.GroupNorm(out=Value("out", x.shape), x=x, gain=gain, bias=bias, groups=2, eps=1e-5)
    assert checked_error(backend, op, precision, offset=offset) < limit


def planned(capability):
    backend = CudaBackend(imaginary_card(capability, triton=False, hopper=False, cublas=True, nvrtc=True))
    return backend, [call for stage in STAGES for call in Planner(backend).plan(stage).plan.calls()]


def test_only_attention_and_copies_are_left_to_torch():
    left = [call.op for call in planned((7, 5))[1] if call.kernel == "torch"]
    assert {type(op) for op in left if op.out.channels > 4} == {ops.Attention, ops.Pointwise}
    assert all(op.repeat for op in left if isinstance(op, ops.Pointwise))


@pytest.mark.parametrize("capability", [(7, 5), pytest.param((12, 0), marks=pytest.mark.full)])
@pytest.mark.usefixtures("nvrtc_installed")
def test_they_compile(capability):
    backend, calls = planned(capability)
    modules = {
        launch.module.source: launch.module
        for call in calls
        for site in [empty_site(call.op, "f16", backend.card, call.scratch_bytes)]
        for launch in cuda_kernels(backend, call.op, "f16")[call.kernel].launches(site)
        if isinstance(launch, ModuleLaunch)
    }
    assert len(modules) == 3
    assert all(module.cubin().startswith(b"\x7fELF") for module in modules.values())
    assert not any(map(unwritten_registers, modules.values()))


@pytest.mark.parametrize(
    ("cuda", "name"),
    [
        ("12.1", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("12.1", "torch/lib/libnvrtc-b51b459d.so.12"),
        ("11.8", "torch/lib/libnvrtc-672ee683.so.11.2"),
        ("12.8", "torch/lib/nvrtc64_120_0.dll"),
    ],
)
def test_nvrtc_is_found_where_torchs_builds_keep_it(tmp_path, monkeypatch, cuda, name):
    (path := tmp_path / name).parent.mkdir(parents=True)
    for each in (path.name, f"libnvrtc-builtins.so.{cuda}", "nvrtc64_120_0.alt.dll"):
        path.with_name(each).touch()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(shared_objects.ctypes, "CDLL", Path)
    assert shared_objects.find_library.__wrapped__("nvrtc") == path
