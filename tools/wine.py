"""Windows' Python under Wine, with a Windows wheel of this checkout in it. The wheel is cross-compiled by Zig."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from backend.compiler_choice import ZIG
from environment import ROOT, Environment, say

# What the tests of files, processes and the CPU kernels cover. The others compute the same on every system.
TESTS = (
    *("tests/windows", "tests/test_staging.py", "tests/test_released_surface.py"),
    *("tests/cpu", "tests/tensors", "tests/engines", "tests/cli"),
    *(f"tests/checkpoints/test_{name}.py" for name in ("converting", "finding", "folder", "hub", "model_folder")),
)
_PYTHON = "3.11"  # the `platform` module of later ones crashes Wine 8
_BUILD_TOOLS = ("cmake", "nanobind", "ninja", "scikit-build-core", ZIG)
# The `test` extra is not used, since it has Ray, a browser and OpenCL.
_TEST_TOOLS = ("httpx", "hypothesis", "pytest")
_ORACLES = ("accelerate", "diffusers>=0.44", "onnxruntime", "scipy", "torch>=2.11", "transformers>=5")
# Rust's standard library asks this of Windows 10, and Wine has it only from 8.15 on.
_RANDOM_BYTES = """
int SystemFunction036(void* bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""


class WindowsPython:
    def __init__(self) -> None:
        self._host = Environment(".venv-wine")
        self._prefix, self._build = self._host.folder / "prefix", self._host.folder / "build"
        self._home = self._host.folder / "windows" / "python"  # one level up, it would obey the host's pyvenv.cfg
        self._variables = os.environ | {
            "WINEPREFIX": str(self._prefix),
            "WINEDEBUG": "-all",
            # No .NET, no browser, and Microsoft's own C library. The mount manager would be asked at every `stat`.
            "WINEDLLOVERRIDES": "mscoree=;mshtml=;mountmgr.sys=;ucrtbase=n,b",
            "LC_ALL": "C.UTF-8",  # for the names of files; Windows' code page stays 1252
            "OMP_NUM_THREADS": "1",
            "KMP_AFFINITY": "disabled",  # or torch's OpenMP asks what Wine cannot answer, and ends the process
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def set_up(self) -> None:
        if missing := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
            sys.exit(f"These tests need Linux on x86-64 with {' and '.join(missing)}. See docs/windows.md.")
        if not self._home.exists():
            self._create()
        say("Building a wheel for Windows, and installing it.")
        wheel, packages = self._wheel(), self._home / "Lib" / "site-packages"
        # Only uv installs for another system. pip, run under Wine, takes many times as long.
        self._host.prefer_uv()
        system = ("--python-platform=x86_64-pc-windows-msvc", f"--python-version={_PYTHON}", f"--target={packages}")
        self._host.install(*system, f"{wheel}[onnx,server]", *_TEST_TOOLS, *_ORACLES)

    def run(self, *arguments: str) -> int:
        """Runs Python. Its output is passed on through a pipe, since under Wine it cannot use a file or a socket."""
        command = ["wine", self._home / "python.exe", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=self._variables, **pipes) as child:
            child.stdin.close()
            while printed := child.stdout.read1():
                sys.stdout.buffer.write(printed)
                sys.stdout.flush()
        return child.returncode

    def _create(self) -> None:
        self._host.create()
        self._host.pip("install", "--no-compile", *_BUILD_TOOLS)
        unfinished = self._home.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        conda = ["micromamba", "create", "-qy", "--platform=win-64", "--override-channels", "--channel=conda-forge"]
        self._require(subprocess.call([*conda, "--prefix", unfinished, f"python={_PYTHON}"]))
        shutil.rmtree(unfinished / "lib", ignore_errors=True)  # pip, laid out for Linux; Windows would take it for Lib
        (source := self._host.folder / "random_bytes.c").write_text(_RANDOM_BYTES)
        zig = (self._host.python, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O3", "-s", "-shared")
        self._require(self._host.run(*zig, str(source), "-o", str(unfinished / "bcryptprimitives.dll")))
        self._require(subprocess.call(["wine", "winecfg", "-v", "win10"], env=self._variables))
        unfinished.rename(self._home)

    def _wheel(self) -> Path:
        tag = f"cp{_PYTHON.replace('.', '')}"
        settings = {
            "zig": "x86_64-windows-gnu",
            "build-dir": self._build,
            "wheel.tags": f"{tag}-{tag}-win_amd64",
            "cmake.define.IMPASTO_WERROR": "ON",
            "cmake.define.WINDOWS_PYTHON": self._home,
        }
        options = (f"--config-settings={name}={value}" for name, value in settings.items())
        shutil.rmtree(wheels := self._host.folder / "wheels", ignore_errors=True)
        log = self._host.pip("wheel", "-v", "--no-deps", "--no-build-isolation", f"-w{wheels}", *options, str(ROOT))
        (self._host.folder / "install.log").write_text(log, encoding="utf-8")
        if "retrying due to override" in log:  # which leaves the kernels out
            sys.exit(f"{log}\nThe CPU kernels were not built.")
        return next(wheels.iterdir())

    def _require(self, status: int) -> None:
        if status:
            sys.exit(f"Setting up failed. To start afresh, delete {self._host.folder}.")
