import signal
from contextlib import contextmanager


@contextmanager
def feeling_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and the job's children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
