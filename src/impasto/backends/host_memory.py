"""How much memory the host can still give this process."""

import ctypes
import sys
from pathlib import Path


def free_host_bytes() -> int | None:
    """The host's free memory, or None if unknown. The core has no psutil, which phones cannot always build."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, whose first field is its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[4])  # memory and page file together
    machine = _numbers("/proc/meminfo")
    if "MemAvailable" not in machine:
        return None
    free = 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0))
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
