"""Textual-inversion files: which of them a prompt calls for, and their vectors."""

import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from impasto.checkpoints.detect import kind_of
from impasto.checkpoints.hashing import embedding_hash
from impasto.checkpoints.lookup import ListedFile, listing
from impasto.checkpoints.lora.file import Lora, open_lora
from impasto.errors import ModelError, RequestError
from impasto.families.base import Architecture
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.tensor_file import FileTensor
from impasto.text.prompts import CHUNK_TOKENS, Embedding, marked_name, names_in

_KEPT = 256
_SDXL_KEYS = ("clip_l", "clip_g")
_FAMILIES = {(768,): "SD 1", (1024,): "SD 2", (768, 1280): "SDXL", (1280,): "the SDXL refiner"}

_Widths = tuple[int, ...]  # of the model's text encoders
_Opener = Callable[[_Widths], Embedding]


def find_embeddings(
    texts: Iterable[str], folders: Sequence[Path], architecture: Architecture, loras: Sequence[Path] = ()
) -> list[Embedding]:
    """The embeddings whose names the texts hold. No other is opened, and one that cannot be used is refused.

    They are files in the `folders` or, failing that, come bundled in one of the `loras` in use.
    """
    texts = list(texts)
    if not (widths := architecture.embedding_widths):
        if called := next((name for text in texts for name in _called_for(text, folders)), None):
            raise RequestError(
                f"{architecture.title} takes no embeddings, which are for SD 1, SD 2 and SDXL. "
                f"Remove embedding:{called} from the prompt."
            )
        return []
    candidates: list[tuple[str, tuple[str, ...], _Opener]] = [
        (file.name, _aliases(file), partial(_in_file, file)) for file in listing(folders)
    ]
    for lora in map(open_lora, loras):
        candidates += [(name, (), partial(_in_lora, lora, name)) for name in lora.embeddings]

    letters = _letters(" ".join(texts))
    plain: dict[str, list[_Opener]] = {}
    marked: dict[str, list[_Opener]] = {}
    for name, aliases, opener in candidates:
        if _letters(name) in letters:  # far quicker than tokenizing every name
            plain.setdefault(name.lower(), []).append(opener)
            for spelling in dict.fromkeys(map(marked_name, (name, *aliases))):
                marked.setdefault(spelling, []).append(opener)
    openers = plain | marked
    names = set().union(*(names_in(text, plain) for text in texts)) if plain else set()
    return list(dict.fromkeys(_first_usable(name, openers[name], widths) for name in sorted(names & openers.keys())))


def _called_for(text: str, folders: Sequence[Path]) -> list[str]:
    """The embeddings that a text names in ComfyUI's way. A bare name is only a word to a model that takes none."""
    files = listing(folders) if "embedding:" in text else []
    return [file.name for file in files if any(f"embedding:{name}" in text for name in (file.name, file.place))]


def _first_usable(name: str, openers: Sequence[_Opener], widths: _Widths) -> Embedding:
    """People keep an embedding's versions for SD 1 and SDXL under one name, in two folders."""
    errors = []
    for opener in openers:
        try:
            return opener(widths)
        except ModelError as error:
            errors.append(error)
    raise ModelError(
        f"{errors[0]} The prompt names it: remove {name[:200]!r}, or move the file away to have that read as words."
    ) from errors[0]


def _aliases(file: ListedFile) -> tuple[str, ...]:
    return file.name + file.suffix, file.place, file.place + file.suffix


def _in_file(listed: ListedFile, widths: _Widths) -> Embedding:
    try:
        status = Path(listed.path).stat()
    except OSError as error:
        raise ModelError(f"Cannot read {listed.path}: {error.strerror}.") from error
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
    return _in_unchanged_file(Path(listed.path).absolute(), stamp, listed, widths)


@lru_cache(_KEPT)
def _in_unchanged_file(path: Path, stamp: Hashable, listed: ListedFile, widths: _Widths) -> Embedding:
    """A file's embedding. It is the same object every time, so that prompts that use it compare equal."""
    file = open_file(path)
    if not (tensors := _vectors(file.tensors)) and (kind := kind_of(file)).name != "embedding":
        raise ModelError(f"{path.name} is {kind.phrase}, and cannot be used as an embedding.")
    return Embedding(listed.name, _read(path.name, tensors, widths), embedding_hash(path), _aliases(listed))


@lru_cache(_KEPT)
def _in_lora(lora: Lora, name: str, widths: _Widths) -> Embedding:
    """As in A1111, the LoRA's name stands in for a hash."""
    path = lora.file.path
    return Embedding(name, _read(f"{name[:100]!r} in {path.name}", _vectors(lora.embeddings[name]), widths), path.stem)


def _read(source: str, tensors: list[FileTensor], widths: _Widths) -> tuple[NDArray[np.float32], ...]:
    if not tensors:
        raise ModelError(f"{source} has a layout that is not known, and cannot be used as an embedding.")
    own = tuple(tensor.shape[-1] for tensor in tensors)
    if own[1:] == widths:  # the refiner has only the second of SDXL's text encoders
        tensors = tensors[1:]
    elif own != widths:
        raise ModelError(f"{source} is an embedding for {_family(own)}, and the model is {_family(widths)}.")
    counts = {tensor.size // tensor.shape[-1] for tensor in tensors}
    if len(counts) > 1:
        raise ModelError(f"{source} is damaged: its clip_l and clip_g hold different numbers of vectors.")
    if (count := counts.pop()) > CHUNK_TOKENS:
        raise ModelError(f"{source} holds {count:,} vectors, and a chunk of a prompt has room for {CHUNK_TOKENS}.")
    with np.errstate(all="ignore"):
        vectors = tuple(tensor.read().astype(np.float32).reshape(count, -1) for tensor in tensors)
    if not all(np.isfinite(part).all() for part in vectors):
        raise ModelError(f"{source} is damaged: it holds NaN or infinity.")
    return vectors


def _vectors(named: Mapping[str, FileTensor]) -> list[FileTensor]:
    """Each encoder's vectors. A1111's key is string_to_param, kohya's emb_params, and diffusers' the word."""
    named = {key: tensor for key, tensor in named.items() if key.startswith("string_to_param")} or named
    by_ending = {key.rpartition("/")[2]: tensor for key, tensor in named.items()}
    if all(key in by_ending for key in _SDXL_KEYS):
        found = [by_ending[key] for key in _SDXL_KEYS]
    else:
        found = list(named.values()) if len(named) == 1 else []
    return found if all(tensor.is_readable and tensor.size and len(tensor.shape) in (1, 2) for tensor in found) else []


def _family(widths: _Widths) -> str:
    return _FAMILIES.get(widths, f"one with text encoders {' and '.join(map(str, widths))} wide")


def _letters(text: str) -> str:
    """The text without what the tokenizer and the prompt's syntax pass over."""
    return "".join(unicodedata.normalize("NFC", text).lower().replace("\\", "").split())
