"""Builds Impasto's wheel in a Python that has a ._pth file: build_wheel.py FOLDER PIP_INSTALL_COMMAND...

Such a Python, as in the hosts' portable packages, ignores PYTHONPATH, which is how pip lends a build its tools. So here
the tools are installed into FOLDER and imported by this process. The wheel is left in FOLDER too.
"""

import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def build(project: Path, folder: Path, pip_install: Sequence[str]) -> None:
    def add_tools(requirements: Sequence[str]) -> None:
        if requirements:
            subprocess.run([*pip_install, "--quiet", "--upgrade", "--target", str(tools), *requirements], check=True)
            importlib.invalidate_caches()

    tools = folder / "tools"
    sys.path.insert(0, str(tools))
    if sys.version_info < (3, 11):
        add_tools(["tomli"])
    toml = importlib.import_module("tomli" if sys.version_info < (3, 11) else "tomllib")
    system = toml.loads((project / "pyproject.toml").read_text(encoding="utf-8"))["build-system"]
    add_tools(system["requires"])
    sys.path[:0] = [str(project / path) for path in system.get("backend-path", ())]
    os.environ["CMAKE_PREFIX_PATH"] = str(tools)  # CMake cannot ask this Python where nanobind is
    os.chdir(project)
    backend = importlib.import_module(system["build-backend"])
    add_tools(backend.get_requires_for_build_wheel())
    backend.build_wheel(str(folder))


if __name__ == "__main__":
    build(Path(__file__).resolve().parents[1], Path(sys.argv[1]), sys.argv[2:])
