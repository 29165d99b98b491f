"""What commands say about the device that they run on."""

import pytest
from support import internals

from impasto.backends import cuda
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.runtime.planner import Planner

REASON = "PyTorch 2.9.0+cpu was built without CUDA."
SMALL = ("-W", 64, "-H", 64, "-t", 1)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes up a machine whose torch will not do."""

    def make(*, driver, vendor="0x10de", kind="0x030000"):
        (slot := tmp_path / "pci" / "slot").mkdir(parents=True)
        (slot / "vendor").write_bytes(f"{vendor}\n".encode())
        (slot / "class").write_bytes(f"{kind}\n".encode())
        internals.pretend_hardware(monkeypatch, slot.parent, has_nvidia_driver=driver)
        monkeypatch.setattr(cuda, "missing", lambda: REASON)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return make


@pytest.mark.parametrize(
    "words",
    [
        ("generate", "a red circle", "--steps", 1, *SMALL),
        ("explain", *SMALL),
        ("memory", *SMALL),
        ("build", "absent.safetensors"),
    ],
    ids=lambda words: words[0],
)
def test_auto_says_once_why_it_passes_over_the_card(impasto, machine, words):
    machine(driver=True)
    assert impasto.run(*words).err.count(f"The NVIDIA card is not used, so this is far slower. {REASON}") == 1


def test_a_card_without_its_driver_is_noticed(machine, monkeypatch):
    machine(driver=False)
    (note,) = DeviceOptions().notes
    assert "driver is not installed" in note
    assert DeviceOptions("cpu").notes == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert DeviceOptions().notes == []


@pytest.mark.parametrize("other", [{"vendor": "0x8086"}, {"kind": "0x020000"}], ids=["Intel's", "a network adapter"])
def test_a_machine_without_a_card_gets_no_note(machine, other):
    machine(driver=False, **other)
    assert DeviceOptions().notes == []


@pytest.mark.parametrize("kept", [(), ("q8_0",)])
def test_quantising_is_called_vain_only_where_the_back_end_widens_the_type(monkeypatch, kept):
    options = DeviceOptions("reference", type="q8_0")
    monkeypatch.setattr(backend := options.open(), "weight_formats", kept)
    (note,) = ModelOnDevice(Model.named("sd15"), options, Planner(backend)).notes
    assert ("saves no memory" in note) == (not kept)
