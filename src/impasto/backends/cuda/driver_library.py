"""The name of NVIDIA's driver library. Loading it shows, without torch, whether a machine has the driver."""

import sys

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
