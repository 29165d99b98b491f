"""From what --device and --precision say to a back end."""

import ctypes
import os
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Literal, get_args

from impasto._files import Location
from impasto._shell import command_line
from impasto.backends.base import Backend, ConvMode
from impasto.engines.profile import Profile
from impasto.errors import DeviceError, RequestError
from impasto.graph.values import Precision
from impasto.graph.weight import BlockType

AttentionMode = Literal["auto", "8bit"]

_EXAMPLES = {"device": "cuda:0", "precision": "f16", "conv": "winograd", "type": "q8_0", "attention": "8bit"}
_SPELLINGS = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}
_PCI_DEVICES = Path("/sys/bus/pci/devices")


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
    from impasto.backends.cuda.driver_library import DRIVER_LIBRARY

    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def _has_nvidia_chip() -> bool:
    """Whether Linux sees a display controller of NVIDIA's, which it does without any driver."""
    with suppress(OSError):
        ids = ((path / "vendor").read_bytes() + (path / "class").read_bytes() for path in _PCI_DEVICES.iterdir())
        return any(found.startswith(b"0x10de\n0x03") for found in ids)
    return False


def card_obstacle() -> str | None:
    """Why this machine's NVIDIA card cannot be used, and the way out. None if it can, or there is no sign of one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # it is hidden on purpose
        return None
    if _has_nvidia_driver():
        from impasto.backends.cuda import missing

        return missing()
    if _has_nvidia_chip():
        return "NVIDIA's driver is not installed. Install it or, in a container, give the container the card."
    return None


@dataclass(frozen=True)
class DeviceOptions:
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    conv: ConvMode = "auto"
    type: BlockType | None = None  # what weights are quantised to as they are loaded
    attention: str = "auto"

    def __post_init__(self) -> None:
        """Names are read in any case, and a precision also as torch and diffusers spell it."""
        for field, example in _EXAMPLES.items():
            if isinstance(name := getattr(self, field), str):
                object.__setattr__(self, field, _SPELLINGS.get(name.lower(), name.lower()))
            elif name is not None or field != "type":
                raise RequestError(f'The {field} must be text, such as "{example}", not {reprlib.repr(name)}.')
        if self.threads is not None and (isinstance(self.threads, bool) or not isinstance(self.threads, Integral)):
            raise RequestError(f"The threads must be a whole number, not {reprlib.repr(self.threads)}.")
        if self.attention not in (modes := get_args(AttentionMode)):
            raise RequestError(f"Unknown attention {self.attention[:60]!r}. Choose from: {', '.join(modes)}.")

    def open(self) -> Backend:
        if self.type not in (None, *(types := get_args(BlockType))):
            other = ", or pass it to --precision" if self.type in get_args(Precision) else ""
            raise RequestError(f"Unknown type {str(self.type)[:60]!r}. Choose from: {', '.join(types)}{other}.")
        if self.precision not in (names := ("auto", *get_args(Precision))):
            raise RequestError(f"Unknown precision {self.precision!r}. Choose from: {', '.join(names)}.")
        backend = open_backend(self.device, threads=self.threads, conv=self.conv)
        if self.precision not in ("auto", *backend.precisions):
            raise DeviceError(
                f"{backend.device} has no {self.precision}. Choose from: {', '.join(backend.precisions)}."
            )
        self.check_attention(backend)
        return backend

    def check_attention(self, backend: Backend) -> None:
        if self.attention == "8bit" and not backend.byte_types:
            raise RequestError(
                f"{backend.device} has no 8-bit attention, which needs the device cuda, a card of the RTX 30 series "
                "or later, and Triton. Drop --attention."
            )
        if self.attention == "8bit" and self.precision == "f32":
            raise RequestError("8-bit attention does not go with float32. Drop --attention, or drop --precision f32.")

    @property
    def notes(self) -> list[str]:
        """Why `auto` passes over a card that the machine has."""
        obstacle = card_obstacle() if self.device == "auto" else None
        return [f"The NVIDIA card is not used, so this is far slower. {obstacle}"] if obstacle else []

    def precision_on(self, backend: Backend) -> Precision:
        return next(name for name in backend.precisions if self.precision in ("auto", name))

    def build_command(self, model: Location | None, profiles: Sequence[Profile]) -> str:
        """The command that builds these profiles, for a user to copy. A model of None is the demo."""
        named = [] if model is None else [os.fspath(model)]
        specs = (word for profile in profiles for word in ("--profile", profile.spec()))
        given = {"--device": self.device, "--precision": self.precision, "--conv": self.conv, "-t": self.threads}
        given["--attention"] = self.attention
        flags = (word for flag, value in given.items() if value not in (None, "auto") for word in (flag, str(value)))
        return command_line(["impasto", "build", *named, *specs, *flags])


def wide_range(backend: Backend, precision: Precision) -> Precision:
    if precision != "f16":
        return precision
    return "bf16" if "bf16" in backend.precisions else "f32"
