"""Pinned host memory, which the card reads by itself at the speed of the bus.

torch rounds its pinned blocks up to powers of two and keeps them when they are dropped. So the large blocks here are
mapped from the system, and registered with the driver.
"""

import mmap
import sys
import weakref
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from impasto.backends.cuda import driver

_MAPPERS = 6


def runtime_of(device: torch.device) -> Any:
    """torch.cuda, or for the tests' imitation of a card torch.cpu, whose streams and events do nothing."""
    return getattr(torch, device.type)


def pinned_blocks(sizes: Sequence[int], device: torch.device) -> Generator[torch.Tensor, None, None]:
    """A block of each size. Where the system refuses to pin one, copies from it are slower but just as right."""
    pool = ThreadPoolExecutor(_MAPPERS)
    try:
        mapped = deque(pool.submit(_mapped, nbytes) for nbytes in sizes)
        while mapped:
            pages = mapped.popleft().result()
            if device.type == "cuda":
                _pin(pages, device)
            yield torch.from_numpy(pages)
    finally:
        pool.shutdown(cancel_futures=True)


def _mapped(nbytes: int) -> NDArray[np.uint8]:
    """Pages of their own, which go back to the system when they are dropped, as malloc's might not."""
    if sys.platform == "linux":
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel may lack huge pages, which are pinned and copied faster
            memory.madvise(mmap.MADV_HUGEPAGE)
    else:
        memory = mmap.mmap(-1, nbytes)
    pages = np.frombuffer(memory, np.uint8)
    pages[:: mmap.PAGESIZE] = 0  # this is most of pinning's cost, and the driver would do it in one thread
    return pages


def _pin(pages: NDArray[np.uint8], device: torch.device) -> None:
    torch.cuda.current_stream(device).query()  # makes the context current
    if driver.register_host(pages.ctypes.data, pages.nbytes):
        finalizer: Any = weakref.finalize(pages, _unpin, pages.ctypes.data, device)
        finalizer.atexit = False


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # a copy may still be reading it
        driver.unregister_host(address)
