import sys
from dataclasses import replace

import pytest
import torch
from support.cards import InterpretedBackend, imaginary_card
from support.op_cases import OP_LIMITS, op_error

from impasto.backends.cuda import install_command, missing
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card, front_end_finds_runtime
from impasto.graph.ops import Attention
from impasto.graph.values import Value
from impasto.pipeline.devices import DeviceOptions


@pytest.mark.parametrize(("capability", "usable"), [((6, 1), False), ((7, 5), True), ((8, 9), True), ((12, 1), True)])
def test_a_card_older_than_torchs_build_is_not_chosen(capability, usable, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"])
    assert (missing() is None) == usable


@pytest.mark.parametrize(("built", "usable"), [(["sm_80", "sm_90"], False), (["sm_90", "compute_90"], True)])
def test_a_card_newer_than_torchs_build_needs_its_ptx(built, usable, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (12, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    assert ("a card this new" in (missing() or "")) != usable


@pytest.mark.parametrize(
    ("capability", "release", "sources", "says"),
    [
        ((9, 0), "2.11.0", {}, None),
        ((8, 6), "2.11.0", {"cudnn": True}, None),
        ((8, 6), "2.10.0", {}, 'pip install "nvidia-cudnn-frontend'),
        ((8, 6), "2.10.0", {"triton": False}, "pip install triton"),
        ((8, 6), "2.3.1+cu121", {"triton": False}, "torch 2.3.1+cu121 is older"),
        ((7, 5), "2.11.0", {"triton": False}, "older than the RTX 30"),
        ((9, 0), "2.11.0", {"cudnn": True, "hopper": False}, "NVRTC is missing"),
    ],
)
def test_only_what_would_help_is_asked_for_and_never_another_torch(capability, release, sources, says, monkeypatch):
    monkeypatch.setattr(torch, "__version__", release)
    notes = imaginary_card(capability, nvrtc=True, **sources).shortcomings()
    assert [says in note and "[cuda]" not in note for note in notes] == [True] * (says is not None)


@pytest.mark.parametrize(
    ("name", "capability", "default"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "f32"),
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", (7, 5), "f32"),
        ("NVIDIA GeForce MX450", (7, 5), "f32"),
        ("NVIDIA T600 Laptop GPU", (7, 5), "f32"),
        ("Quadro T2000", (7, 5), "f32"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "f16"),
        ("Tesla T4", (7, 5), "f16"),
        ("Quadro RTX 4000", (7, 5), "f16"),
        ("NVIDIA RTX A2000", (8, 6), "f16"),
    ],
)
def test_cards_known_for_nan_default_to_float32_and_say_so(name, capability, default):
    backend = CudaBackend(imaginary_card(capability, name=name, triton=False))
    assert DeviceOptions().precision_on(backend) == default
    assert DeviceOptions(precision="f16").precision_on(backend) == "f16"
    assert any("black pictures" in note for note in backend.take_notes()) == (default == "f32")


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        (["libcudart.so.12"], True),
        (["libcudart.so.13"], True),
        (["libcudart.so.12", "libcudart.so.13"], False),
        (["cudart64_13.dll"], False),
    ],
)
def test_cudnns_front_end_needs_exactly_one_runtime_of_linuxs_name(visible, found, monkeypatch):
    def load(name):
        if name not in visible:
            raise OSError(name)

    monkeypatch.setattr("ctypes.CDLL", load)
    assert front_end_finds_runtime() == found


@pytest.mark.parametrize("where", ["host", pytest.param("card", marks=pytest.mark.gpu)])
def test_attention_needs_no_stand_in_where_the_front_end_finds_no_runtime(where, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    backend = InterpretedBackend() if where == "host" else CudaBackend(find_card(0))
    backend.card = replace(backend.card, hopper=False, cudnn=True, cudnn_finds_runtime=False)
    backend.take_notes()
    q, (k, v) = Value("q", (2, 24, 104)).view(8, 80), (Value(name, (2, 1024, 104)).view(8, 80) for name in "kv")
    op = Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=2, scale=0.2, cross=True)
    assert backend.kernels(op, "f16")[0] == "cudnn"
    assert op_error(backend, op, "cudnn", "f16") < OP_LIMITS["f16"]
    assert backend.take_notes() == []


def test_windows_is_told_to_get_a_cuda_torch_before_the_extra(monkeypatch):
    assert "download.pytorch.org" not in install_command("linux")
    before, _, after = install_command("win32").partition("--index-url https://download.pytorch.org/whl/cu")
    assert "pip uninstall" in before and ".[cuda]" in after
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "--index-url https://download.pytorch.org/whl/cu" in missing()
