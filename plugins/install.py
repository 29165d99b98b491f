"""Installs Impasto into ComfyUI, A1111 or a Forge: python plugins/install.py FOLDER

No package that the host has is upgraded or replaced. Run it again to update.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLUGINS = Path(__file__).resolve().parent
# A file that marks a host, the plug-in for it, and where that goes.
HOSTS = (
    ("comfy/model_patcher.py", "comfyui", "custom_nodes/ComfyUI-Impasto"),
    ("modules/sd_unet.py", "webui", "extensions/sd-webui-impasto"),
)
# All that the plug-ins import beside what every host has. Impasto's other dependencies would upgrade a host's pins.
NEEDED = ("cachetools", "cattrs", "filelock", "ml_dtypes", "platformdirs")
_PYTHONS = (
    *(f"{venv}/{python}" for venv in ("venv", ".venv") for python in ("bin/python", "Scripts/python.exe")),
    "../python_embeded/python.exe",  # ComfyUI's portable package
    "../system/python/python.exe",  # those of A1111 and Forge
)
_DESCRIBE = """
import importlib.metadata as m, importlib.util, json, sys
names = sorted({d.metadata["Name"] for d in m.distributions() if d.metadata["Name"]})
pins = [f"{name}==={m.version(name)}" for name in names]
print(json.dumps([pins, sys.flags.isolated, importlib.util.find_spec("pip") is not None]))
"""


class HostPython:
    def __init__(self, path: str) -> None:
        self._command = [path]
        pins, self._has_fixed_path, has_pip = self._describe()
        if self._has_fixed_path:  # a portable host starts with -s, so it does not see the user's own packages
            self._command.append("-s")
            pins, _, has_pip = self._describe()
        if not any(pin.lower().startswith("torch===") for pin in pins):
            sys.exit(
                f"{path} has no torch, so it is not the host's. Start the host once, or name its Python with --python."
            )
        if not has_pip and not shutil.which("uv"):
            sys.exit(f"{path} has no pip. Run it with -m ensurepip, or install uv.")
        self._pins = "\n".join(pins)
        self._pip = [*self._command, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", path]

    def install_impasto(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            constraints = Path(scratch, "constraints.txt")
            constraints.write_text(self._pins, encoding="utf-8")
            _run(*self._pip, "--constraint", constraints, *NEEDED)
            source = self._build_wheel(scratch) if self._has_fixed_path else PLUGINS.parent
            _run(*self._pip, "--no-deps", "--force-reinstall", source)

    def _describe(self) -> list:
        try:
            answer = subprocess.run([*self._command, "-c", _DESCRIBE], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"{self._command[0]} does not run. Name the host's Python with --python.")
        return json.loads(answer.splitlines()[-1])

    def _build_wheel(self, scratch: str) -> Path:
        _run(*self._command, PLUGINS / "build_wheel.py", scratch, *self._pip)
        return next(Path(scratch).glob("*.whl"))


def install(folder: Path, python: str | None) -> Path:
    plugin, place = next(((plugin, place) for mark, plugin, place in HOSTS if (folder / mark).is_file()), ("", ""))
    if not plugin:
        sys.exit(f"{folder} is not ComfyUI, A1111 or Forge. Name the folder that has main.py or webui.py.")
    python = python or next((str(folder / path) for path in _PYTHONS if (folder / path).is_file()), sys.executable)
    install_plugin(plugin, folder / place, python)
    return folder / place


def install_plugin(plugin: str, place: Path, python: str) -> None:
    HostPython(python).install_impasto()
    try:
        shutil.copytree(PLUGINS / plugin, place, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    except OSError as error:
        sys.exit(f"Cannot write to {place} ({error}). Check its permissions.")


def _run(*command: object) -> None:
    if subprocess.run(list(map(str, command)), check=False).returncode:
        sys.exit("Installing failed, as it says above. The plug-in is not installed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the host's folder")
    parser.add_argument("--python", help="the host's Python, if it is neither in that folder nor this one")
    arguments = parser.parse_args()
    place = install(Path(os.path.expanduser(arguments.folder)).absolute(), arguments.python)  # noqa: PTH111
    print(f"Installed {place}. Restart the host.")


if __name__ == "__main__":
    main()
