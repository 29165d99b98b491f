"""Finding a driver, on desktops and on a mock of a phone, and what is said when there is none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.internals import fresh_survey, hide_cpu_extension, hide_cuda

from impasto.backends.opencl import android
from impasto.errors import DeviceError
from impasto.pipeline.devices import open_backend

POCL = next(Path("/usr/lib").glob("*/libpocl.so.2"), None)

# An installation on a phone with no compiler: neither the CPU kernels nor any optional package can be imported.
BARE = """
import platform, sys
absent = "impasto.backends.cpu._native torch triton cudnn pyopencl tensorrt_rtx"
sys.modules.update(dict.fromkeys(absent.split()))
platform.machine = lambda: "aarch64"
sys.getandroidapilevel = lambda: 24
from impasto.cli.main import main
sys.exit(main(["doctor", "--json"]))
"""


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """Its vendor folder, empty."""
    (vendor := tmp_path / "vendor/lib64").joinpath("egl").mkdir(parents=True)
    monkeypatch.setattr(android, "VENDOR_FOLDERS", (vendor,))
    monkeypatch.setenv("TERMUX_VERSION", "0.118")
    monkeypatch.setenv("PREFIX", str(tmp_path / "usr"))
    return vendor


def test_doctor_on_a_phone_with_nothing_compiled():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True, env=environment, check=True)
    report = json.loads(done.stdout)
    found = {finding["name"]: finding for finding in report["findings"]}
    assert "aarch64" in found["Python"]["found"] and found["Demo model"]["status"] == "ok"
    assert [found[name]["status"] for name in ("CPU kernels", "Card", "OpenCL", "Phone's driver")] == ["missing"] * 4
    assert "pkg install" in found["OpenCL"]["fix"] and report["device"] is None


def test_auto_is_opencl_only_without_the_cpu_kernels(device, monkeypatch):
    hide_cuda(monkeypatch)
    assert open_backend().device == "cpu"
    hide_cpu_extension(monkeypatch)
    assert open_backend().device == "opencl:0"


def test_a_wrong_number_lists_the_devices(device):
    with pytest.raises(DeviceError, match=r"no opencl:99\. Choose from: opencl:0 \("):
        open_backend("opencl:99")


@pytest.mark.skipif(not POCL, reason="needs Debian's PoCL")
def test_a_driver_that_the_loader_misses_is_found_and_the_fix_works(phone, tmp_path, monkeypatch):
    """PoCL stands in for a Mali's library."""
    (phone / "egl/libGLES_mali.so").symlink_to(POCL)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(phone))  # a folder without .icd files
    found = fresh_survey()
    assert not found.devices and "no driver loads" in found.problem
    assert f"`export OCL_ICD_VENDORS={POCL.resolve()}`" in found.fix


def test_a_driver_that_is_no_icd_takes_the_loaders_place(phone):
    (phone / "libOpenCL.so").touch()
    fix = android.fix(lambda variables: variables.get("LD_LIBRARY_PATH") == str(phone))
    assert f"`export LD_LIBRARY_PATH={phone}`" in fix


def test_what_is_said_when_no_way_works(phone, tmp_path):
    assert "no OpenCL driver" in android.fix(lambda variables: False)
    (phone / "libPVROCL.so").touch()
    assert "`pkg install opencl-vendor-driver`" in android.fix(lambda variables: False)
    (tmp_path / "usr/opt/vendor/lib").mkdir(parents=True)
    (tmp_path / "usr/opt/vendor/lib/libOpenCL.so").touch()
    assert "`pkg reinstall opencl-vendor-driver`" in android.fix(lambda variables: False)


def test_a_driver_that_crashes_as_it_loads_is_reported(tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text("import os\nos._exit(139)")
    monkeypatch.syspath_prepend(tmp_path)
    assert "crashed" in fresh_survey().problem


def test_a_driver_that_crashes_only_as_the_process_ends_is_used(device, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import atexit, os\natexit.register(os._exit, 139)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert device.name in [each.name for each in fresh_survey().devices]
