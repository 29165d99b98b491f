"""Caps on time and memory, for tests that feed damaged files to a reader."""

import signal
import sys
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

SECONDS = 10  # of CPU, which a busy machine does not stretch; a case takes milliseconds
ADDRESS_SPACE = 512 << 20  # beyond what the process has already


@contextmanager
def capped(cases, *, seconds=SECONDS, traced_bytes=None):
    """Gives the cases back. One that takes over `seconds` fails, and on Linux a huge allocation raises MemoryError.

    `traced_bytes` is a closer cap on Python's and NumPy's own memory. Tracing makes a test several times slower.
    """

    def too_slow(*_):
        pytest.fail(f"A case took over {seconds} s of CPU")  # not an Exception, so no reader catches it

    def timed():
        for case in cases:
            began = time.thread_time()
            alarm(seconds)
            yield case
            if time.thread_time() - began > seconds:
                too_slow()

    with ExitStack() as stack:
        alarm = stack.enter_context(_alarm(too_slow))
        if sys.platform == "linux":
            stack.enter_context(_address_space(ADDRESS_SPACE))
        if traced_bytes:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        yield timed()
        assert not traced_bytes or tracemalloc.get_traced_memory()[1] < traced_bytes


@contextmanager
def _alarm(handler):
    """Windows has none, so there a slow case fails only once it ends."""
    if sys.platform == "win32":
        yield lambda seconds: None
        return
    before = signal.signal(signal.SIGPROF, handler)
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextmanager
def _address_space(more):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    wanted = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more
    limit = min([wanted, *(each for each in before if each != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
