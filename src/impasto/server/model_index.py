"""The operator's models, by name. A client's text is compared with what is listed, and never made into a path."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from impasto.checkpoints.loading import locate
from impasto.checkpoints.model_folder import ModelEntry, ModelFolder, only_match, stock
from impasto.checkpoints.sidecars import OWN_VAE, model_stamp
from impasto.checkpoints.usual_folders import Kind
from impasto.errors import ImpastoError, RequestError
from impasto.families.training import Prediction
from impasto.server.http_errors import RefusedError
from impasto.server.tasks import ModelRef

__all__ = ["ModelChoice", "ModelEntry", "ModelIndex"]


@dataclass(frozen=True)
class ModelChoice:
    """A checkpoint, and what a client puts in place of its own parts and settings."""

    model: ModelEntry
    vae: ModelEntry | None = None  # one with no path stands for the VAE inside the model
    text_encoders: tuple[ModelEntry, ...] = ()
    variant: str | None = None
    prediction: Prediction | None = None


class ModelIndex:
    def __init__(
        self, root: Path | None, model: str | None = None, text_encoders: Sequence[str] = (), variant: str | None = None
    ) -> None:
        """`model` is the first checkpoint in use: one of the folder's, or anything else that -m takes.

        The text encoders and the variant are that checkpoint's, wherever a request names none.
        """
        self.folder = ModelFolder.open(root)
        self._extra: list[ModelEntry] = []
        self._listed: dict[Kind, list[ModelEntry]] = {}
        around = self.folder.or_around(model)
        self._encoders = tuple(locate(around.locate("text encoder", each), "add-on")[1] for each in text_encoders)
        self._variant, entries = variant, self.entries("checkpoint")
        self.first = next(filter(self._opens, entries), entries[0]) if model is None else self._adopt(model)

    @property
    def private_folders(self) -> list[Path]:
        given = [*(entry.path for entry in self._extra if entry.path), *self._encoders]
        return [*filter(None, [self.folder.root]), *(path.parent for path in given)]

    def reference(self, choice: ModelChoice) -> ModelRef:
        return self._reference(choice, is_first=choice.model == self.first)

    def choose_encoders(self, names: Sequence[str]) -> tuple[ModelEntry, ...]:
        return tuple(self.find("text encoder", name, "text_encoders") for name in dict.fromkeys(names))

    def folders(self, kind: Kind) -> tuple[Path, ...]:
        return self.folder.folders(kind)

    def entries(self, kind: Kind) -> list[ModelEntry]:
        """The models of one kind, read from the folders again."""
        found = self.folder.entries(kind)
        if kind == "checkpoint":
            found = [*self._extra, *found] or [ModelEntry("demo", None)]
        self._listed[kind] = found
        return found

    def match(self, kind: Kind, name: str) -> ModelEntry | None:
        """Find a model by title, file, name or hash. The folders are read again only if it is unknown or gone."""
        known = only_match(name, self._listed.get(kind, []))
        return known if known and known.path and known.path.exists() else only_match(name, self.entries(kind))

    def find(self, kind: Kind, name: str, field: str | None = None) -> ModelEntry:
        if found := self.match(kind, name):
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

    def _reference(self, choice: ModelChoice, *, is_first: bool) -> ModelRef:
        encoders, variant = tuple(entry.path for entry in choice.text_encoders if entry.path), choice.variant
        if is_first:
            encoders, variant = encoders or self._encoders, variant or self._variant
        files = (choice.model.path, choice.vae and choice.vae.path, *encoders)
        version = hash(tuple(model_stamp(path) for path in files if path))
        vae = (choice.vae.path or OWN_VAE) if choice.vae else None
        return ModelRef(choice.model.path, vae, version, choice.prediction, encoders, variant, self.folder.root)

    def _opens(self, entry: ModelEntry) -> bool:
        """Whether the entry is a usable checkpoint. People keep VAEs and unfinished downloads among theirs."""
        try:
            self._reference(ModelChoice(entry), is_first=True).open()
        except ImpastoError:
            return False
        return True
