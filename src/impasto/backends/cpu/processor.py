"""What the system says about the CPU."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def processor_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        field, _, value = line.partition(":")
        if field.strip() in ("model name", "Hardware"):
            return " ".join(value.split())
    return platform.processor() or platform.machine()


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or as many as its container's quota keeps busy if that is fewer."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([allowed, *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in CPUs, of each control group that holds this process, in version 2 or version 1."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                words = _text(mount / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                words = [_text(mount / "cpu" / folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
            else:
                break
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # no limit is "max" or -1
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
