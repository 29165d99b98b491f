"""Which plans have had their kernels compiled, for predicting the host's memory. Triton cannot be asked that."""

from collections.abc import Iterable
from pathlib import Path

from impasto._version import __version__
from impasto.backends.cuda import kernel_cache
from impasto.backends.cuda.card import Card
from impasto.graph.plan import Plan
from impasto.graph.signature import signature

# The compilers keep this much until the process ends. Trimming the heap gives back only a third of it.
_COMPILERS_BYTES = 400 << 20


def mark_compiled(plan: Plan, card: Card) -> None:
    for path in _marks(plan, card):
        if not path.exists():
            kernel_cache.write(path, b"")


def compiling_bytes(plans: Iterable[Plan], card: Card) -> int:
    """As `Backend.compiling_bytes`."""
    marks = (path for plan in plans for path in _marks(plan, card))
    return 0 if not card.triton or all(map(Path.exists, marks)) else _COMPILERS_BYTES


def _marks(plan: Plan, card: Card) -> Iterable[Path]:
    """There is one for each routine. It holds for every size, since an op is compiled with its spares."""
    for routine in plan.routines.values():
        families = sorted({signature(call.op).family for call in routine.calls})
        yield kernel_cache.path_for((__version__, card.name, plan.precision, families), ".compiled")
