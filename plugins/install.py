"""Installs Impasto into ComfyUI, A1111 or Forge: python plugins/install.py FOLDER

No package that the host has is upgraded or replaced. Run it again to update.
"""

import argparse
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
_LIST_PINS = """
import importlib.metadata as m
for name in sorted({d.metadata["Name"] for d in m.distributions() if d.metadata["Name"]}):
    print(f"{name}==={m.version(name)}")
"""


def install(folder: Path, python: str | None) -> Path:
    plugin, place = next(((plugin, place) for mark, plugin, place in HOSTS if (folder / mark).is_file()), ("", ""))
    if not plugin:
        sys.exit(f"{folder} is not ComfyUI, A1111 or Forge. Name the folder that has main.py or webui.py.")
    python = python or next((str(folder / path) for path in _PYTHONS if (folder / path).is_file()), sys.executable)
    try:
        pins = subprocess.run([python, "-c", _LIST_PINS], capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"{python} does not run. Name the host's Python with --python.")
    if not any(pin.lower().startswith("torch===") for pin in pins):
        sys.exit(
            f"{python} has no torch, so it is not the host's. Start the host once, or name its Python with --python."
        )

    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("\n".join(pins), encoding="utf-8")
        _pip(python, "--constraint", str(constraints), *NEEDED)
    _pip(python, "--no-deps", "--force-reinstall", str(PLUGINS.parent))
    try:
        shutil.copytree(
            PLUGINS / plugin, folder / place, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    except OSError as error:
        sys.exit(f"Cannot write to {folder / place} ({error}). Check its permissions.")
    return folder / place


def _pip(python: str, *arguments: str) -> None:
    if subprocess.run([python, "-m", "pip", "install", *arguments], check=False).returncode:
        sys.exit("pip failed, as it says above. The plug-in is not installed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the host's folder")
    parser.add_argument("--python", help="the host's Python, if it is neither in that folder nor this one")
    arguments = parser.parse_args()
    place = install(Path(os.path.expanduser(arguments.folder)).absolute(), arguments.python)  # noqa: PTH111
    print(f"Installed {place}. Restart the host.")


if __name__ == "__main__":
    main()
