"""Which devices there are, or why there are none. A child process asks, since loading a driver can crash."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec

from impasto.backends.opencl import android
from impasto.backends.opencl.child import ChildDiedError, ask, reply
from impasto.backends.opencl.device import OpenClDevice, describe, handles

_PATIENCE = 120.0
_INSTALL = "Run `pip install pyopencl`."
_DRIVERS = {
    "win32": "Install the graphics driver from your GPU's maker, which includes OpenCL.",
    "darwin": "macOS includes OpenCL, but a virtual machine may have no device.",
    "linux": (
        "Install your GPU's driver: on Debian and Ubuntu, intel-opencl-icd, mesa-opencl-icd or "
        "rocm-opencl-icd for AMD, or nvidia-opencl-icd. pocl-opencl-icd runs on the CPU."
    ),
}


@dataclass(frozen=True)
class Survey:
    devices: tuple[OpenClDevice, ...] = ()
    problem: str | None = None
    fix: str | None = None


def survey() -> Survey:
    if find_spec("pyopencl") is None:
        return Survey((), "pyopencl is not installed", android.INSTALL if android.is_android() else _INSTALL)
    return _survey_drivers()


@cache
def _survey_drivers() -> Survey:
    devices, problem = _look()
    if devices:
        return Survey(devices)
    if android.is_android():
        return Survey((), problem, android.fix(lambda variables: bool(_look(variables)[0])))
    return Survey((), problem, _DRIVERS.get(sys.platform, _DRIVERS["linux"]))


def _look(variables: Mapping[str, str] | None = None) -> tuple[tuple[OpenClDevice, ...], str]:
    try:
        with closing(ask(__name__, None, _PATIENCE, variables)) as replies:  # some drivers crash only on the way out
            answer = next(replies, "the driver quit as it was loaded")
    except ChildDiedError as death:
        return (), f"the driver {death} as it was loaded"
    return ((), answer) if isinstance(answer, str) else (tuple(OpenClDevice(**fields) for fields in answer), "")


def serve(request: None) -> None:
    try:
        import pyopencl as cl
    except ImportError as error:
        reply(f"pyopencl does not load ({error})")
        return
    try:
        reply([asdict(describe(*each)) for each in enumerate(handles())] or "no driver has a device")
    except cl.Error as error:
        reply(f"no driver loads ({error})")
