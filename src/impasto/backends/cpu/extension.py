"""The compiled module, which an installation may lack, and the choice among its instruction sets."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from impasto.errors import DeviceError

__all__ = ["choose_isa", "missing", "native"]

ISA_VARIABLE = "IMPASTO_CPU_ISA"

_failure: ImportError | None = None
try:
    import impasto.backends.cpu._native as native
except ImportError as error:
    _failure = error
    if not TYPE_CHECKING:
        native = None


def missing() -> str | None:
    """Why the CPU back end cannot run and how to fix that, or None if it can."""
    if _failure is None:
        return None
    cause = "were not built" if isinstance(_failure, ModuleNotFoundError) else f"do not load ({_failure})"
    first, options = {
        "win32": ("Repeat", " -C zig=native"),
        "darwin": ("Install a C++ compiler (`xcode-select --install`), then repeat", ""),
    }.get(sys.platform, ("Install Python's headers (`apt install python3-dev`), then repeat", ""))
    return (
        f"Impasto's CPU kernels {cause}. {first} the pip command that installed Impasto "
        f"with `--force-reinstall --no-deps --no-cache-dir{options}`."
    )


def choose_isa() -> native.Isa:
    """The best instruction set that this CPU has, up to the one that IMPASTO_CPU_ISA names.

    One that has never been run anywhere is used only when it is named.
    """
    if problem := missing():
        raise DeviceError(problem)
    known = native.instruction_sets()
    names = [isa.name for isa in known]
    cap = os.environ.get(ISA_VARIABLE, "").strip().lower()
    if cap and cap not in names:
        raise DeviceError(f"{ISA_VARIABLE} is {cap!r}. Unset it or choose from: {', '.join(names)}.")
    allowed = known[: names.index(cap) + 1] if cap else known
    return [isa for isa in allowed if isa.supported and (isa.proven or isa.name == cap)][-1]
