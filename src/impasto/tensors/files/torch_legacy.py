"""Reads what `torch.save` wrote before version 1.6, as most older upscalers are: five pickles, then the storages."""

import io
from typing import Any, BinaryIO

from impasto.tensors.files.pickles import Name, Object, PickleError, Reference, read_pickle
from impasto.tensors.files.storage_types import ITEM_BYTES
from impasto.tensors.files.tensor_file import FileTensor, are_counts
from impasto.tensors.files.torch_file import MAX_PICKLE_BYTES, TorchFile, stored_type

SIGNATURE = b"\x80\x02\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the start of the first pickle
_COUNT_BYTES = 8  # each storage starts with its count of elements


class TorchLegacyFile(TorchFile):
    def _index(self, stream: BinaryIO) -> dict[str, FileTensor]:
        head = io.BytesIO(stream.read(min(self.size, MAX_PICKLE_BYTES)))
        references: list[Reference] = []
        try:
            _signature, _version, system, root, order = (read_pickle(head, references) for _ in range(5))
            if isinstance(system, Object) and system.items.get("little_endian") is False:
                raise self._big_endian()
            return self._tensors(root, self._storages(stream, head.tell(), order, references).get)
        except PickleError as error:
            raise self._damaged(f"its pickle {error}") from error

    def _storages(
        self, stream: BinaryIO, start: int, order: Any, references: list[Reference]
    ) -> dict[str, tuple[int, int]]:
        """Find the storages. They follow each other, so that takes the sizes of them all, weights or not."""
        sizes = {}
        for reference in references:
            match reference.identity:
                case ("storage", Name(kind), str(name), _, count, _) if are_counts(count):
                    sizes[name] = count, ITEM_BYTES.get(stored_type(kind), 1)
        if not isinstance(order, list) or not all(isinstance(name, str) and name in sizes for name in order):
            raise PickleError("makes no sense")
        self._check_count(len(order))
        needed = start + sum(_COUNT_BYTES + sizes[name][0] * sizes[name][1] for name in order)
        if needed > self.size:
            raise self._truncated(needed)
        places = {}
        for name in order:
            count, item_bytes = sizes[name]
            stream.seek(start)
            if int.from_bytes(stream.read(_COUNT_BYTES), "little") != count:
                raise self._senseless(name)
            places[name] = start + _COUNT_BYTES, count * item_bytes
            start = sum(places[name])
        return places
