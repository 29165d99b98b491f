"""Brings stored tensors to the card: read ahead by threads, in batches, through pinned memory.

What has to be read a second time stays in that memory. So networks that a small card releases, and the weights under a
LoRA, come back at the speed of the bus, while a pipeline that reads each tensor once holds nothing on the host.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

import ml_dtypes
import numpy as np
import torch

from impasto.backends.host_memory import free_host_bytes
from impasto.graph.values import aligned
from impasto.tensors.files.batched_read import read_together
from impasto.tensors.files.tensor_file import row_major
from impasto.tensors.stored import ResidentTensor, StoredTensor

_BATCH_BYTES = 64 << 20  # torch rounds pinned blocks up to a power of two
_BATCH_TENSORS = 128
_READERS = 6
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

    def read(self, pinned: bool) -> torch.Tensor:
        memory = torch.empty(self.nbytes, dtype=torch.uint8, pin_memory=pinned)
        flat = memory.numpy()
        read_together((t, flat[offset : offset + _nbytes(t)].view(t.dtype)) for t, offset in self.offsets.items())
        return memory

    def views(self, memory: torch.Tensor) -> dict[StoredTensor, torch.Tensor]:
        typed = {dtype: memory.view(kind) for dtype, kind in _TORCH_TYPES.items()} if self.nbytes else {}
        return {
            t: typed[t.dtype].as_strided(t.shape, row_major(t.shape), offset // t.dtype.itemsize)
            for t, offset in self.offsets.items()
        }


@dataclass
class _Batch:
    groups: list[Sequence[StoredTensor]] = field(default_factory=list)
    passing: _Block = field(default_factory=_Block)
    staying: _Block = field(default_factory=_Block)


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read: WeakSet[StoredTensor] = WeakSet()
        self._kept: WeakKeyDictionary[StoredTensor, torch.Tensor] = WeakKeyDictionary()

    def upload(self, groups: Sequence[Sequence[StoredTensor]]) -> Generator[list[torch.Tensor], None, None]:
        """Each group's tensors on the card, not to be written to."""
        on_card = self._device.type == "cuda"

        def read(batch: _Batch) -> tuple[_Batch, torch.Tensor, torch.Tensor]:
            with torch.cuda.device(self._device if on_card else -1):
                return batch, batch.passing.read(on_card), batch.staying.read(on_card)

        pool = ThreadPoolExecutor(_READERS)
        reads = (pool.submit(read, batch) for batch in self._batches(groups))
        try:
            pending = deque(islice(reads, _READERS))
            while pending:
                batch, passing, staying = pending.popleft().result()
                pending.extend(islice(reads, 1))
                self._read.update(batch.passing.offsets)
                self._kept.update(batch.staying.views(staying))
                arrived = batch.passing.views(passing.to(self._device, non_blocking=True))
                for group in batch.groups:
                    yield [self._on_card(tensor, arrived) for tensor in group]
                del arrived
        finally:
            pool.shutdown(cancel_futures=True)

    def forget(self) -> None:
        self._kept.clear()
        if self._device.type == "cuda":
            getattr(torch._C, "_host_emptyCache", lambda: None)()

    def _on_card(self, tensor: StoredTensor, arrived: dict[StoredTensor, torch.Tensor]) -> torch.Tensor:
        if isinstance(tensor, ResidentTensor):
            return torch.as_tensor(tensor.resident.detach(), device=self._device)
        return arrived[tensor] if tensor in arrived else self._kept[tensor].to(self._device, non_blocking=True)

    def _batches(self, groups: Sequence[Sequence[StoredTensor]]) -> Iterator[_Batch]:
        held = sum(tensor.nbytes for tensor in self._kept.values())
        room = ((free_host_bytes() or 0) + held) * _KEPT_SHARE - held
        batch = _Batch()
        for group in groups:
            unread = [t for t in group if not isinstance(t, ResidentTensor) and t not in self._kept]
            nbytes = batch.passing.nbytes + batch.staying.nbytes + sum(aligned(_nbytes(t)) for t in unread)
            if batch.groups and (nbytes > _BATCH_BYTES or len(batch.passing.offsets) > _BATCH_TENSORS):
                yield batch
                batch = _Batch()
            batch.groups.append(group)
            for tensor in unread:
                stays = tensor in self._read and (room := room - _nbytes(tensor)) >= 0
                (batch.staying if stays else batch.passing).add(tensor)
        yield batch


def _nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
