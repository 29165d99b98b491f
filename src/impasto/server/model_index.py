"""The operator's models, by name. A client's text is compared with what is listed, and never made into a path."""

from contextlib import suppress
from pathlib import Path

from impasto.checkpoints.loading import locate, open_checkpoint
from impasto.checkpoints.model_folder import ModelEntry, ModelFolder, only_match, stock
from impasto.checkpoints.usual_folders import Kind
from impasto.errors import ImpastoError, RequestError
from impasto.server.http_errors import RefusedError

__all__ = ["ModelEntry", "ModelIndex"]


class ModelIndex:
    def __init__(self, root: Path | None, model: str | None = None) -> None:
        """`model` is the first checkpoint in use: one of the folder's, or anything else that -m takes."""
        self.folder = ModelFolder.open(root)
        self._extra: list[ModelEntry] = []
        self._listed: dict[Kind, list[ModelEntry]] = {}
        entries = self.entries("checkpoint")
        self.first = next(filter(_opens, entries), entries[0]) if model is None else self._adopt(model)

    @property
    def private_folders(self) -> list[Path]:
        return [*filter(None, [self.folder.root]), *(entry.path.parent for entry in self._extra if entry.path)]

    def folders(self, kind: Kind) -> tuple[Path, ...]:
        return self.folder.folders(kind)

    def entries(self, kind: Kind) -> list[ModelEntry]:
        """The models of one kind, read from the folders again."""
        found = self.folder.entries(kind)
        if kind == "checkpoint":
            found = [*self._extra, *found] or [ModelEntry("demo", None)]
        self._listed[kind] = found
        return found

    def find(self, kind: Kind, name: str, field: str | None = None) -> ModelEntry:
        """Find a model by title, file, name or hash. The folders are read again only if it is unknown or gone."""
        known = only_match(name, self._listed.get(kind, []))
        if known and known.path and known.path.exists():
            return known
        if found := only_match(name, self.entries(kind)):
            return found
        text = f"There is no {kind} called {name[:200]!r}. The server {stock(name, self._listed[kind])}."
        raise RefusedError(404, text, field=field)

    def name_of(self, path: Path) -> str:
        """What clients call the checkpoint at this path."""
        return next((entry.file for entry in self._listed["checkpoint"] if entry.path == path), path.name)

    def _adopt(self, model: str) -> ModelEntry:
        """The entry for the model given with -m. It is added to the index if it lies outside the folders."""
        with suppress(RefusedError, RequestError):
            return self.find("checkpoint", model)
        name, path = locate(model)
        if known := next((entry for entry in self._listed["checkpoint"] if entry.path == path.resolve()), None):
            return known
        self._extra = [ModelEntry(path.name if path.is_file() else name, path)]
        return self.entries("checkpoint")[0]


def _opens(entry: ModelEntry) -> bool:
    """Whether the entry is a usable checkpoint. People keep VAEs and unfinished downloads among theirs."""
    try:
        open_checkpoint(entry.path)
    except ImpastoError:
        return False
    return True
