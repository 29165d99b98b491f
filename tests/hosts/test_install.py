"""plugins/install.py, with pip's calls recorded and not made."""

import runpy
import shutil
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


def test_the_managers_way_makes_the_clone_a_node_and_nothing_else_does(tmp_path, install, monkeypatch):
    def cloned(folder):
        shutil.copytree(PLUGINS, folder / "impasto" / "plugins")
        return shutil.copy(PLUGINS.parent / "install.py", folder / "impasto")

    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    with pytest.raises(SystemExit, match="is not in ComfyUI's custom_nodes"):  # A1111 would run it at every start
        runpy.run_path(cloned(tmp_path / "extensions"), run_name="__main__")
    assert not install.calls
    runpy.run_path(cloned(tmp_path / "custom_nodes"), run_name="__main__")
    clone = tmp_path / "custom_nodes" / "impasto"
    assert "NODE_CLASS_MAPPINGS" in (clone / "__init__.py").read_text()
    assert install.calls[-1][0][-1] == str(clone)


BACKEND = """
import pathlib
def get_requires_for_build_wheel():
    return ["second_tool"]
def build_wheel(folder):
    import first_tool, second_tool
    pathlib.Path(folder, "made.whl").touch()
"""
PIP = (
    "import pathlib, sys; *_, to, name = sys.argv; pathlib.Path(to).mkdir(exist_ok=True); open(f'{to}/{name}.py', 'w')"
)


def test_a_wheel_is_built_by_a_python_that_ignores_pythonpath(tmp_path):
    (tmp_path / "plugins").mkdir()
    script = shutil.copy(PLUGINS / "build_wheel.py", tmp_path / "plugins")
    (tmp_path / "own.py").write_text(BACKEND)
    system = '[build-system]\nrequires = ["first_tool"]\nbuild-backend = "own"\nbackend-path = ["."]'
    (tmp_path / "pyproject.toml").write_text(system)
    pytest.importorskip("tomllib")
    subprocess.run([sys.executable, "-I", script, tmp_path, sys.executable, "-c", PIP], check=True)
    assert (tmp_path / "made.whl").exists()


def test_a_wrong_folder_or_python_changes_nothing(tmp_path, install):
    with pytest.raises(SystemExit, match="is not ComfyUI, A1111 or Forge"):
        install(tmp_path, None)
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "sd_unet.py").touch()
    with pytest.raises(SystemExit, match="does not run"):
        install(tmp_path, str(tmp_path / "absent"))
    assert not install.calls
    assert not (tmp_path / "extensions").exists()
