"""Impasto: a fast Stable Diffusion inference engine.

The names in `__all__` are the public API, and keep working in later releases. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from impasto._version import __version__
from impasto.errors import (
    DeviceError,
    EngineError,
    ImpastoError,
    ModelError,
    NumericError,
    OutOfMemoryError,
    RequestError,
)

if TYPE_CHECKING:
    from impasto.engines.selection import Candidate, Selection, ShapeRange, select_profile
    from impasto.pipeline.events import Note, Picture, Progress, Result
    from impasto.pipeline.pipeline import Pipeline

__all__ = [
    "Candidate",
    "DeviceError",
    "EngineError",
    "ImpastoError",
    "ModelError",
    "Note",
    "NumericError",
    "OutOfMemoryError",
    "Picture",
    "Pipeline",
    "Progress",
    "RequestError",
    "Result",
    "Selection",
    "ShapeRange",
    "__version__",
    "select_profile",
]

_LAZY = {
    "engines.selection": ("Candidate", "Selection", "ShapeRange", "select_profile"),
    "pipeline.events": ("Note", "Picture", "Progress", "Result"),
    "pipeline.pipeline": ("Pipeline",),
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `impasto --help` does not wait for NumPy."""
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"impasto.{module}"), name)
    raise AttributeError(f"module 'impasto' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
