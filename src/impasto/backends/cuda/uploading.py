"""Brings stored tensors to the card: read ahead by threads, in batches, through a ring of pinned memory.

What has to be read a second time stays on the host. So networks that a small card releases, and the weights under a
LoRA, come back at the speed of the bus, while a pipeline that reads each tensor once holds only the ring.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from impasto.backends.cuda.kernel import power_of_two
from impasto.backends.cuda.pinning import pinned_blocks, runtime_of
from impasto.backends.host_memory import pinnable_host_bytes
from impasto.graph.values import aligned
from impasto.tensors.files.batched_read import read_together
from impasto.tensors.files.tensor_file import FileTensor, row_major
from impasto.tensors.stored import ResidentTensor, StoredTensor

RING_BYTES = 256 << 20
_BATCH_BYTES = 32 << 20  # or one tensor, if that is larger
_BATCH_TENSORS = 128
_PIECE_BYTES = 8 << 20  # what one thread reads at a time
_READERS = 8
_KEPT_SHARE = 1 / 3  # of the host's free memory
_TORCH_TYPES = {
    np.dtype(np.uint8): torch.uint8,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.float16): torch.float16,
    np.dtype(ml_dtypes.bfloat16): torch.bfloat16,
}


@dataclass
class _Block:
    """Tensors that are read into one buffer, and their offsets."""

    offsets: dict[StoredTensor, int] = field(default_factory=dict)
    nbytes: int = 0

    def add(self, tensor: StoredTensor) -> None:
        if tensor not in self.offsets:
            self.offsets[tensor] = self.nbytes
            self.nbytes += aligned(_nbytes(tensor))

    def read(self, memory: torch.Tensor, pool: Executor) -> Iterator[Future[None]]:
        flat, share, nbytes = memory.numpy(), list[tuple[StoredTensor, NDArray[Any]]](), 0
        for tensor, offset in self.offsets.items():
            for piece, out in _pieces(tensor, flat[offset : offset + _nbytes(tensor)].view(tensor.dtype)):
                share.append((piece, out))
                if (nbytes := nbytes + out.nbytes) >= _PIECE_BYTES:
                    yield pool.submit(read_together, share)
                    share, nbytes = [], 0
        if share:
            yield pool.submit(read_together, share)

    def views(self, memory: torch.Tensor) -> dict[StoredTensor, torch.Tensor]:
        typed = {dtype: memory.view(kind) for dtype, kind in _TORCH_TYPES.items()} if self.nbytes else {}
        return {
            t: typed[t.dtype].as_strided(t.shape, row_major(t.shape), offset // t.dtype.itemsize)
            for t, offset in self.offsets.items()
        }


@dataclass
class _Batch:
    tensors: list[StoredTensor] = field(default_factory=list)
    passing: _Block = field(default_factory=_Block)
    staying: _Block = field(default_factory=_Block)


@dataclass
class _Lease:
    """A part of the ring. It is free again once it has been copied to the card."""

    start: int
    memory: torch.Tensor
    copied: Any = None  # an event, from the moment that the copy is queued


class _Reading(NamedTuple):
    batch: _Batch
    lease: _Lease
    staying: torch.Tensor
    reads: list[Future[None]]


class _StagingRing:
    """A fixed amount of pinned memory, which also keeps the host from running far ahead of the card."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        (self.memory,) = pinned_blocks([nbytes], device)
        self._leases: list[_Lease] = []
        self._head = 0

    def take(self, nbytes: int, *, wait: bool) -> _Lease | None:
        """The next bytes of the ring, or None if they are in use. `wait` is for when nothing is being read."""
        if nbytes > self.memory.nbytes:
            return _Lease(0, torch.empty(nbytes, dtype=torch.uint8)) if wait else None
        start = self._head if self._head + nbytes <= self.memory.nbytes else 0
        taken = [each for each in self._leases if start - each.memory.nbytes < each.start < start + nbytes]
        if not wait and not all(each.copied and each.copied.query() for each in taken):
            return None
        for event in (each.copied for each in taken if each.copied):  # one without is an interrupted upload's
            event.synchronize()
        lease, self._head = _Lease(start, self.memory[start : start + nbytes]), start + nbytes
        self._leases = [each for each in self._leases if not any(each is other for other in taken)]
        self._leases += [lease] if nbytes else []
        return lease


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._keeps = device, True
        self._ring: _StagingRing | None = None
        self._largest = 0  # of the groups whose temporaries torch has cached, while its cache is as it was left:
        self._trimmed: object = None
        self._read: WeakSet[StoredTensor] = WeakSet()
        self._kept: WeakKeyDictionary[StoredTensor, torch.Tensor] = WeakKeyDictionary()

    def upload(
        self, groups: Sequence[Sequence[StoredTensor]], *, keep: bool = True
    ) -> Generator[list[torch.Tensor], None, None]:
        """Each group's tensors on the card, not to be written to. Without `keep`, none of them stays on the host."""
        batches = deque(self._batches(chain.from_iterable(groups), keep=keep and self._keeps))
        if self._cache_state() != self._trimmed:
            self._largest = 0
        with closing(self._arrivals(batches)) as arrivals:
            for group in groups:
                if (nbytes := sum(map(_nbytes, group))) > max(self._largest, _BATCH_BYTES):
                    torch.cuda.empty_cache()  # smaller groups' temporaries cannot serve this one, and would add up
                    self._largest, self._trimmed = nbytes, self._cache_state()
                yield list(islice(arrivals, len(group)))

    def keep(self, keeps: bool) -> None:
        """Say whether anything that is read twice may stay on the host."""
        if self._keeps and not keeps:
            self.forget()
        self._keeps = keeps

    def forget(self) -> None:
        """Give back the host's memory."""
        self._kept.clear()
        self._read.clear()
        self._ring = None
        if self._device.type == "cuda":
            getattr(torch._C, "_host_emptyCache", lambda: None)()

    def _cache_state(self) -> object:
        """It changes when torch's cached blocks go back to the driver, or belong to another stream."""
        if self._device.type != "cuda":
            return None
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)  # asking for one figure flattens them all
        return torch.cuda.current_stream().cuda_stream, stats["segment"]["all"]["freed"]

    def _arrivals(self, batches: deque[_Batch]) -> Generator[torch.Tensor, None, None]:
        ring, pending = self._ring_for(sum(batch.passing.nbytes for batch in batches)), deque[_Reading]()
        pool = ThreadPoolExecutor(_READERS, "impasto-weights")
        try:
            while batches or pending:
                while batches and len(pending) < 2 * _READERS:
                    if not (lease := ring.take(batches[0].passing.nbytes, wait=not pending)):
                        break
                    pending.append(self._start(batches.popleft(), lease, pool))
                batch, arrived = pending[0].batch, self._arrived(pending.popleft())
                yield from (self._on_card(tensor, arrived) for tensor in batch.tensors)
                del arrived
        finally:
            pool.shutdown(cancel_futures=True)

    def _ring_for(self, passing_bytes: int) -> _StagingRing:
        nbytes = min(RING_BYTES, power_of_two(max(1, passing_bytes)))
        if self._ring is None or self._ring.memory.nbytes < nbytes:
            self._ring = None
            self._ring = _StagingRing(nbytes, self._device)
        return self._ring

    def _start(self, batch: _Batch, lease: _Lease, pool: Executor) -> _Reading:
        staying = torch.empty(batch.staying.nbytes, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        reads = [*batch.passing.read(lease.memory, pool), *batch.staying.read(staying, pool)]
        return _Reading(batch, lease, staying, reads)

    def _arrived(self, reading: _Reading) -> dict[StoredTensor, torch.Tensor]:
        batch, lease, staying, reads = reading
        for read in reads:
            read.result()
        self._read.update(batch.passing.offsets)
        self._kept.update(batch.staying.views(staying))
        memory = lease.memory.to(self._device, non_blocking=True, copy=True)
        lease.copied = runtime_of(self._device).Event()
        lease.copied.record()
        return batch.passing.views(memory)

    def _on_card(self, tensor: StoredTensor, arrived: dict[StoredTensor, torch.Tensor]) -> torch.Tensor:
        if isinstance(tensor, ResidentTensor):
            return torch.as_tensor(tensor.resident.detach(), device=self._device)
        return arrived[tensor] if tensor in arrived else self._kept[tensor].to(self._device, non_blocking=True)

    def _batches(self, tensors: Iterable[StoredTensor], *, keep: bool) -> Iterator[_Batch]:
        held = sum(_kept_bytes(tensor.nbytes) for tensor in self._kept.values()) if keep else 0
        room = pinnable_host_bytes(held) * _KEPT_SHARE - held if keep else 0
        batch = _Batch()
        for tensor in tensors:
            unread = not isinstance(tensor, ResidentTensor) and tensor not in self._kept
            nbytes = batch.passing.nbytes + batch.staying.nbytes + unread * aligned(_nbytes(tensor))
            if batch.tensors and (nbytes > _BATCH_BYTES or len(batch.passing.offsets) > _BATCH_TENSORS):
                yield batch
                batch = _Batch()
            batch.tensors.append(tensor)
            if unread:
                stays = keep and tensor in self._read and (room := room - _kept_bytes(_nbytes(tensor))) >= 0
                (batch.staying if stays else batch.passing).add(tensor)
        yield batch


def _pieces(tensor: StoredTensor, out: NDArray[Any]) -> Iterator[tuple[StoredTensor, NDArray[Any]]]:
    """A large tensor in runs of rows, for several threads to read."""
    if out.nbytes < 2 * _PIECE_BYTES or type(tensor) is not FileTensor or not tensor.is_contiguous:
        yield tensor, out
        return
    rows, by_row = max(1, tensor.shape[0] * _PIECE_BYTES // out.nbytes + 1), out.reshape(tensor.shape[0], -1)
    for start in range(0, tensor.shape[0], rows):
        yield tensor.rows(start, min(start + rows, tensor.shape[0])), by_row[start : start + rows].reshape(-1)


def _nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _kept_bytes(nbytes: int) -> int:
    """A large tensor has a block to itself, which torch rounds up."""
    return power_of_two(nbytes) if nbytes > _BATCH_BYTES // 2 else nbytes
