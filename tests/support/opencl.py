"""Watching the OpenCL back end, and devices that are not here."""

from contextlib import contextmanager
from unittest import mock

from impasto.backends.opencl.device import OpenClDevice

H100 = OpenClDevice(
    0, "H100", "NVIDIA CUDA", "OpenCL 3.0 CUDA", 0x10DE, False, False, 132, 1980, 80 << 30, 4095 << 20, 48 << 10, 1024
)
PHONE = OpenClDevice(0, "Adreno", "QUALCOMM", "OpenCL 2.0", 0x5143, False, True, 4, 1, 6 << 30, 1 << 30, 32 << 10, 256)


@contextmanager
def recorded_allocations():
    """The size of every buffer that the driver gives."""
    from impasto.backends.opencl.context import Context

    sizes, real = [], Context.allocate

    def recording(context, nbytes):
        buffer = real(context, nbytes)
        sizes.append(buffer.size)
        return buffer

    with mock.patch.object(Context, "allocate", recording):
        yield sizes
