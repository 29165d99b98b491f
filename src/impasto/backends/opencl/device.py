"""What is known of a device. Planning needs no more, and so no context."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_NVIDIA, _AMD = 0x10DE, 0x1002
_MOST_BYTES = (4 << 30) - (1 << 20)  # the kernels' offsets have 32 bits


@dataclass(frozen=True)
class OpenClDevice:
    index: int
    name: str
    driver: str
    version: str  # of OpenCL
    vendor_id: int
    is_cpu: bool
    shares_host_memory: bool
    units: int
    megahertz: int
    memory_bytes: int
    largest_allocation: int
    local_bytes: int
    largest_group: int

    @property
    def is_nvidia(self) -> bool:
        return self.vendor_id == _NVIDIA and "CUDA" in self.version

    @property
    def has_many_registers(self) -> bool:
        """Whether a thread can hold 64 sums. Phones' and Intel's GPUs have 64 to 128 in all."""
        return self.vendor_id in (_NVIDIA, _AMD) and not self.is_cpu

    @property
    def flops_per_launch(self) -> float:
        """The most work in one launch: a tenth of a second's, far below any display's watchdog. CPUs have none.

        No GPU's compute unit does less than 16 a cycle, and some phones report a clock of 1 MHz.
        """
        return float("inf") if self.is_cpu else 0.1 * 16 * self.units * max(self.megahertz, 300) * 1e6


def handles() -> list[Any]:
    """pyopencl's devices in the order of opencl:N. GPUs come first, and cards before built-in ones."""
    import pyopencl as cl

    found = []
    for platform in cl.get_platforms():
        try:
            found += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    usable = [handle for handle in found if handle.available and handle.compiler_available]
    return sorted(usable, key=lambda handle: (_is_cpu(handle), _shares_host_memory(handle)))


def describe(index: int, handle: Any) -> OpenClDevice:
    return OpenClDevice(
        index=index,
        name=handle.name.strip(),
        driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
        version=handle.version.strip(),
        vendor_id=handle.vendor_id,
        is_cpu=_is_cpu(handle),
        shares_host_memory=_shares_host_memory(handle),
        units=handle.max_compute_units,
        megahertz=handle.max_clock_frequency,
        memory_bytes=handle.global_mem_size,
        largest_allocation=min(handle.max_mem_alloc_size, _MOST_BYTES),
        local_bytes=handle.local_mem_size,
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
    )


def _is_cpu(handle: Any) -> bool:
    import pyopencl as cl

    return bool(handle.type & cl.device_type.CPU)


def _shares_host_memory(handle: Any) -> bool:
    import pyopencl as cl

    try:
        return bool(handle.host_unified_memory)
    except cl.Error:  # deprecated since 2.0
        return _is_cpu(handle)
