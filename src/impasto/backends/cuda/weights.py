"""One network's weights on the card: placing them, filling them, and merging LoRAs on the way."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from impasto.backends.base import Weights
from impasto.backends.cuda.packing import Packing, Placed
from impasto.backends.cuda.uploading import Uploader
from impasto.graph.ops import Op
from impasto.graph.values import Precision
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors, differs


class _Write(NamedTuple):
    """`finish` takes the sources' values, once they are on the card."""

    sources: list[StoredTensor]
    finish: Callable[[list[torch.Tensor]], None]


class CudaWeights(Weights):
    def __init__(self, tensors: Tensors, precision: Precision, device: torch.device, uploader: Uploader) -> None:
        self._tensors, self._precision, self._device, self._uploader = tensors, precision, device, uploader
        self._packed: dict[Packing, Placed] = {}

    def __getitem__(self, op: Op) -> Placed:
        return self._packed[Packing.of(op)]

    def pack(self, ops: Iterable[Op]) -> None:
        """Pack what is not packed yet, into one allocation."""
        needed = [packing for packing in dict.fromkeys(map(Packing.of, ops)) if packing not in self._packed]
        sizes = [packing.nbytes(self._precision) for packing in needed]
        if not needed:
            return
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        placed, offset = {}, 0
        for packing, size in zip(needed, sizes, strict=True):
            placed[packing] = packing.place(memory, offset, self._precision)
            offset += size
        self._fill(placed, None)
        self._packed |= placed
        self._packed_bytes += offset

    def replace(self, tensors: Tensors) -> bool:
        old, self._tensors = self._tensors, tensors
        self._fill(self._packed, old)
        return True

    def _fill(self, placed: Mapping[Packing, Placed], old: Tensors | None) -> None:
        writes = [write for packing, targets in placed.items() for write in self._writes(packing, targets, old)]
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
        new = self._tensors
        if old is not None and not any(differs(weight, old, new) for _, weight in packing.sources):
            return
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
    first = tensor.patches[0]
    if len(factors) == 1 and type(first) is LowRank and all(f.dtype == base.dtype for f in factors[0].values()):
        # By far the commonest case, in one launch. It too sums in float32 and rounds once.
        return torch.addmm(base, factors[0]["up"].flatten(1), factors[0]["down"].flatten(1), alpha=first.scale)
    weight = base.to(torch.float32, copy=True)
    for patch, own in zip(tensor.patches, factors, strict=True):
        weight = patch.apply(weight, {name: factor.float() for name, factor in own.items()})
    return weight.to(base.dtype)
