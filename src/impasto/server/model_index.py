"""The operator's models, by name. A client's text is compared with what is listed, and never made into a path."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from impasto.checkpoints.hashing import known_sha256
from impasto.checkpoints.loading import locate, open_checkpoint
from impasto.checkpoints.lookup import listing
from impasto.checkpoints.usual_folders import FOLDERS, Kind, folders_under
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.pipeline.builds.queue import models_in
from impasto.server.http_errors import RefusedError

_TITLE = re.compile(r"(.*) \[[0-9a-f]{8,64}\]", re.DOTALL)


class ModelEntry(NamedTuple):
    file: str  # the path within the folder of its kind, with forward slashes
    path: Path | None  # None for the demo model

    @property
    def name(self) -> str:
        """A1111's `model_name`."""
        return self.file.removesuffix(self._suffix).replace("/", "_")

    @property
    def stem(self) -> str:
        return self.file.removesuffix(self._suffix).rpartition("/")[2]

    @property
    def sha256(self) -> str | None:
        """The file's hash, which is known only once the file has been used."""
        return known_sha256(self.path) if self.path else None

    @property
    def title(self) -> str:
        return f"{self.file} [{digest[:10]}]" if (digest := self.sha256) else self.file

    @property
    def _suffix(self) -> str:
        return self.path.suffix if self.path and self.path.is_file() else ""


class ModelIndex:
    def __init__(self, root: Path | None, model: str | None = None) -> None:
        """`model` is the first checkpoint in use: one of the folder's, or anything else that -m takes."""
        if root is not None and not os.path.isdir(root):  # noqa: PTH112 (pathlib's fails on a name that is too long)
            raise RequestError(f"There is no folder {str(root)[:300]}. Give --models the folder of your models.")
        self._root = root and root.resolve()
        self._extra: list[ModelEntry] = []
        self._listed: dict[Kind, list[ModelEntry]] = {}
        entries = self.entries("checkpoint")
        self.first = next(filter(_opens, entries), entries[0]) if model is None else self._adopt(model)

    @property
    def private_folders(self) -> list[Path]:
        return [*filter(None, [self._root]), *(entry.path.parent for entry in self._extra if entry.path)]

    def folders(self, kind: Kind) -> tuple[Path, ...]:
        return () if self._root is None else folders_under(self._root, kind)

    def entries(self, kind: Kind) -> list[ModelEntry]:
        """The models of one kind, read from the folders again."""
        if kind == "checkpoint":
            own = sorted(self._checkpoints(), key=lambda entry: entry.file.casefold())
            found = [*self._extra, *own] or [ModelEntry("demo", None)]
        else:
            found = [ModelEntry(file.place + file.suffix, Path(file.path)) for file in listing(self.folders(kind))]
        self._listed[kind] = found
        return found

    def find(self, kind: Kind, name: str, field: str | None = None) -> ModelEntry:
        """Find a model by title, file, name or hash. The folders are read again only if it is unknown or gone."""
        known = _matching(name, self._listed.get(kind, []))
        if known and known.path and known.path.exists():
            return known
        if found := _matching(name, self.entries(kind)):
            return found
        files = [entry.file for entry in self._listed[kind]]
        close = get_close_matches(name[:200], files, 3) or files[:5]
        advice = f"The server has {', '.join(map(repr, close))}" if close else "The server has none"
        more = f" and {len(files) - len(close)} more" if len(files) > len(close) else ""
        raise RefusedError(404, f"There is no {kind} called {name[:200]!r}. {advice}{more}.", field=field)

    def _adopt(self, model: str) -> ModelEntry:
        """The entry for the model given with -m. It is added to the index if it lies outside the folders."""
        with suppress(RefusedError):
            return self.find("checkpoint", model)
        name, path = locate(model)
        if known := next((entry for entry in self._listed["checkpoint"] if entry.path == path.resolve()), None):
            return known
        self._extra = [ModelEntry(path.name if path.is_file() else name, path)]
        return self.entries("checkpoint")[0]

    def _checkpoints(self) -> Iterator[ModelEntry]:
        if self._root is None:
            return
        others = {name for kind, names in FOLDERS.items() if kind != "checkpoint" for name in names}
        for folder in self.folders("checkpoint") or (self._root,):
            with suppress(ModelError):  # the folder holds no models
                for path in models_in(folder) or [folder]:
                    parts = path.relative_to(folder).parts or (path.name,)
                    if folder != self._root or parts[0].lower() not in others:
                        yield ModelEntry("/".join(parts), path)


def _opens(entry: ModelEntry) -> bool:
    """Whether the entry is a usable checkpoint. People keep VAEs and unfinished downloads among theirs."""
    try:
        open_checkpoint(entry.path)
    except ImpastoError:
        return False
    return True


def _matching(name: str, entries: list[ModelEntry]) -> ModelEntry | None:
    wanted = (titled[1] if (titled := _TITLE.fullmatch(name)) else name).replace("\\", "/")
    for spelling in ("file", "name", "stem"):
        if found := [entry for entry in entries if getattr(entry, spelling) == wanted]:
            if len(found) > 1 and spelling != "file":
                raise RefusedError(422, f"{name[:200]!r} could be {' or '.join(e.file for e in found[:5])}. Say which.")
            return found[0]
    if re.fullmatch("[0-9a-f]{10,64}", name):
        return next((entry for entry in entries if (entry.sha256 or "").startswith(name)), None)
    return None
