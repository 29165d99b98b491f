"""plugins/install.py, with pip's calls recorded and not made."""

import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

PLUGINS = Path(__file__).resolve().parents[2] / "plugins"


@pytest.fixture
def install(monkeypatch):
    def run(command, real=subprocess.run, **options):
        if "pip" not in command:
            return real(command, **options)
        pins = Path(command[command.index("--constraint") + 1]).read_text() if "--constraint" in command else ""
        install.calls.append((command, pins.split()))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    install = runpy.run_path(str(PLUGINS / "install.py"))["install"]
    install.calls = []
    return install


@pytest.mark.parametrize(
    ("mark", "made"),
    [
        ("comfy/model_patcher.py", "custom_nodes/ComfyUI-Impasto/__init__.py"),
        ("modules/sd_unet.py", "extensions/sd-webui-impasto/scripts/impasto_unet.py"),
    ],
)
def test_the_plugin_is_copied_and_pip_may_change_nothing_that_the_host_has(tmp_path, install, mark, made):
    (tmp_path / mark).parent.mkdir()
    (tmp_path / mark).touch()
    install(tmp_path, None)
    assert (tmp_path / made).is_file()
    (first, pins), (second, _) = install.calls
    assert first[0] == second[0] == sys.executable
    assert {f"torch==={version('torch')}", f"numpy==={version('numpy')}"} <= set(pins)
    assert "--no-deps" in second
    assert not list(tmp_path.rglob("install.py"))  # which the hosts would run as they start
    assert not list(tmp_path.rglob("requirements.txt"))


def test_a_wrong_folder_or_python_changes_nothing(tmp_path, install):
    with pytest.raises(SystemExit, match="is not ComfyUI, A1111 or Forge"):
        install(tmp_path, None)
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "sd_unet.py").touch()
    with pytest.raises(SystemExit, match="does not run"):
        install(tmp_path, str(tmp_path / "absent"))
    assert not install.calls
    assert not (tmp_path / "extensions").exists()
