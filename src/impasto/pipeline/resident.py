"""A pipeline that keeps the weights of several checkpoints on its device."""

from dataclasses import replace
from typing import Any

from impasto._files import Location, stamp
from impasto.checkpoints.sources import source_file
from impasto.pipeline.batching import BatchPipeline
from impasto.pipeline.model import Model
from impasto.runtime.usage import Limits

_MOST_SPARE = 16  # networks; on a CPU, "while they fit" alone would take all of the machine's memory


class ResidentPipeline(BatchPipeline):
    """A switch sets the old networks aside while they fit, so that switching back reads nothing.

    A network goes by its file, so checkpoints that use one text encoder or VAE hold it once.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._names = _network_names(self._setup.model)
        self._spare: list[str] = []  # the names of the networks that were set aside, the oldest first

    @property
    def held_bytes(self) -> int:
        return self._executor.held_bytes

    @property
    def has_spare(self) -> bool:
        return any(map(self._executor.network_bytes, self._spare))

    def switch(self, model: Location | None, **parts: Any) -> None:
        new = Model.of(self._files.open_checkpoint(model, **parts))
        names, executor = _network_names(new), self._executor
        with self._using():
            self._set_aside(new, names)
            executor.switch(new.tensors)
            for role, name in names.items():
                if name:
                    executor.rename(name, role)
            self._setup, self._names = replace(self._setup, model=new), names
            self._encodings.clear()
            is_blind = Limits.of(executor, self._max_memory).total is None  # nothing would say when they do not fit
        self.release_spare(keep=0 if is_blind else _MOST_SPARE)

    def release_spare(self, keep: int = 0) -> None:
        """Release the networks that were set aside, but for the latest few."""
        with self._using():
            self._spare = [name for name in self._spare if self._executor.network_bytes(name)]
            while len(self._spare) > keep:
                self._executor.rename(self._spare.pop(0), None)

    def _set_aside(self, new: Model, names: dict[str, str | None]) -> None:
        """What has no room stays where it is, to be overwritten, which saves binding its programs again."""
        old, executor = self._setup.model, self._executor
        room = (Limits.of(executor, self._max_memory).total or 0) - executor.backend.reserve_bytes - executor.held_bytes
        for role, name in self._names.items():
            is_clean = executor.tensors[role] is old.tensors[role]  # and not patched by a LoRA
            wanted, size = names.get(role), executor.network_bytes(role)
            is_at_hand = wanted and ((is_clean and wanted == name) or executor.network_bytes(wanted))
            if is_at_hand or new.architecture != old.architecture or (is_clean and name and size <= room):
                executor.rename(role, name if is_clean else None)
                self._spare += [name] if name and is_clean and name not in self._spare else []
                room -= 0 if is_at_hand else size


def _network_names(model: Model) -> dict[str, str | None]:
    """For each role, a name that stands for the same tensors of the same, unchanged file."""
    files = {role: source_file(tensors) for role, tensors in model.tensors.items()}
    return {
        role: repr((role, file.path, stamp(file.path), hash(frozenset(model.tensors[role])))) if file else None
        for role, file in files.items()
    }
