"""The models under `--models`, by name or hash. A name is compared with what is listed, and never made into a path."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path
from typing import NamedTuple, TypeVar

from impasto._files import Location, user_path
from impasto.checkpoints.hashing import has_hash, known_sha256
from impasto.checkpoints.hub import is_hub_id
from impasto.checkpoints.lookup import composed, is_sidecar_vae, listing, models_in
from impasto.checkpoints.usual_folders import FOLDERS, Kind, folders_under, root_above
from impasto.errors import ModelError, RequestError

_TITLE = re.compile(r"(.*) \[[0-9a-f]{8,64}\]", re.DOTALL)
# A1111 knows the upscalers that it downloads by other names than their files'.
UPSCALER_FILES = {
    "R-ESRGAN 4x+": "RealESRGAN_x4plus",
    "R-ESRGAN 4x+ Anime6B": "RealESRGAN_x4plus_anime_6B",
    "R-ESRGAN 2x+": "RealESRGAN_x2plus",
    "R-ESRGAN General 4xV3": "realesr-general-x4v3",
    "R-ESRGAN General WDN 4xV3": "realesr-general-wdn-x4v3",
    "R-ESRGAN AnimeVideo": "realesr-animevideov3",
}

GivenT = TypeVar("GivenT", bound=Location | None)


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
    def spellings(self) -> tuple[str, ...]:
        """What people and programs call the model, the most exact first."""
        return self.file, self.name, self.stem, self.file.removesuffix(self._suffix), self.file.rpartition("/")[2]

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


@dataclass(frozen=True)
class ModelFolder:
    """A folder that is laid out like the `models` folder of A1111 or ComfyUI. With no root it holds nothing."""

    root: Path | None = None
    guessed: bool = False  # whether the root was found from a checkpoint's place, and not named by the user

    @staticmethod
    def open(root: Location | None) -> "ModelFolder":
        if root is None:
            return ModelFolder()
        if not isinstance(root, str | os.PathLike):
            raise RequestError(f"The models folder must be a path, not {type(root).__name__}.")
        if not os.path.isdir(user_path(root)):  # noqa: PTH112 (pathlib's fails on a name that is too long)
            raise RequestError(f"There is no folder {os.fspath(root)[:300]}. Give --models the folder of your models.")
        return ModelFolder(user_path(root).resolve())

    def or_around(self, checkpoint: Location | None) -> "ModelFolder":
        """This folder or, if none was named, that of the installation in which the checkpoint lies."""
        if self.root or not isinstance(checkpoint, str | os.PathLike):
            return self
        return ModelFolder(root_above(user_path(checkpoint).absolute()), guessed=True)

    def folders(self, kind: Kind) -> tuple[Path, ...]:
        return () if self.root is None else folders_under(self.root, kind)

    def entries(self, kind: Kind) -> list[ModelEntry]:
        """The models of one kind, read from the folders again. Lone denoisers count as checkpoints too."""
        if kind == "checkpoint":
            return sorted(self._checkpoints(), key=lambda entry: entry.file.casefold())
        files = listing(self.folders(kind))
        if kind == "VAE" and self.root:
            beside = listing(self.folders("checkpoint") or (self.root,))
            files += [file for file in beside if is_sidecar_vae(file.path) and file.path not in {f.path for f in files}]
        return [ModelEntry(file.place + file.suffix, Path(file.path)) for file in files]

    def locate(self, kind: Kind, given: GivenT) -> GivenT | Path:
        """What a flag or keyword stands for: a path that exists, or else a model in this folder, or else a hub id."""
        if self.root is None or not isinstance(given, str) or not given or os.path.lexists(user_path(given)):
            return given
        entries = self.entries_and_folders(kind)
        if (found := only_match(given, entries)) and found.path:
            return found.path
        if re.fullmatch("[0-9a-f]{8,64}", given) and (path := self.recorded(kind, "", given)):
            return path
        if self.guessed or is_hub_id(given):
            return given
        raise ModelError(
            f"There is no {kind} called {given[:200]!r}, here or in {self.root}, which {stock(given, entries)}."
        )

    def recorded(
        self,
        kind: Kind,
        name: str,
        digest: str | None,
        on_hashing: Callable[[int, int], None] = lambda *_: None,
        further: Sequence[ModelEntry] = (),
    ) -> Path | None:
        """The model that a picture records: the file with that hash or, failing that, the one with that name.

        Files that were never used have to be read for their hashes, and `on_hashing` is told how far that is.
        """
        entries = [*further, *self.entries_and_folders(kind)]
        named = matches(name, entries) if name else []
        if digest:
            likeness = SequenceMatcher(b=name[:200].casefold())

            def rank(entry: ModelEntry) -> tuple[bool, bool, float]:
                likeness.set_seq1(entry.stem.casefold())
                return entry not in named, entry.sha256 is None, -likeness.quick_ratio()

            for done, entry in enumerate(sorted(entries, key=rank)):
                if entry.sha256 is None:
                    on_hashing(done, len(entries))
                if entry.path and has_hash(entry.path, digest):
                    return entry.path
        found = only_match(name, named) if named else None
        return found and found.path

    def entries_and_folders(self, kind: Kind) -> list[ModelEntry]:
        """The entries, and the folders of those networks that are kept in diffusers' layout."""
        entries = self.entries(kind)
        nested = (entry for entry in entries if entry.path and "/" in entry.file and kind != "checkpoint")
        folders = (ModelEntry(entry.file.rpartition("/")[0], entry.path and entry.path.parent) for entry in nested)
        return entries + [
            each for each in dict.fromkeys(folders) if each.path and (each.path / "config.json").is_file()
        ]

    def _checkpoints(self) -> Iterator[ModelEntry]:
        if self.root is None:
            return
        others = {name for kind, names in FOLDERS.items() if kind != "checkpoint" for name in names}
        for folder in (*(self.folders("checkpoint") or (self.root,)), *self.folders("denoiser")):
            with suppress(ModelError):  # the folder holds no models
                for path in models_in(folder) or [folder]:
                    parts = path.relative_to(folder).parts or (path.name,)
                    if folder != self.root or parts[0].lower() not in others:
                        yield ModelEntry("/".join(parts), path)


NO_FOLDER = ModelFolder()


def matches(name: str, entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    """The entries that answer to a title, a file, a name or a known hash. Case only breaks ties."""
    wanted = composed(titled[1] if (titled := _TITLE.fullmatch(name)) else name).replace("\\", "/")
    spellings = [tuple(map(composed, entry.spellings)) for entry in entries]
    folds: tuple[Callable[[str], str], ...] = (str, str.casefold)
    for fold in folds:
        keys = fold(wanted), fold(UPSCALER_FILES.get(wanted, wanted))
        for rule, column in enumerate(zip(*spellings, strict=True)):
            if found := [entry for entry, spelled in zip(entries, column, strict=True) if fold(spelled) in keys]:
                return found if rule else found[:1]  # of two folders with the same file, the first wins
    if re.fullmatch("[0-9a-f]{10,64}", name):
        return [entry for entry in entries if (entry.sha256 or "").startswith(name)][:1]
    return []


def only_match(name: str, entries: Sequence[ModelEntry]) -> ModelEntry | None:
    if len(found := matches(name, entries)) > 1:
        raise RequestError(f"{name[:200]!r} could be {' or '.join(entry.file for entry in found[:5])}. Say which.")
    return found[0] if found else None


def stock(name: str, entries: Sequence[ModelEntry]) -> str:
    """The end of a sentence about a name that was not found, such as "has 'a.pt' and 3 more"."""
    files = [entry.file for entry in entries]
    close = get_close_matches(name[:200], files, 3) or files[:5]
    more = f" and {len(files) - len(close)} more" if len(files) > len(close) else ""
    return f"has {', '.join(map(repr, close)) or 'none'}{more}"
