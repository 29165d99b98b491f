"""What a card can do, and which sources of kernels are installed for it."""

import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from impasto.backends.cuda.shared_objects import find_library
from impasto.errors import DeviceError

_LEAST_TRITON = (3, 6)  # for compiling in parallel and for overlapping launches; it comes with torch 2.10


@dataclass(frozen=True)
class Card:
    device: torch.device
    name: str
    capability: tuple[int, int]
    processors: int
    triton: bool
    cudnn: bool
    cublas: bool
    hopper: bool  # whether our wgmma kernels are used
    clusters: tuple[int, ...] = ()  # with `hopper`: how many clusters of 1 to 8 blocks fit at once, a block a processor
    nvrtc: bool = False

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.capability >= (9, 0)

    def shortcomings(self) -> list[str]:
        """Notes on what is missing. Each names one package: Impasto's extra would also raise a host's torch."""
        notes = []
        if self.capability < (8, 0):
            notes.append(f"{self.name} is older than the RTX 30 series, so Impasto's fastest kernels cannot run.")
        elif not self.triton and _release(torch.__version__) < (2, 10):
            notes.append(f"torch {torch.__version__} is older than 2.10, so Impasto's fastest kernels cannot run.")
        elif not self.triton:
            notes.append(_missing("Triton 3.6", "triton-windows" if sys.platform == "win32" else "triton"))
        elif not self.cudnn and not self.hopper:
            notes.append(_missing("cuDNN's front end", '"nvidia-cudnn-frontend==1.18.*"'))
        if not self.nvrtc or (self.triton and self.capability == (9, 0) and not self.hopper):
            notes.append("NVRTC is missing or does not work, so slower kernels stand in. Install torch again.")
        return notes


def _missing(name: str, package: str) -> str:
    return f"{name} is missing or does not work, so slower kernels stand in. Run: pip install {package}"


def find_card(index: int) -> Card:
    count = torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"There is no cuda:{index}. Choose from: {', '.join(f'cuda:{i}' for i in range(count))}.")
    found = torch.cuda.get_device_properties(index)
    capability = (found.major, found.minor)
    triton = capability >= (8, 0) and _has_triton()
    clusters = _clusters(index) if triton and capability == (9, 0) else ()
    return Card(
        device=torch.device("cuda", index),
        name=found.name,
        capability=capability,
        processors=found.multi_processor_count,
        triton=triton,
        cudnn=find_spec("cudnn") is not None and (torch.backends.cudnn.version() or 0) >= 90000,
        cublas=find_library("cublasLt") is not None,
        hopper=bool(clusters),
        clusters=clusters,
        nvrtc=find_library("nvrtc") is not None,
    )


def _has_triton() -> bool:
    try:
        return _release(import_module("triton").__version__) >= _LEAST_TRITON
    except (ImportError, OSError, AttributeError):
        return False


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@cache
def _clusters(index: int) -> tuple[int, ...]:
    """A cluster stays within one group of processors, and cards of one name differ in which of them are disabled."""
    from impasto.backends.cuda import driver, nvrtc

    try:
        with torch.cuda.device(index):
            torch.cuda.synchronize()  # makes the context current
            probe = driver.Function(nvrtc.cubin('extern "C" __global__ void probe() {}'), "probe", 384, 200 << 10)
            return (
                torch.cuda.get_device_properties(index).multi_processor_count,
                *map(probe.resident_clusters, range(2, 9)),
            )
    except RuntimeError:
        return ()
