import pytest
import torch

from impasto.backends.cuda import missing


@pytest.mark.parametrize(("capability", "usable"), [((6, 1), False), ((7, 5), True), ((8, 9), True), ((12, 1), True)])
def test_a_card_older_than_torchs_build_is_not_chosen(capability, usable, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"])
    assert (missing() is None) == usable
