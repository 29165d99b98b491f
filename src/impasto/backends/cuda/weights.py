"""One network's weights on the card: placing them, filling them, and merging LoRAs on the way."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from impasto.backends.cuda.packing import Packing, Placed
from impasto.backends.cuda.uploading import Uploader
from impasto.backends.weight_store import WeightStore
from impasto.graph.ops import Op
from impasto.graph.values import Precision
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors


class _Write(NamedTuple):
    """One write into packed weights. `finish` takes the sources' values, once they are on the card."""

    sources: list[StoredTensor]
    finish: Callable[[list[torch.Tensor]], None]


class CudaWeights(WeightStore[Packing, Placed]):
    def __init__(self, tensors: Tensors, precision: Precision, device: torch.device, uploader: Uploader) -> None:
        super().__init__(tensors)
        self._precision, self._device, self._uploader = precision, device, uploader

    def __getitem__(self, op: Op) -> Placed:
        return self._places[Packing.of(op)]

    def _units(self, ops: Iterable[Op]) -> Iterable[Packing]:
        return dict.fromkeys(map(Packing.of, ops))

    def _allocate(self, units: Sequence[Packing]) -> tuple[dict[Packing, Placed], int]:
        """Cut the places from one allocation."""
        sizes = [packing.nbytes(self._precision) for packing in units]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        places: dict[Packing, Placed] = {}
        offset = 0
        for packing, size in zip(units, sizes, strict=True):
            places[packing] = packing.place(memory, offset, self._precision)
            offset += size
        return places, offset

    def _fill(self, places: Mapping[Packing, Placed], old: Tensors | None) -> None:
        writes = [write for packing, targets in places.items() for write in self._writes(packing, targets, old)]
        if not writes:
            return
        groups = [[part for source in write.sources for part in _parts(source)] for write in writes]
        with closing(self._uploader.upload(groups)) as uploads:
            for write, parts in zip(writes, map(iter, uploads), strict=True):
                write.finish([_merged(source, parts) for source in write.sources])
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # kernels read weights without waiting for the kernel before them
            del parts
            torch.cuda.empty_cache()

    def _writes(self, packing: Packing, targets: Placed, old: Tensors | None) -> Iterator[_Write]:
        new = self.tensors
        if not packing.is_as_stored:
            sources = [new[name] for _, weight in packing.sources for name in weight.names]
            yield _Write(sources, partial(_write_whole, packing, targets))
            return
        for field, weight in packing.sources:  # a part at a time: a stack can be 650 MiB
            parts = targets[field].view(-1).split([math.prod(new[name].shape) for name in weight.names])
            for name, part in zip(weight.names, parts, strict=True):
                if old is None or old[name] != new[name]:
                    yield _Write([new[name]], partial(_write_part, part))


def _write_part(target: torch.Tensor, values: list[torch.Tensor]) -> None:
    target.copy_(values[0].reshape(-1))


def _write_whole(packing: Packing, targets: Placed, values: list[torch.Tensor]) -> None:
    stored = {}
    for field, weight in packing.sources:
        parts = [values.pop(0).reshape(-1, *weight.shape[1:]) for _ in weight.names]
        stored[field] = torch.cat(parts) if len(parts) > 1 else parts[0]
    packing.write(stored, targets)


def _parts(tensor: StoredTensor) -> list[StoredTensor]:
    """What has to reach the card, in the order that `_merged` takes it."""
    if not isinstance(tensor, PatchedTensor):
        return [tensor]
    return [*_parts(tensor.base), *(factor for patch in tensor.patches for factor in patch.factors.values())]


def _merged(tensor: StoredTensor, parts: Iterator[torch.Tensor]) -> torch.Tensor:
    if not isinstance(tensor, PatchedTensor):
        return next(parts)
    base = _merged(tensor.base, parts).reshape(tensor.shape[0], -1)
    factors = [{name: next(parts) for name in patch.factors} for patch in tensor.patches]
    first, dtype = tensor.patches[0], getattr(torch, tensor.dtype.name)
    if len(factors) == 1 and type(first) is LowRank and all(t.dtype == dtype for t in (base, *factors[0].values())):
        # By far the commonest case, in one launch. It too sums in float32 and rounds once.
        return torch.addmm(base, factors[0]["up"].flatten(1), factors[0]["down"].flatten(1), alpha=first.scale)
    weight = base.to(torch.float32, copy=True)
    for patch, own in zip(tensor.patches, factors, strict=True):
        weight = patch.apply(weight, {name: factor.float() for name, factor in own.items()})
    return weight.to(dtype)
