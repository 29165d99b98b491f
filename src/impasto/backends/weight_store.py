"""The bookkeeping of packed weights, which all back ends share. Each adds how it packs and where the bytes go."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, Protocol, TypeVar

from impasto.backends.base import Weights
from impasto.errors import ModelError
from impasto.graph.ops import Linear, Op
from impasto.graph.plan import Plan
from impasto.graph.weight import Weight
from impasto.tensors.stored import Tensors, differs


class PackingUnit(Hashable, Protocol):
    """Weights that are packed together, in one arrangement. Ops with equal units share the memory."""

    @property
    def weights(self) -> Iterable[Weight]: ...


class WeightUse(NamedTuple):
    """The unit of back ends that pack each weight by itself. GEGLU wants each value's output beside its gate's."""

    weight: Weight
    gated: bool

    @staticmethod
    def of(op: Op, weight: Weight) -> WeightUse:
        return WeightUse(weight, isinstance(op, Linear) and op.activation == "geglu")

    @property
    def weights(self) -> tuple[Weight]:
        return (self.weight,)


def weight_uses(ops: Iterable[Op]) -> list[WeightUse]:
    """Each distinct use of a weight by these ops."""
    return list(dict.fromkeys(WeightUse.of(op, weight) for op in ops for weight in op.weights.values()))


def slot_offsets(op: Op, offset: int, nbytes: Callable[[WeightUse], int]) -> dict[WeightUse, int]:
    """Where each of a streamed op's weights lies, from `offset` on. Vectors come first, which keeps them aligned."""
    uses = sorted(weight_uses([op]), key=lambda use: len(use.weight.shape))
    return dict(zip(uses, accumulate(map(nbytes, uses), initial=offset), strict=False))


UnitT = TypeVar("UnitT", bound=PackingUnit)
PlaceT = TypeVar("PlaceT")


class WeightStore(Weights, Generic[UnitT, PlaceT]):
    """A place on the device for each unit that a plan has needed. Places never move, so programs may point at them."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._places: dict[UnitT, PlaceT] = {}
        self._nbytes = 0  # a running total: it is asked for at every job, and there are thousands of weights

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def pack(self, ops: Iterable[Op]) -> None:
        """Pack what these ops read and is not packed yet. If that fails, the store is as it was."""
        new = [unit for unit in self._units(ops) if unit not in self._places]
        if not new:
            return
        self._check(new)
        places, nbytes = self._allocate(new)
        self._fill(places, None)
        self._places |= places
        self._nbytes += nbytes

    def prepare(self, plan: Plan, without: Collection[Op] = ()) -> None:
        """Pack the plan's resident weights, and check the streamed ones, so that no run finds a fault in them."""
        self._check(self._units(call.op for call in plan.calls() if call.weights_offset is not None))
        self.pack(op for op in plan.resident_ops() if op not in without)

    def replace(self, tensors: Tensors) -> bool:
        old = self.tensors
        changed = {
            unit: place
            for unit, place in self._places.items()
            if any(differs(weight, old, tensors) for weight in unit.weights)
        }
        if any(_mismatch(unit, tensors) or self._layout(unit, tensors) != self._layout(unit, old) for unit in changed):
            return False
        self.tensors = tensors
        if changed:
            self._fill(changed, old)
        return True

    def _check(self, units: Iterable[UnitT]) -> None:
        for unit in units:
            if problem := _mismatch(unit, self.tensors):
                raise ModelError(problem)

    @abstractmethod
    def _units(self, ops: Iterable[Op]) -> Iterable[UnitT]:
        """The distinct units that these ops read."""

    def _layout(self, unit: UnitT, tensors: Tensors) -> object:
        """Whatever the tensors decide of a unit's layout, such as its type of float. A place holds only one layout."""
        return None

    @abstractmethod
    def _allocate(self, units: Sequence[UnitT]) -> tuple[dict[UnitT, PlaceT], int]:
        """A place for each unit, and the bytes that they all take once they are filled."""

    @abstractmethod
    def _fill(self, places: Mapping[UnitT, PlaceT], old: Tensors | None) -> None:
        """Pack `self.tensors` into these places. `old` are the tensors that they hold so far, if any."""


def _mismatch(unit: PackingUnit, tensors: Tensors) -> str | None:
    """Why these tensors cannot be packed as the unit. Kernels trust sizes and formats, so both are checked here."""
    for weight in unit.weights:
        if sum(math.prod(tensors[name].shape) for name in weight.names) != weight.size:
            return f"{weight.names[0]} is not of the size that the model's configuration calls for."
        if weight.format == "float":  # any tensor can be read as floats
            continue
        for name in weight.names:
            if weight.format not in tensors[name].formats or tensors[name].shape[1:2] != weight.shape[1:2]:
                return f"{name} is not stored in rows of {weight.format} blocks, which its network was planned for."
    return None
