"""How much memory the host can still give this process."""

import ctypes
import sys
from pathlib import Path


def free_host_bytes() -> int | None:
    """The host's free memory, or None if unknown. The core has no psutil, which phones cannot always build."""
    return _windows_status()[4] if sys.platform == "win32" else _linux_free(swap=True)  # memory and page file together


def pinnable_host_bytes(pinned: int = 0) -> int:
    """The memory that could be pinned, with the bytes that are so already.

    Swap cannot be, and Windows lets a card have half of the machine's memory at most.
    """
    if sys.platform == "win32":
        total, free = _windows_status()[1:3]
        return min(free + pinned, total // 2)
    return max(0, _linux_free(swap=False) or 0) + pinned


def _windows_status() -> list[int]:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, whose first field is its size
    if sys.platform == "win32":
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    return list(status)


def _linux_free(*, swap: bool) -> int | None:
    machine = _numbers("/proc/meminfo")
    if "MemAvailable" not in machine:
        return None
    free = 1024 * (machine["MemAvailable"] + swap * machine.get("SwapFree", 0))
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no container, or one with no limit
        return free
    return min(free, limit - _numbers("/sys/fs/cgroup/memory.stat").get("anon", 0))


def _numbers(path: str) -> dict[str, int]:
    try:
        return {
            name.rstrip(":"): int(number) for name, number, *_ in map(str.split, Path(path).read_text().splitlines())
        }
    except (OSError, ValueError):
        return {}
