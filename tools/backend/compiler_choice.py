"""Which compiler builds the CPU kernels, said as settings for scikit-build-core.

A machine's own GCC or Clang is used if it has one. Otherwise Zig, which contains Clang, comes from PyPI for the time of
the build. `-C zig=native` asks for Zig in any case, and `-C zig=TARGET` cross-compiles with it.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

Settings = dict[str, str | list[str]]

ZIG = "ziglang==0.17.*"  # its command line changes between minor releases
_ZIG_PLATFORMS = ("win-amd64", "win-arm64", "linux-x86_64", "linux-aarch64")
_CHOICES = ("CMAKE_CXX_COMPILER", "CMAKE_TOOLCHAIN_FILE", "toolchain-file", "ClangCL")
_CLANG_COMPONENT = "Microsoft.VisualStudio.Component.VC.Llvm.ClangToolset"


def with_compiler(given: Settings) -> Settings:
    """The user's settings, with those added that choose a compiler, unless the user has chosen one."""
    settings = dict(given)
    target = settings.pop("zig", None)
    if target is None:
        if os.environ.get("CXX") or any(word in f"{given} {os.environ.get('CMAKE_ARGS')}" for word in _CHOICES):
            return settings
        if sys.platform == "win32" and _has_visual_studio_clang():
            return _with_argument(settings, "-TClangCL")
        if sys.platform != "win32" and (compiler := _own_compiler()):
            return settings | {"cmake.define.CMAKE_CXX_COMPILER": compiler}
        if not _zig_would_help():
            return settings
    return _with_argument(settings, "-GNinja") | {
        "cmake.toolchain-file": str(Path(__file__).with_name("zig.cmake")),
        "cmake.define.ZIG_TARGET": target or "native",
    }


def uses_zig(settings: Settings) -> bool:
    return "cmake.define.ZIG_TARGET" in settings


def _with_argument(settings: Settings, argument: str) -> Settings:
    given = settings.get("cmake.args", [])
    return settings | {"cmake.args": [*(given.split(";") if isinstance(given, str) else given), argument]}


def _own_compiler() -> str | None:
    """Python names the compiler that built it, which this machine need not have."""
    usual = [word for word in (sysconfig.get_config_var("CXX") or "").split() if word.endswith("++")]
    return next(filter(None, map(shutil.which, [*usual, "c++", "g++", "clang++"])), None)


def _has_visual_studio_clang() -> bool:
    finder = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio", "Installer", "vswhere.exe")
    query = ["-products", "*", "-requires", _CLANG_COMPONENT, "-property", "instanceId"]
    return finder.is_file() and bool(subprocess.run([finder, *query], capture_output=True).stdout.strip())


def _zig_would_help() -> bool:
    """Zig has wheels only for some systems, and cannot make up for Python's headers."""
    has_wheel = sysconfig.get_platform() in _ZIG_PLATFORMS and not hasattr(sys, "getandroidapilevel")
    return has_wheel and Path(sysconfig.get_path("include"), "Python.h").is_file()
