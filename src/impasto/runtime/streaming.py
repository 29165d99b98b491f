"""Chooses the weights that stay in memory when not all can, and plans the others into a ring of slots."""

import math
from collections.abc import Hashable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace

from impasto.backends.base import Backend
from impasto.graph.ops import Op
from impasto.graph.plan import Reuse, RoutineKey
from impasto.graph.ring import weights_key, with_ring
from impasto.graph.values import Rate
from impasto.graph.weight import Weight
from impasto.runtime.planner import Planned
from impasto.runtime.stage import Slot
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import StoredTensor, Tensors

Matrices = tuple[Weight, ...]  # an op's, which stay the same whatever is fused into it at another size of picture
Residents = MutableMapping[Slot, frozenset[Matrices]]

_FLOPS_PER_BYTE = 200  # what a card could multiply while it writes a byte of a result
_BISECTIONS = 16


class Streamer:
    """A stage's plans for any share of resident weights. Fitting tries many, so what they have in common is kept."""

    def __init__(self, whole: Planned, backend: Backend, tensors: Mapping[Slot, Tensors]) -> None:
        self._whole, self._backend = whole, backend
        self._layers = {slot: _layers(whole, slot, backend, tensors[slot]) for slot in whole.slots}

    @property
    def step_share(self) -> float:
        """The least share under which a sampler's steps stream nothing."""
        sizes = (own.values() for slot, own in self._layers.items() if slot.repeated and own)
        return max(sum(each.nbytes for each in own if each.work) / sum(each.nbytes for each in own) for own in sizes)

    def planned(self, share: float, residents: Residents) -> Planned:
        """The plan with at most this share of each slot's weights resident. Norms and the like always are.

        A slot's first stage enters its choice in `residents`, and the others follow it, since they share the weights.
        """
        whole, sizes, reuse, reading = self._whole, dict[Op, int](), dict[RoutineKey, Reuse](), 0
        slots = {slot._replace(resident=share): routines for slot, routines in whole.slots.items()}
        for (slot, routines), layers in zip(slots.items(), self._layers.values(), strict=True):
            if slot not in residents:
                residents[slot] = _residents(layers, share, self._backend)
            for matrices, layer in layers.items():
                if is_streamed := matrices not in residents[slot]:
                    sizes |= layer.ops
                # A resident weight is read while its place is still untouched, which leaves room for all but a merge.
                reading = max(reading, layer.reading_bytes * (is_streamed or layer.is_patched))
            for routine in routines if slot.repeated else ():
                reuse[routine] = Reuse.EVERY_STEP if routine.rate == Rate.STEP else Reuse.SOMETIMES
        plan = with_ring(whole.plan, sizes, self._backend.slots, reuse)
        return replace(whole, plan=plan, slots=slots, reading_bytes=reading)


@dataclass
class _Layer:
    """The ops that read the same matrices."""

    names: list[str]
    is_patched: bool
    reading_bytes: int
    ops: dict[Op, int] = field(default_factory=dict)  # each one's packed bytes
    work: float = 0  # a step's, from the layer before to the end of this one's first op; 0 if no step reads it

    @property
    def nbytes(self) -> int:
        return max(self.ops.values())


def _layers(whole: Planned, slot: Slot, backend: Backend, tensors: Tensors) -> dict[Matrices, _Layer]:
    """A slot's layers, those of a step first and in its order."""
    layers, sizes, work = dict[Matrices, _Layer](), dict[Hashable, int](), 0.0
    for routine in sorted(whole.slots[slot], key=lambda routine: routine.rate != Rate.STEP):
        for op in whole.graphs[routine].ops:
            weights, work = op.weights.values(), work + op.flops + _FLOPS_PER_BYTE * op.out.data_bytes("f16")
            if not (matrices := tuple(weight for weight in weights if len(weight.shape) > 1)):
                continue
            if matrices not in layers:
                names = [name for weight in weights for name in weight.names]
                reading = max(_reading_bytes(weight, tensors) for weight in weights)
                layers[matrices] = _Layer(names, any(_is_patched(tensors[name]) for name in names), reading)
                layers[matrices].work, work = work * (routine.rate == Rate.STEP), 0
            if (key := weights_key(op)) not in sizes:
                sizes[key] = backend.weights_bytes([op], slot.precision, tensors)
            layers[matrices].ops[op] = sizes[key]
    return layers


def _residents(layers: Mapping[Matrices, _Layer], share: float, backend: Backend) -> frozenset[Matrices]:
    def priority(key: Matrices) -> tuple[bool, bool, int, list[str]]:
        """What is read at every step comes first, then what has to be merged, then what would enlarge the slots."""
        return layers[key].work > 0, layers[key].is_patched, layers[key].nbytes, layers[key].names

    room = share * sum(layer.nbytes for layer in layers.values())
    staying = _spread(layers, room, backend.slots) if backend.streams_over_a_bus else set()
    room -= sum(layers[key].nbytes for key in staying)
    for key in sorted(layers.keys() - staying, key=priority, reverse=True):
        if layers[key].nbytes <= room:
            room -= layers[key].nbytes
            staying.add(key)
    return frozenset(staying)


def _spread(layers: Mapping[Matrices, _Layer], room: float, slots: int) -> set[Matrices]:
    """The layers of a step that stay, within `room`, such that the others cross the bus at an even rate.

    Work earns bytes at that rate, and a layer is streamed when enough are earned. No more can be saved up than the
    slots hold, so a UNet's outer levels, with much work and few weights, are streamed whole.
    """
    keys = [key for key, layer in layers.items() if layer.work]
    rows = [(layers[key].nbytes, layers[key].work) for key in keys]
    most_saved = (slots - 1) * max((nbytes for nbytes, _ in rows), default=0)

    def stays(rate: float) -> list[bool]:
        earned, flags = 0.0, []
        for nbytes, work in rows:
            earned = min(earned + rate * work, most_saved + nbytes)
            flags.append(earned < nbytes)
            earned -= 0 if flags[-1] else nbytes
        return flags

    low, high = -40.0, 10.0  # the rate's logarithm: `high` leaves few enough resident, and `low` perhaps not
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        kept = sum(nbytes for (nbytes, _), flag in zip(rows, stays(2**middle), strict=True) if flag)
        low, high = (low, middle) if kept <= room else (middle, high)
    return {key for key, flag in zip(keys, stays(2**high), strict=True) if flag}


def _is_patched(tensor: StoredTensor) -> bool:
    return isinstance(tensor.base if isinstance(tensor, QuantisedTensor) else tensor, PatchedTensor)


def _reading_bytes(weight: Weight, tensors: Tensors) -> int:
    """A stack is read a part at a time, but quantised whole."""
    parts = [tensors[name] for name in weight.names]
    unquantised = (
        math.prod(each.shape) * each.base.dtype.itemsize for each in parts if isinstance(each, QuantisedTensor)
    )
    return sum(unquantised) + max(map(_tensor_bytes, parts))


def _tensor_bytes(tensor: StoredTensor) -> int:
    size = math.prod(tensor.shape)
    if isinstance(tensor, QuantisedTensor):
        return _tensor_bytes(tensor.base)
    if isinstance(tensor, PatchedTensor):
        return size * (tensor.dtype.itemsize + 8)  # the result, and in float32 the weight and one patch's change
    return size if tensor.block_type else size * tensor.dtype.itemsize
