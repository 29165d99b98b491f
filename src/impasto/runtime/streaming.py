"""Chooses the weights that stay in memory when not all can, and plans the others into a ring of slots."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace

from impasto.backends.base import Backend
from impasto.graph.ops import Op
from impasto.graph.ring import weights_key, with_ring
from impasto.graph.values import Rate
from impasto.graph.weight import Weight
from impasto.runtime.planner import Planned
from impasto.runtime.stage import Slot
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import StoredTensor, Tensors


def streamed(whole: Planned, backend: Backend, tensors: Mapping[Slot, Tensors], share: float) -> Planned:
    """The plan with at most this share of each slot's weights resident."""
    sizes: dict[Op, int] = {}
    reading = 0
    for slot in whole.slots:
        own = _streamed_ops(whole, slot, backend, tensors[slot], share)
        # A resident weight is read while its place is still untouched, which leaves room for all but a merge.
        read = (op for op in whole.ops_in(slot) if op in own or _is_patched(op, tensors[slot]))
        weights = {weight for op in read for weight in op.weights.values()}
        reading = max([reading, *(_reading_bytes(weight, tensors[slot]) for weight in weights)])
        sizes |= own
    slots = {slot._replace(resident=share): routines for slot, routines in whole.slots.items()}
    return replace(whole, plan=with_ring(whole.plan, sizes), slots=slots, reading_bytes=reading)


def _streamed_ops(whole: Planned, slot: Slot, backend: Backend, tensors: Tensors, share: float) -> dict[Op, int]:
    """The ops whose weights are streamed, with their packed bytes. Norms and the like have too few to be worth it.

    The choice depends on the weights alone and not on the picture's size, so all stages of a slot make the same.
    """
    products = [op for op in whole.ops_in(slot) if any(len(weight.shape) > 1 for weight in op.weights.values())]
    distinct = {weights_key(op): op for op in products}
    sizes = {key: backend.weights_bytes([op], slot.precision, tensors) for key, op in distinct.items()}
    steps = (whole.graphs[routine] for routine in whole.slots[slot] if routine.rate == Rate.STEP)
    every_step = {weights_key(op) for graph in steps for op in graph.ops}

    def priority(key: Hashable) -> tuple[bool, bool, int, list[str]]:
        """What is read at every step comes first, then what has to be merged, then what would enlarge the slots."""
        return key in every_step, _is_patched(distinct[key], tensors), sizes[key], _names(distinct[key])

    room = share * sum(sizes.values())
    for key in sorted(sizes, key=priority, reverse=True):
        if sizes[key] <= room:
            room -= sizes.pop(key)
    return {op: sizes[key] for op in products if (key := weights_key(op)) in sizes}


def _names(op: Op) -> list[str]:
    return [name for weight in op.weights.values() for name in weight.names]


def _is_patched(op: Op, tensors: Tensors) -> bool:
    parts = (tensors[name] for name in _names(op))
    return any(isinstance(each.base if isinstance(each, QuantisedTensor) else each, PatchedTensor) for each in parts)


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
