"""Impasto: a fast Stable Diffusion inference engine.

The names in `__all__` are the public API, and keep working in later releases. So does `impasto.tensorrt`; every
other submodule is private.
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
    from impasto.engines.selection import Candidate, Miss, Selection, ShapeRange, Verdict, select_profile
    from impasto.hosts.api import accelerate, restore
    from impasto.pipeline.events import Event, Note, PassReport, Picture, Preview, Progress, Result
    from impasto.pipeline.pipeline import Pipeline
    from impasto.pipeline.request import Control, IPAdapter
    from impasto.pipeline.upscaler import Upscaler

__all__ = [
    "Candidate",
    "Control",
    "DeviceError",
    "EngineError",
    "Event",
    "IPAdapter",
    "ImpastoError",
    "Miss",
    "ModelError",
    "Note",
    "NumericError",
    "OutOfMemoryError",
    "PassReport",
    "Picture",
    "Pipeline",
    "Preview",
    "Progress",
    "RequestError",
    "Result",
    "Selection",
    "ShapeRange",
    "Upscaler",
    "Verdict",
    "__version__",
    "accelerate",
    "restore",
    "select_profile",
]

_LAZY = {
    "engines.selection": ("Candidate", "Miss", "Selection", "ShapeRange", "Verdict", "select_profile"),
    "hosts.api": ("accelerate", "restore"),
    "pipeline.request": ("Control", "IPAdapter"),
    "pipeline.events": ("Event", "Note", "PassReport", "Picture", "Preview", "Progress", "Result"),
    "pipeline.pipeline": ("Pipeline",),
    "pipeline.upscaler": ("Upscaler",),
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `impasto --help` does not wait for NumPy."""
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"impasto.{module}"), name)
    raise AttributeError(f"module 'impasto' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
