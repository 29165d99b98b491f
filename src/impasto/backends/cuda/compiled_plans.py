"""Which plans have had their kernels compiled, for predicting the host's memory. Triton cannot be asked that."""

import re
from collections.abc import Iterable
from pathlib import Path

from impasto._version import __version__
from impasto.backends.cuda import kernel_cache
from impasto.backends.cuda.card import Card
from impasto.graph.plan import Plan
from impasto.graph.signature import signature

# The compilers keep this much until the process ends. Trimming the heap gives back only a third of it.
_COMPILERS_BYTES = 400 << 20
# Where an op starts within its input follows from the prompt's length or the size, and changes no kernel.
_PLACES = re.compile(r"\b(first|skip|above)=\d+")


def mark_compiled(plan: Plan, card: Card) -> None:
    for path in _marks(plan, card):
        if not _is_marked(path):
            kernel_cache.write(path, b"")


def compiling_bytes(plans: Iterable[Plan], card: Card) -> int:
    """As `Backend.compiling_bytes`."""
    marks = (path for plan in plans for path in _marks(plan, card))
    return 0 if not card.triton or all(map(_is_marked, marks)) else _COMPILERS_BYTES


def _is_marked(path: Path) -> bool:
    return kernel_cache.read(path) is not None  # `Path.exists` raises in a home that may not be entered


def _marks(plan: Plan, card: Card) -> Iterable[Path]:
    """There is one for each routine. It holds for every size, since an op is compiled with its spares."""
    for routine in plan.routines.values():
        families = sorted({_PLACES.sub(r"\1", signature(call.op).family) for call in routine.calls})
        yield kernel_cache.path_for((__version__, card.name, plan.precision, families), ".compiled")
