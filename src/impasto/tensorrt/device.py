"""Opens the tensorrt device: the UNet through TensorRT or TensorRT-RTX, and all else on `cuda`."""

from impasto.backends.base import Backend
from impasto.errors import DeviceError
from impasto.tensorrt.library import UNTRIED, open_library


def open_tensorrt() -> Backend:
    from impasto.backends.cuda import missing

    library = open_library()
    if reason := missing():
        raise DeviceError(f"TensorRT engines need CUDA to run, and it is not available. {reason} Or pass --device cpu.")
    from impasto.backends.cuda.card import find_card
    from impasto.tensorrt.backend import TensorRTBackend
    from impasto.tensorrt.compiler import Compiler

    return TensorRTBackend(Compiler(library), find_card(0))


def describe_tensorrt() -> tuple[bool, str]:
    """For `doctor`: whether it is installed, and a line for people."""
    try:
        return True, f"{open_library().name}. {UNTRIED}, and --device auto never picks it."
    except DeviceError as error:
        return False, f"{error} {UNTRIED}."
