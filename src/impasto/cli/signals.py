"""Stopping in good order when the system asks: on `kill`, a closed terminal or a container's end."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from impasto._staging import discard_staging_folders

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_REPEAT_SECONDS = 2.0  # `timeout` and shells send a signal twice, and the second must not interrupt the cleaning up


@contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    """Within the block, a signal to stop raises KeyboardInterrupt. After it, the process ends by that signal."""
    received, last = None, -math.inf

    def interrupt(number: int, frame: object) -> None:
        nonlocal received, last
        if time.monotonic() - last > _REPEAT_SECONDS:
            received, last = number, time.monotonic()
            raise KeyboardInterrupt

    # A signal that is ignored, as under nohup, or that a calling program handles, is left alone.
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in _STOP_SIGNALS if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, interrupt)
        yield
    finally:
        if received is not None:
            discard_staging_folders()
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received is not None:
            signal.raise_signal(received)
