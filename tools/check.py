"""Sets up the test environment, then runs the linters, the type checker, the native tests and pytest."""

import argparse
import re
import shutil
import sys

from environment import ROOT, Environment, say

_CPU_TORCH = "torch==2.13.0"
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# They compile the GPU's kernels, and interpret some, without a card. A CUDA torch brings its own.
_COMPILERS = ("triton==3.6.0", "nvidia-cuda-nvrtc==13.0.*")
_K_DIFFUSION = "k-diffusion==0.1.1.post1"  # one module of it is an oracle; its dependencies are for training
_NATIVE_TOOLS = {"asan": ("c++",), "tsan": ("c++",), "aarch64": ("aarch64-linux-gnu-g++", "qemu-aarch64")}


def set_up(*, gpu: bool) -> Environment:
    """The GPU tests have an environment of their own, so that neither build of torch replaces the other."""
    environment = Environment(".venv-gpu" if gpu else ".venv-test", inherit=gpu)
    if environment.is_current:
        return environment
    environment.create()
    if not gpu and sys.platform == "linux":
        # PyPI's torch for Linux brings gigabytes of CUDA. Whoever has told pip where to look is left to that.
        directed = re.search(r"index-url|find-links|no-index", environment.pip("config", "list"))
        environment.install(_CPU_TORCH, *([] if directed else ["--extra-index-url", _CPU_INDEX]))
        environment.install(*_COMPILERS)
    environment.install("--no-deps", _K_DIFFUSION)
    environment.install_impasto("[test,cuda]" if gpu else "[test]", strict=True)
    return environment


def native_tests() -> dict[str, list[str]]:
    shared = ("bash", "nm")
    modes = [mode for mode, tools in _NATIVE_TOOLS.items() if all(map(shutil.which, (*shared, *tools)))]
    if sys.platform != "linux":
        modes = []
    for mode in _NATIVE_TOOLS.keys() - modes:
        say(f"The native {mode} tests are left out: they need Linux and {', '.join((*shared, *_NATIVE_TOOLS[mode]))}.")
    return {"native tests": ["bash", "native/tests/run.sh", *modes]} if modes else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--full", action="store_true", help="only the full-size tests on the CPU; they need 20 GiB")
    only.add_argument("--gpu", action="store_true", help="only the tests that need an NVIDIA card")
    options, passed_on = parser.parse_known_args()
    environment = set_up(gpu=options.gpu)
    module = [environment.python, "-m"]

    if options.full or options.gpu or passed_on:
        marker = ["-m", "gpu" if options.gpu else "full", "-s"] if options.full or options.gpu else []
        return environment.run(*module, "pytest", *marker, *passed_on, cwd=ROOT)

    checks = {
        "ruff check": [*module, "ruff", "check"],
        "ruff format": [*module, "ruff", "format", "--check"],
        "mypy": [*module, "mypy"],
        **native_tests(),
    }
    failed = []
    for name, command in checks.items():
        say(f"== {name}")
        if environment.run(*command, cwd=ROOT):
            failed.append(name)
    say("== pytest")
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadfile"]  # each holds its own torch and models
    status = environment.run(*module, "pytest", "-q", *workers, cwd=ROOT, OMP_NUM_THREADS="1")
    if failed:
        say(f"Failed before pytest: {', '.join(failed)}.")
    return status or len(failed)


if __name__ == "__main__":
    sys.exit(main())
