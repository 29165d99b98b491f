"""From what --device says to a back end."""

import ctypes
import re
from importlib.util import find_spec
from typing import get_args

from impasto.backends.base import Backend, ConvMode
from impasto.errors import DeviceError, RequestError


def open_backend(device: str = "auto", *, threads: int | None = None, conv: ConvMode = "auto") -> Backend:
    """`auto` is cuda where it works, else cpu; opencl only where the CPU kernels are missing."""
    if conv not in get_args(ConvMode):
        raise RequestError(f"Unknown convolution mode {conv!r}. Choose from: {', '.join(get_args(ConvMode))}.")
    if device == "auto":
        device = "cuda" if _has_cuda() else "opencl" if _needs_opencl() else "cpu"
    if device == "cpu":
        from impasto.backends.cpu.backend import CpuBackend

        return CpuBackend(threads=threads, conv=conv)
    if other := re.fullmatch(r"opencl(?::(\d{1,3}))?", device):
        from impasto.backends.opencl import open_opencl

        return open_opencl(int(other[1] or 0), conv)
    card = re.fullmatch(r"cuda(?::(\d{1,3}))?", device)
    if not card and device not in ("tensorrt", "reference"):
        raise DeviceError(
            f"Unknown device {device!r}. Choose from: auto, cpu, cuda, cuda:N, opencl, opencl:N, tensorrt, reference."
        )
    if conv != "auto":
        raise RequestError(f"--conv {conv} is for the CPU and OpenCL; {device} chooses for itself. Drop it.")
    if card:
        from impasto.backends.cuda import open_cuda

        return open_cuda(int(card[1] or 0))
    if device == "tensorrt":
        from impasto.tensorrt.device import open_tensorrt

        return open_tensorrt()
    from impasto.backends.reference.backend import ReferenceBackend

    return ReferenceBackend()


def _needs_opencl() -> bool:
    from impasto.backends.cpu.extension import missing

    if missing() is None:
        return False
    from impasto.backends.opencl.discovery import survey

    return bool(survey().devices)


def _has_cuda() -> bool:
    # Importing torch takes seconds and hundreds of MiB, which a job on the CPU would carry beyond --max-memory.
    if find_spec("torch") is None or not _has_nvidia_driver():
        return False
    from impasto.backends.cuda import missing

    return missing() is None


def _has_nvidia_driver() -> bool:
    from impasto.backends.cuda import DRIVER_LIBRARY

    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True
