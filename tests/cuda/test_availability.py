import pytest
import torch
from support.cards import imaginary_card

from impasto.backends.cuda import missing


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
