"""Installing from source where there is neither a compiler nor CMake."""

import json
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

BUILD = "import sys; from scikit_build_core.build import build_wheel; build_wheel(sys.argv[1])"
RUN = "import sys; sys.path[:0] = sys.argv[1:3]; from impasto.cli.main import main; sys.exit(main(sys.argv[3:]))"


@pytest.mark.full
def test_it_installs_without_its_cpu_kernels_and_runs_on_opencl(device, tmp_path, monkeypatch):
    pytest.importorskip("scikit_build_core")
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(tmp_path))
        bare.delenv("CXX", raising=False)
        subprocess.run([sys.executable, "-c", BUILD, tmp_path], cwd=Path(__file__).parents[2], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def impasto(*words):  # -S: the project's own installation is out of sight
        command = [sys.executable, "-S", "-c", RUN, tmp_path / "site", sysconfig.get_path("purelib"), *words, "--json"]
        return json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)

    report = impasto("doctor")
    (kernels,) = (finding for finding in report["findings"] if finding["name"] == "CPU kernels")
    assert kernels["status"] == "missing" and "were not built" in kernels["fix"]
    if report["device"] != "cuda":
        drawn = impasto("generate", "a red circle", "-W", "32", "-H", "32", "--steps", "1")
        assert drawn["device"] == "opencl:0" and (tmp_path / drawn["images"][0]).exists()
