"""One network's weights on the card: placing them and filling them."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.merging import merged, parts_of
from impasto.backends.cuda.packing import Packing, Placed
from impasto.backends.cuda.uploading import Uploader
from impasto.backends.cuda.writes import writes_for
from impasto.backends.weight_store import WeightStore
from impasto.graph.ops import Op
from impasto.graph.values import Precision
from impasto.tensors.stored import Tensors


class CudaWeights(WeightStore[Packing, Placed]):
    def __init__(self, tensors: Tensors, precision: Precision, card: Card, uploader: Uploader) -> None:
        super().__init__(tensors)
        self._precision, self._card, self._device, self._uploader = precision, card, card.device, uploader

    def __getitem__(self, op: Op) -> Placed:
        return self._places[Packing.of(op)]

    def filling(
        self, places: Sequence[tuple[Packing, Placed]], old: Tensors | None = None, *, keep: bool = True
    ) -> Generator[None, None, None]:
        """Pack these places on the current stream, one for each `next`. Files are read ahead; `keep` is `upload`'s."""
        writes = [list(writes_for(packing, targets, self.tensors, old)) for packing, targets in places]
        sources = (write.sources for own in writes for write in own)
        groups = [[part for source in each for part in parts_of(source, self._card)] for each in sources]
        with closing(self._uploader.upload(groups, keep=keep)) as uploads:
            for own in writes:
                for write in own:
                    parts = iter(next(uploads))
                    write.finish([merged(source, parts, self._card) for source in write.sources])
                    del parts
                yield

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
        for _ in self.filling(list(places.items()), old):
            pass
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # kernels read weights without waiting for the kernel before them
            torch.cuda.empty_cache()
