"""Checks what this installation has and lacks. No check may fail because an optional part is absent or broken."""

import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from impasto._files import home
from impasto._units import format_bytes
from impasto._version import __version__
from impasto.backends import cuda
from impasto.backends.cpu import extension
from impasto.backends.cpu.processor import processor_name, usable_cpus
from impasto.backends.host_memory import free_host_bytes
from impasto.backends.opencl import android
from impasto.backends.opencl.discovery import survey
from impasto.checkpoints.loading import open_checkpoint
from impasto.engines.store import EngineStore
from impasto.errors import ImpastoError
from impasto.pipeline.devices import card_obstacle
from impasto.tensorrt.device import describe_tensorrt

_INSTALL_CUDA = f"For an NVIDIA card, run {cuda.install_command()}."
_COPY_HEADERS = "Copy the folders include and libs next to python.exe, from an installed Python of the same version."
_REINSTALL = "Repeat the pip command that installed Impasto with `--force-reinstall`."


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "missing", "problem"]
    found: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    device: str | None  # what --device auto means here; None if it would fail
    findings: list[Finding]


def diagnose() -> Diagnosis:
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "Python": _python,
        "Processor": _processor,
        "CPU kernels": _cpu_kernels,
        "PyTorch": lambda: _package("PyTorch", "torch"),
        "Card": _cards,
        "Triton": _triton,
        "cuDNN front end": lambda: _package("cuDNN front end", "cudnn"),
        "TensorRT": _tensorrt,
        "OpenCL": _opencl,
        "Demo model": _demo,
        "Home folder": _home,
        "Engines": _engines,
    }
    findings: list[Finding] = []
    for name, check in checks.items():
        try:
            findings += check()
        except Exception as error:  # a broken driver or package may raise anything
            findings.append(Finding(name, "problem", _first_line(error), _REINSTALL))
    working = {finding.name for finding in findings if finding.status == "ok"}
    devices = {"Card": "cuda", "CPU kernels": "cpu", "OpenCL": "opencl"}
    return Diagnosis(next((device for name, device in devices.items() if name in working), None), findings)


def _python() -> Iterator[Finding]:
    yield Finding("Impasto", "ok", __version__)
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("Interpreter", "ok", sys.executable)


def _processor() -> Iterator[Finding]:
    yield Finding("Processor", "ok", processor_name())
    yield Finding("Threads", "ok", str(usable_cpus()))
    if (free := free_host_bytes()) is not None:
        yield Finding("Memory", "ok", f"{format_bytes(free)} free")


def _cpu_kernels() -> Iterator[Finding]:
    if fix := extension.missing():
        yield Finding("CPU kernels", "missing", "not available", fix)
        return
    try:
        used = extension.choose_isa().name
    except ImpastoError as error:
        yield Finding("CPU kernels", "problem", "no instruction set is chosen", str(error))
        return
    others = [isa.name for isa in extension.native.instruction_sets() if isa.supported and isa.name != used]
    yield Finding("CPU kernels", "ok", used + (f" (this CPU also runs {', '.join(others)})" if others else ""))


def _package(name: str, module: str) -> Iterator[Finding]:
    try:
        version = getattr(import_module(module), "__version__", "installed")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            yield Finding(name, "missing", "not installed; only NVIDIA cards need it", _INSTALL_CUDA)
        else:
            yield Finding(name, "problem", f"does not load: {_first_line(error)}", _INSTALL_CUDA)
    else:
        yield Finding(name, "ok", str(version))


def _triton() -> Iterator[Finding]:
    """Triton compiles a C module for each kernel. For Windows it brings its compiler, but not Python's headers."""
    (found,) = _package("Triton", "triton")
    has_compiler = sys.platform == "win32" or "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    if found.status != "ok" or (has_compiler and has_headers):
        yield found
        return
    lacks = "Python's headers" if has_compiler else "a C compiler"
    fix = _COPY_HEADERS if sys.platform == "win32" else "On Debian or Ubuntu, run `apt install gcc python3-dev`."
    yield Finding("Triton", "problem", f"{found.found}, but its kernels cannot run without {lacks}", fix)


def _cards() -> Iterator[Finding]:
    if reason := cuda.missing():
        fix = card_obstacle() or (reason if sys.modules.get("torch") else _INSTALL_CUDA)
        yield Finding("Card", "missing", "none can be used", fix)
        return
    import torch

    from impasto.backends.cuda.card import find_card

    for index in range(torch.cuda.device_count()):
        card, size = find_card(index), format_bytes(torch.cuda.get_device_properties(index).total_memory)
        found = "cuda:{}, {}, {}, compute capability {}.{}".format(index, card.name, size, *card.capability)
        yield Finding("Card", "ok", found, " ".join(card.shortcomings()) or None)


def _tensorrt() -> Iterator[Finding]:
    installed, found = describe_tensorrt()
    yield Finding("TensorRT", "ok", found) if installed else Finding("TensorRT", "missing", "not installed", found)


def _opencl() -> Iterator[Finding]:
    if android.is_android():
        libraries = ", ".join(map(str, android.vendor_libraries()))
        yield Finding("Phone's driver", "ok" if libraries else "missing", libraries or "no OpenCL library was found")
    found = survey()
    for device in found.devices:
        sizes = f"{format_bytes(device.memory_bytes)}, at most {format_bytes(device.largest_allocation)} in one buffer"
        yield Finding("OpenCL", "ok", f"opencl:{device.index}, {device.name}, {device.driver}, {sizes}")
    if found.problem:
        yield Finding("OpenCL", "missing", found.problem, found.fix)


def _demo() -> Iterator[Finding]:
    yield Finding("Demo model", "ok", str(open_checkpoint(None).path))


def _home() -> Iterator[Finding]:
    try:
        EngineStore().check_writable()
    except ImpastoError as error:
        yield Finding("Home folder", "problem", f"{home()} cannot be written to", str(error))
    else:
        yield Finding("Home folder", "ok", str(home()))


def _engines() -> Iterator[Finding]:
    engines, problems = EngineStore().scan()
    hint = "`impasto engines list` shows them" if engines else "jobs run without; `impasto build` tunes for a size"
    yield Finding("Engines", "ok", f"{len(engines) or 'none'} built; {hint}")
    for problem in problems:
        yield Finding("Damaged file", "problem", problem.path.name, problem.message)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
