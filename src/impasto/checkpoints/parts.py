"""Finds a model's text encoders and VAE: where the user says, in the model itself, or in the usual folders."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from impasto.checkpoints.detect import kind_of
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.usual_folders import diffusers_folder_around
from impasto.errors import ModelError
from impasto.families.common.folders import file_names
from impasto.families.common.validate import naming
from impasto.families.parts import MissingPartError, PartFinder, PartT, Wanted
from impasto.tensors.files.readers import SUFFIXES, open_file
from impasto.tensors.files.tensor_file import TensorFile

MAX_CANDIDATES = 200  # files of unknown names whose headers are read, for one part
_PRECISION_WORDS = (
    r"(b?f|fp|nvfp|int)(4|8|16|32)|e[45]m[23](fn)?|i?q[1-8]([01]|k(xl|[sml])?|xs|nl)?|ud|scaled|mixed|convrot|gguf"
)
_FLAGS = {"text encoder": "--text-encoder", "VAE": "--vae"}
_FOLDERS = {"text encoder": "text_encoders", "VAE": "vae"}


class PartSearch(PartFinder):
    """The search for one model's parts."""

    def __init__(
        self, own: TensorFile | Path, encoders: Sequence[Path], models: ModelFolder, needed: Collection[str]
    ) -> None:
        """`own` is the model's file or folder. A missing part is an error if its kind is `needed`."""
        self._own, self._encoders, self._needed = own, encoders, needed
        self._path = own if isinstance(own, Path) else own.path
        self._models = models.or_around(self._path)
        self._taken: set[Path] = set()
        self._asked: list[str] = []
        self.notes: list[str] = []
        self.borrowed: list[Path] = []  # the files that were found in the usual folders

    def given(self, wanted: Wanted[PartT]) -> PartT | None:
        if wanted.kind != "text encoder":
            return None
        self._asked.append(wanted.name)
        found = [(path, part) for path in self._encoders if (part := _read(wanted, path))]
        if found[1:]:
            raise ModelError(
                f"{found[0][0].name} and {found[1][0].name} are both {wanted.name}. Pass only one of them."
            )
        self._taken.update(path for path, _ in found)
        return found[0][1] if found else None

    def find(self, wanted: Wanted[PartT]) -> PartT | None:
        if part := self.given(wanted) or self._in_model(wanted):
            return part
        try:
            return self._nearby(wanted)
        except ModelError as error:
            if wanted.kind in self._needed:
                raise
            self.notes.append(str(error))
            return None

    def require_all_taken(self) -> None:
        """Refuse a text encoder that the user named and the model has no use for."""
        for path in (path for path in self._encoders if path not in self._taken):
            what = "does not fit" if path.is_dir() else f"is {kind_of(open_file(path)).phrase} that does not fit"
            needs = " and ".join(dict.fromkeys(self._asked))
            raise ModelError(
                f"{path.name} {what} {self._path.name}, which needs {needs}. Pass that with --text-encoder."
            )

    def _in_model(self, wanted: Wanted[PartT]) -> PartT | None:
        if isinstance(self._own, TensorFile):
            with naming(self._path.name):
                return wanted.from_file(self._own)
        if not set(file_names(folder := self._own / wanted.subfolder)) - {"config.json"}:
            return None
        if not (part := _read(wanted, folder)):
            raise ModelError(f"{folder} is not the {wanted.name} that the model needs. Download the folder again.")
        return part

    def _nearby(self, wanted: Wanted[PartT]) -> PartT:
        """The part in the diffusers folder around the model, or the most precise file with the usual name.

        Failing those, it is the only file that fits.
        """
        listed = [entry.path for entry in self._models.entries_and_folders(wanted.kind) if entry.path]
        beside = [self._path.parent / name for name in file_names(self._path.parent) if name.endswith(SUFFIXES)]
        usual = [path for path in dict.fromkeys(listed + beside) if _is_named(path, wanted.usual_names)]
        around = diffusers_folder_around(self._path)
        found, _ = _fitting(wanted, [around / wanted.subfolder] if around else [], most=1)
        if not found:
            found, faults = _fitting(wanted, sorted(usual, key=lambda path: -path.stat().st_size), most=1)
            if not found and faults:
                raise faults[0]
        if not found:
            others = [path for path in listed if path.is_file() and not re.search(wanted.other_names, _letters(path))]
            found, _ = _fitting(wanted, others[:MAX_CANDIDATES], most=2)
        flag, title = _FLAGS[wanted.kind], f"{wanted.kind}, {wanted.name}"
        if found[1:]:
            raise MissingPartError(
                f"{self._path.name} needs its {title}, and both {found[0][0].name} and {found[1][0].name} could be "
                f"that. Say which with {flag}."
            )
        if not found:
            if wanted.kind in self._needed:
                self.require_all_taken()
            raise MissingPartError(
                f"{self._path.name} lacks its {title}. That is published as {wanted.published}. Pass it with {flag}, "
                f"or put it into a {_FOLDERS[wanted.kind]} folder beside the model's folder or under --models."
            )
        path, part = found[0]
        self.notes.append(f"The {wanted.kind} is {path.name}{'/' * path.is_dir()}. For another, pass {flag}.")
        self.borrowed += path.absolute().iterdir() if path.is_dir() else [path.absolute()]
        return part


def _read(wanted: Wanted[PartT], path: Path) -> PartT | None:
    if path.is_dir():
        with naming(path):
            return wanted.from_folder(path / wanted.subfolder if (path / wanted.subfolder).is_dir() else path)
    with naming(path.name):
        return wanted.from_file(open_file(path))


def _fitting(
    wanted: Wanted[PartT], paths: Sequence[Path], most: int
) -> tuple[list[tuple[Path, PartT]], list[ModelError]]:
    """The first of these files that hold the part, and what was wrong with those that could not be read."""
    found, faults = [], []
    for path in paths:
        try:
            found += [(path, part)] if (part := _read(wanted, path)) else []
        except ModelError as error:
            faults.append(error)
        if len(found) == most:
            break
    return found, faults


def _letters(path: Path) -> str:
    return re.sub(r"[\W_]", "", path.stem.lower())


def _is_named(path: Path, pattern: str) -> bool:
    return bool(re.fullmatch(rf"({pattern})({_PRECISION_WORDS})*", _letters(path)))
