"""The engines that a job can choose from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from impasto._files import stamp
from impasto.engines.engine import Engine, Target
from impasto.engines.store import EngineStore
from impasto.errors import EngineError


@dataclass(frozen=True)
class AvailableEngines:
    """The engines of one target."""

    engines: Sequence[Engine] = ()
    pinned: str | None = None
    notes: Sequence[str] = ()  # why other engines were skipped

    @staticmethod
    def read(target: Target) -> "AvailableEngines":
        """The target's engines. The store's files are parsed again only when one of them has changed."""
        root = EngineStore().root
        return _read(root, target, stamp(root, depth=1))

    def check_name(self, name: str | None) -> None:
        """Refuse a name that no usable engine has, if any were skipped. The notes may say why it is missing."""
        if self.notes and name is not None and all(engine.name != name for engine in self.engines):
            raise EngineError("\n".join([f"No engine named {name[:80]!r} can be used.", *self.notes]))


@lru_cache(8)
def _read(root: Path, target: Target, _stamp: Hashable) -> AvailableEngines:
    store = EngineStore(root)
    engines, skipped = store.usable(target)
    return AvailableEngines(engines, store.pinned(target), skipped)
