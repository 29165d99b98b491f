"""A device that is open: its queue, its buffers and the programs that have been built for it."""

from __future__ import annotations

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from impasto._files import home, write_atomically
from impasto._units import format_bytes
from impasto.backends.opencl.device import OpenClDevice, handles
from impasto.backends.opencl.variants import KernelVariant
from impasto.errors import OutOfMemoryError

_CACHE_VERSION = 1
_OPTIONS = ["-cl-std=CL1.2", "-cl-mad-enable"]


class Place(NamedTuple):
    buffer: Any
    offset: int = 0


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def cache_folder(device: OpenClDevice) -> Path:
    """Where a driver's binaries are kept. Mali's drivers name their release in the device's version."""
    return home() / "opencl" / digest(str(_CACHE_VERSION), device.name, device.driver, device.version)[:16]


class Context:
    def __init__(self, device: OpenClDevice) -> None:
        self.device, self.handle = device, handles()[device.index]
        self._context = cl.Context([self.handle])
        self.queue = cl.CommandQueue(self._context)
        self.nothing = self.allocate(16)  # stands in for an address that is not given
        self._programs: dict[KernelVariant, Any] = {}

    def profiling_queue(self) -> Any:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.device.largest_allocation:
            raise OutOfMemoryError(
                f"One buffer of {format_bytes(nbytes)} is needed, and {self.device.name} allows "
                f"{format_bytes(self.device.largest_allocation)}. Choose a smaller size or batch."
            )

    def allocate(self, nbytes: int) -> Any:
        self.check_size(nbytes)
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def write(self, buffer: Any, offset: int, array: NDArray[Any]) -> None:
        cl.enqueue_copy(self.queue, buffer, np.ascontiguousarray(array).reshape(-1).view(np.uint8), dst_offset=offset)

    def read(self, buffer: Any, offset: int, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        cl.enqueue_copy(self.queue, array, buffer, src_offset=offset)
        return array

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        cl.enqueue_copy(
            self.queue, to.buffer, source.buffer, byte_count=nbytes, src_offset=source.offset, dst_offset=to.offset
        )

    def program(self, variant: KernelVariant) -> Any:
        """The built variant, from a cached binary or from source. Only a trial may be the first to build one."""
        if variant not in self._programs:
            source = variant.source
            path = cache_folder(self.device) / f"{variant.kernel}-{digest(source, *_OPTIONS)}.bin"
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                self._programs[variant] = self._load(path) or self._compile(source, path)
        return self._programs[variant]

    def _load(self, path: Path) -> Any:
        with suppress(OSError, cl.Error):
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # drivers crash on damaged binaries
                return cl.Program(self._context, [self.handle], [stored[32:]]).build(_OPTIONS)
        return None

    def _compile(self, source: str, path: Path) -> Any:
        program = cl.Program(self._context, source).build(_OPTIONS)
        with suppress(OSError, cl.Error):  # it only costs the next run some time
            if binary := bytes(program.binaries[0]):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, hashlib.sha256(binary).digest() + binary)
        return program
