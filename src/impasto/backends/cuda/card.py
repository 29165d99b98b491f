"""What a card can do, and which sources of kernels are installed for it."""

import ctypes
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from impasto.backends.cuda.shared_objects import find_library
from impasto.errors import DeviceError
from impasto.graph.values import ByteType

_LEAST_TRITON = (3, 6)  # for compiling in parallel and for overlapping launches; it comes with torch 2.10
_SHARED_KIB = {(8, 0): 163, (8, 7): 163}  # the A100 and Jetson Orin have more than their generation's other cards
# Cards with the TU116 and TU117 chips: Turing without tensor cores. Only their names tell them from the RTX 20 series.
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d0|MX[45]50|T[456][05]0|T1[02]00|T2000|CMP 30HX)")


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
    cudnn_finds_runtime: bool = True  # see `front_end_finds_runtime`

    @property
    def has_faulty_float16(self) -> bool:
        """Whether this is a GTX 16 card or one of its kin, which are known for NaN and black pictures in float16."""
        return self.capability == (7, 5) and bool(_WITHOUT_TENSOR_CORES.search(self.name))

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.capability >= (9, 0)

    @property
    def byte_types(self) -> tuple[ByteType, ...]:
        """The 8-bit types that its tensor cores multiply. Rounding the operands takes Triton."""
        least: dict[ByteType, tuple[int, int]] = {"fp8": (8, 9), "int8": (8, 0)}
        return tuple(kind for kind, capability in least.items() if self.triton and self.capability >= capability)

    @property
    def architecture(self) -> str:
        """The capability as NVRTC names it, such as "89"."""
        return "".join(map(str, self.capability))

    @property
    def copies_tiles(self) -> bool:
        """Whether Triton's tiles come into shared memory through the copy engine (TMA).

        On RTX 50 cards Triton 3.6 compiles the copy to a call into the driver, which keeps gigabytes of memory for it.
        """
        return self.capability[0] in (9, 10) or (self.capability >= (10, 0) and _has_triton((3, 7)))

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return _SHARED_KIB.get(self.capability, 227 if self.capability[0] in (9, 10, 11) else 99) << 10

    def shortcomings(self) -> list[str]:
        """Notes on what is missing. Each names one package: Impasto's extra would also raise a host's torch."""
        notes = []
        if self.has_faulty_float16:
            notes.append(f"{self.name} is known for black pictures in float16, so float32 is its default.")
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
    cudnn = find_spec("cudnn") is not None and (torch.backends.cudnn.version() or 0) >= 90000
    return Card(
        device=torch.device("cuda", index),
        name=found.name,
        capability=capability,
        processors=found.multi_processor_count,
        triton=triton,
        cudnn=cudnn,
        cublas=find_library("cublasLt") is not None,
        hopper=bool(clusters),
        clusters=clusters,
        nvrtc=find_library("nvrtc") is not None,
        cudnn_finds_runtime=cudnn and front_end_finds_runtime(),
    )


def front_end_finds_runtime() -> bool:
    """Whether cuDNN's front end can plan attention, for which it opens the CUDA runtime by itself.

    It tries these two names, on Windows too, and fails unless exactly one opens. The releases that can be told another
    name still fail on Windows, where they take a stale error code for the address of a message.
    """
    opened = []
    for name in ("libcudart.so.12", "libcudart.so.13"):
        with suppress(OSError):
            opened.append(ctypes.CDLL(name))
    return len(opened) == 1


def _has_triton(least: tuple[int, int] = _LEAST_TRITON) -> bool:
    try:
        return _release(import_module("triton").__version__) >= least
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
