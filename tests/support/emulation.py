"""Runs the source of NVRTC's plain kernels as C++ on the CPU."""

import ctypes
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import pytest

from support.cards import InterpretedBackend
from support.checkpoints import scratch
from support.internals import load_cuda_modules_with


def emulate_modules(monkeypatch):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("emulating CUDA needs Linux and a C++ compiler")
    load_cuda_modules_with(monkeypatch, _loaded)


def emulated_card(monkeypatch):
    """A back end that has NVRTC's kernels and torch's."""
    emulate_modules(monkeypatch)
    backend = InterpretedBackend(triton=False)
    backend.card = replace(backend.card, nvrtc=True)
    return backend


@cache
def _loaded(module, device):
    library = Path(mkdtemp(dir=scratch().name)) / "kernel.so"
    barriers = int(module.function not in ("pointwise", "philox_normal") and "#define LORA 0" not in module.source)
    source = module.source.replace(files("impasto.backends.cuda.nvrtc_kernels").joinpath("half.cuh").read_text(), "")
    call = f"emulate({module.function}, *params, THREADS, {barriers}, grid)"
    source += f'\nextern "C" void run(Params* params, unsigned* grid) {{ {call}; }}'
    shim = Path(__file__).with_name("emulated_cuda.h")
    checks = [
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]  # a card faults on a load that is not aligned
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *checks, "-include", shim, "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    run = ctypes.CDLL(str(library)).run
    return SimpleNamespace(
        launch=lambda params, grid, *_, **__: run(ctypes.byref(params), (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3]))
    )
