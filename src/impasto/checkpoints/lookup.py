"""Lists the models in folders, and finds LoRAs by name. A name is compared with the list, never made into a path."""

import json
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from impasto._files import Location, user_path
from impasto.errors import ModelError, RequestError
from impasto.tensors.files import readers

# If several files have one name, the earlier suffix wins.
SUFFIXES = (".safetensors", ".sft", ".pt", ".ckpt", ".bin", ".pth", ".gguf")
MAX_ENTRIES = 200_000  # files and folders of any kind
MAX_DEPTH = 32
MAX_HEADERS = 10_000  # the most files whose headers are searched for an alias
NO_MODELS = "It holds no checkpoint file and no diffusers folder. Name a folder that does."

# Trainers give every result the same file name, and its folder tells them apart.
_TRAINERS_NAMES = ("pytorch_lora_weights", "adapter_model", "learned_embeds")
_ALIAS = re.compile(rb'"ss_output_name"\s*:\s*("(?:[^"\\]|\\.){1,1000}")')
_ALIAS_SEARCH_BYTES = 1 << 20


class ListedFile(NamedTuple):
    name: str  # what a prompt calls it
    place: str  # its path within the model folder, with / and no suffix
    suffix: str
    path: str


class LoraFinder:
    """Finds LoRA files by name, among the files that the folders hold at the first lookup."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self._matches = cache(lambda name: next(filter(None, _candidates(name, self._files)), []))

    @cached_property
    def _files(self) -> list[ListedFile]:
        return listing(self.folders)

    def find(self, name: str) -> Path:
        """Find a file by its name or its path in a folder, with or without the suffix. Case only breaks ties."""
        found = self._matches(wanted := composed(name.replace("\\", "/")))
        if len(places := list(dict.fromkeys(file.place for file in found))) > 1:
            raise RequestError(
                f"{len(places)} LoRA files are called {name[:200]!r}. Write one of: {', '.join(places[:5])}."
            )
        if not found:
            raise RequestError(f"There is no LoRA called {name[:200]!r}{_advice(wanted, self._files, self.folders)}")
        return Path(found[0].path)

    def name_of(self, path: Path) -> str:
        """The shortest name that finds this file. A file outside the folders gets the name it would have in them."""
        own = _name(path.parent.name, composed(path.stem))
        for file in (file for file in self._files if file.name == own and path.samefile(file.path)):
            for name in (file.name, file.place, file.place + file.suffix):
                with suppress(RequestError):
                    if path.samefile(self.find(name)):
                        return name
        return own


def listing(folders: Sequence[Path]) -> list[ListedFile]:
    """The model files of each folder in turn, the shallowest first. Hidden files and folders are left out."""
    files = []
    for folder in folders:
        own = []
        for within, entry in _walk(folder):
            stem, dot, ending = composed(entry.name).rpartition(".")
            if (dot + ending).lower() in SUFFIXES:
                name = _name(within[-1] if within else "", stem)
                own.append(ListedFile(name, "/".join((*within, stem)), dot + ending, entry.path))
        files += sorted(own, key=lambda file: (file.place.count("/"), file.place, SUFFIXES.index(file.suffix.lower())))
    return files


def models_in(named: Location | None) -> list[Path]:
    """The models in and below a folder of models. The list is empty if `named` is anything else."""
    root = user_path(named or "")
    if not named or not os.path.isdir(root):  # noqa: PTH112 (pathlib's fails on a name that is too long)
        return []
    found, entries, visited = [], 0, set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (entries := entries + len(subfolders) + len(files)) > MAX_ENTRIES:
            raise ModelError(f"It holds over {MAX_ENTRIES:,} files and folders. Name the folder of the models.")
        if (real := os.path.realpath(folder)) in visited:  # links can form a loop
            subfolders.clear()
        elif "model_index.json" in files or Path(folder, "unet", "config.json").is_file():
            found.append(Path(folder))
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if name[0] != ".")
            found += [
                Path(folder, name)
                for name in sorted(files)
                if name[0] != "." and name.lower().endswith(readers.SUFFIXES) and not is_sidecar_vae(name)
            ]
        visited.add(real)
    if not found:
        raise ModelError(NO_MODELS)
    return [] if found == [root] else found


def is_sidecar_vae(file_name: str) -> bool:
    """Whether a file is named as the VAE of the checkpoint beside it, like anime.vae.pt."""
    return Path(file_name).stem.lower().endswith(".vae")


def _name(folder: str, stem: str) -> str:
    return composed(folder) if folder and stem in _TRAINERS_NAMES else stem


def _candidates(name: str, files: list[ListedFile]) -> Iterator[list[ListedFile]]:
    """The files that answer to the name, by ever looser rules."""
    spellings: tuple[Callable[[str], str], ...] = (str, str.casefold)
    for spelled in spellings:
        key = spelled(name)
        yield [file for file in files if key in (spelled(file.place), spelled(file.place + file.suffix))]
        yield [file for file in files if key in (spelled(file.name), spelled(file.name + file.suffix))]
    yield [file for file in files[:MAX_HEADERS] if _alias(file.path) == name]


def _alias(path: str) -> str | None:
    """The name that kohya's trainer recorded, which is the one that A1111 puts into prompts."""
    try:
        return _recorded_name(path, Path(path).stat().st_mtime_ns)
    except (OSError, ValueError):
        return None


@lru_cache(MAX_HEADERS)
def _recorded_name(path: str, modified: int) -> str | None:
    """The alias in a file's header. Searching is many times quicker than parsing, and people keep thousands."""
    with Path(path).open("rb") as stream:
        start = stream.read(9)
        header = (
            stream.read(min(int.from_bytes(start[:8], "little"), _ALIAS_SEARCH_BYTES)) if start[8:] == b"{" else b""
        )
    return composed(json.loads(match[1])) if (match := _ALIAS.search(header)) else None


def _walk(folder: Path) -> Iterator[tuple[tuple[str, ...], os.DirEntry[str]]]:
    """Every file below a folder, with the names of the subfolders that lead to it. Each folder is read once.

    Links are followed, since that is how people share one collection between programs.
    """
    waiting: deque[tuple[str, tuple[str, ...]]] = deque([(os.fspath(folder), ())])
    seen, count = set(), 0
    while waiting:
        path, within = waiting.popleft()
        try:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            with os.scandir(path) as entries:
                for entry in entries:
                    if (count := count + 1) > MAX_ENTRIES:
                        raise RequestError(
                            f"{folder} holds over {MAX_ENTRIES:,} files and folders. Name one that holds only models."
                        )
                    if entry.name.startswith("."):
                        continue
                    if _is_true(entry.is_file):
                        yield within, entry
                    elif _is_true(entry.is_dir) and len(within) < MAX_DEPTH:
                        waiting.append((entry.path, (*within, composed(entry.name))))
        except OSError:
            continue  # a missing or unreadable folder holds nothing that could be used


def _is_true(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except OSError:  # a link that leads to itself
        return False


def composed(text: str) -> str:
    """The text with its accents composed. macOS stores an accent as its own character, unlike what people type."""
    return unicodedata.normalize("NFC", text)


def _advice(name: str, files: list[ListedFile], folders: Sequence[Path]) -> str:
    from difflib import get_close_matches

    if not folders:
        return ": no folder was given. Pass --lora-dir."
    where = ", ".join(f"{folder}{'' if folder.is_dir() else ' (no such folder)'}" for folder in folders)
    names = {file.name.casefold(): file.name for file in files}
    key = name.rpartition("/")[2].casefold()[:200]
    close = get_close_matches(key, names, 3) or [other for other in names if key and key in other][:3]
    if close:
        return f" in {where}. Did you mean {' or '.join(repr(names[other]) for other in close)}?"
    return f" in {where}. Put the file there, or pass its folder with --lora-dir."
