"""The OpenCL back end, which docs/opencl.md describes. Private. Importing this much loads no driver."""

from __future__ import annotations

from typing import TYPE_CHECKING

from impasto.backends.base import Backend
from impasto.errors import DeviceError

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode


def open_opencl(index: int = 0, conv: ConvMode = "auto") -> Backend:
    from impasto.backends.opencl.discovery import survey

    found = survey()
    if not found.devices:
        raise DeviceError(f"OpenCL cannot be used: {found.problem}. {found.fix}")
    if index >= len(found.devices):
        names = "; ".join(f"opencl:{device.index} ({device.name})" for device in found.devices)
        raise DeviceError(f"There is no opencl:{index}. Choose from: {names}.")
    from impasto.backends.opencl.backend import OpenClBackend

    return OpenClBackend(found.devices[index], conv)
