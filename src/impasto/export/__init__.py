"""Private. Impasto's graphs as ONNX models, written without torch."""

from importlib.util import find_spec

from impasto.errors import DeviceError


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise DeviceError("This needs the onnx package, which is not installed. Run: pip install onnx")
