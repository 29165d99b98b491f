"""The build back end: scikit-build-core, given a compiler that can build the CPU kernels.

pyproject.toml cannot ask for one only where it is needed, since no marker tells whether a machine has a compiler.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

from compiler_choice import ZIG, Settings, uses_zig, with_compiler
from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    settings = with_compiler(config_settings or {})
    return build.get_requires_for_build_wheel(settings) + [ZIG] * uses_zig(settings)


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    settings = with_compiler(config_settings or {})
    return build.get_requires_for_build_editable(settings) + [ZIG] * uses_zig(settings)


def build_wheel(folder: str, config_settings: Settings | None = None, metadata_directory: str | None = None) -> str:
    return build.build_wheel(folder, _for_building(config_settings or {}), metadata_directory)


def build_editable(folder: str, config_settings: Settings | None = None, metadata_directory: str | None = None) -> str:
    return build.build_editable(folder, _for_building(config_settings or {}), metadata_directory)


def _for_building(given: Settings) -> Settings:
    settings = with_compiler(given)
    if not uses_zig(settings):
        return settings
    if package := find_spec("ziglang"):
        program = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
        return settings | {"cmake.define.ZIG": program.as_posix()}
    if "zig" in given:
        sys.exit(f"Zig is not installed. Drop --no-build-isolation, or run: pip install ninja {ZIG}")
    return given  # without build isolation nothing is fetched, and CMake says that the kernels are left out
