"""Sets up the test environment, and runs the linters, the type checker, the native tests and pytest side by side."""

import argparse
import os
import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from environment import ROOT, Environment, say
from programs import install_packages, missing_packages
from wine import TESTS, WindowsPython

_CPU_TORCH = "torch==2.13.0"
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# They compile the GPU's kernels, and interpret some, without a card. A CUDA torch brings its own.
_COMPILERS = ("triton==3.6.0", "nvidia-cuda-nvrtc==13.0.*")
_ORACLES = ("k-diffusion==0.1.1.post1", "spandrel==0.4.*")  # the parts used need none of their heavy dependencies
_NATIVE_TOOLS = {"asan": ("c++",), "tsan": ("c++",), "aarch64": ("aarch64-linux-gnu-g++", "qemu-aarch64")}
_LINTERS = {
    "ruff check": ("ruff", "check"),
    "ruff format": ("ruff", "format", "--check"),
    "mypy": ("mypy",),
    "import-linter": ("lint-imports", "--no-cache"),
}
_MARKERS = {"full": "full and not gpu and not tensorrt", "gpu": "gpu and not tensorrt", "tensorrt": "tensorrt"}
_WORKERS = ("-n", "auto", "--maxprocesses", "4")  # each holds its own torch and models
# glibc then keeps freed memory for the next allocation and asks for huge pages. Other systems ignore it.
_MALLOC = {"hugetlb": 1, "tcache_count": 2000, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20}
_STARTED = time.monotonic()


def set_up(environment: Environment, *, gpu: bool) -> None:
    if environment.is_current:
        return
    environment.create()
    environment.prefer_uv()
    pinned = []
    if not gpu and sys.platform == "linux":
        # PyPI's torch for Linux brings gigabytes of CUDA. Whoever has told pip where to look is left to that.
        directed = {"index-url", "extra-index-url", "find-links", "no-index"} & environment.pip_settings.keys()
        pinned = [_CPU_TORCH, *_COMPILERS]
        if not directed:
            environment.install("--no-deps", _CPU_TORCH, "--extra-index-url", _CPU_INDEX)
    environment.install("--no-deps", *_ORACLES)
    environment.install_impasto("[test,cuda]" if gpu else "[test]", *pinned, strict=True)


def announce(name: str, passed: bool, printed: str = "") -> bool:
    say(f"\n== {name} {'passed' if passed else 'FAILED'} at {time.monotonic() - _STARTED:.0f} s\n{printed}".rstrip())
    return passed


def check(environment: Environment, name: str, *command: str) -> bool:
    """Runs a command, prints its output in one piece at its end, and returns whether it passed."""
    done = environment.capture(*command, cwd=ROOT)
    return announce(name, done.returncode == 0, done.stdout)


def check_native(environment: Environment, mode: str, installing: list[Future[None]]) -> bool:
    """Runs one mode of the native tests as soon as its tools are there, yielding the cores to the set-up and pytest."""
    tools = ("bash", "cmake", "nice", "nm", *_NATIVE_TOOLS[mode])

    def ready() -> bool:
        found = (shutil.which(tool) or shutil.which(tool, path=environment.programs) for tool in tools)
        return sys.platform == "linux" and all(found)

    for installation in installing:
        if not ready():
            wait([installation])
    if not ready():
        say(f"The native {mode} tests are left out: they need Linux and {', '.join(tools)}.")
        return True
    return check(environment, f"native {mode}", "nice", "bash", "native/tests/run.sh", mode)


def check_all(environment: Environment, *, install: bool) -> int:
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{key}={value}" for key, value in _MALLOC.items()))
    with ThreadPoolExecutor(3 + len(_NATIVE_TOOLS) + len(_LINTERS)) as pool:
        installing = [pool.submit(install_packages)] if install else []
        if not shutil.which("c++"):
            wait(installing)
        installing.append(pool.submit(set_up, environment, gpu=False))
        checks = {f"native {mode}": pool.submit(check_native, environment, mode, installing) for mode in _NATIVE_TOOLS}
        for installation in installing:
            installation.result()
        announce("set-up", True)
        pool.submit(environment.capture, environment.python, "-m", "support.downloads", cwd=ROOT / "tests")
        for name, (program, *words) in _LINTERS.items():
            checks[name] = pool.submit(check, environment, name, str(environment.programs / program), *words)
        by_file = ("--dist", "loadfile", "--no-loadscope-reorder")  # in the order that tests/conftest.py gives
        options = ("-q", "--disable-warnings", "--durations=20", *_WORKERS, *by_file)
        pytest = (environment.python, "-m", "pytest", *options)
        status = environment.run(*pytest, cwd=ROOT, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        results = {"pytest": announce("pytest", status == 0)} | {name: done.result() for name, done in checks.items()}
    if missing := missing_packages():
        say(f"Tests that need these system packages, as Debian names them, were skipped: {', '.join(missing)}.")
    failed = [name for name, passed in results.items() if not passed]
    say(f"\nFailed: {', '.join(failed)}." if failed else "\nEverything passed.")
    return int(bool(failed))


def check_wine(passed_on: list[str]) -> int:
    python = WindowsPython()
    python.set_up()
    # pytest takes these only if the command line names no tests.
    return python.run("-m", "pytest", "-q", "--disable-warnings", "-o", f"testpaths={' '.join(TESTS)}", *passed_on)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--install-programs", action="store_true", help="use apt-get for missing programs; needs root")
    only = parser.add_mutually_exclusive_group()
    for name, tests in {
        "full": "the full-size tests on the CPU; they need 20 GiB",
        "gpu": "the tests that need an NVIDIA card",
        "tensorrt": "the tests that need a card on which TensorRT or TensorRT-RTX runs",
        "wine": "the CPU, file, store and command-line tests, with a Windows wheel under Wine",
    }.items():
        only.add_argument(f"--{name}", dest="only", action="store_const", const=name, help=f"only {tests}")
    options, passed_on = parser.parse_known_args()
    if options.only == "wine":
        return check_wine(passed_on)
    # The GPU tests have an environment of their own, so that neither build of torch replaces the other.
    gpu = options.only in ("gpu", "tensorrt")
    environment = Environment(".venv-gpu" if gpu else ".venv-test", inherit=gpu)
    if not options.only and not passed_on:
        return check_all(environment, install=options.install_programs)
    if options.install_programs:
        install_packages()
    set_up(environment, gpu=gpu)
    marker = ["-m", _MARKERS[options.only], "-s"] if options.only else []
    return environment.run(environment.python, "-m", "pytest", *marker, *passed_on, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
