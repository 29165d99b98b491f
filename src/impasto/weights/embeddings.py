"""Textual-inversion files: which of them a prompt calls for, and their vectors."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from impasto.errors import ModelError
from impasto.models.config import Architecture
from impasto.text.prompts import CHUNK_TOKENS, Embedding, names_in
from impasto.weights.finding import listing
from impasto.weights.formats import open_file
from impasto.weights.kinds import kind_of
from impasto.weights.tensor_file import FileTensor, TensorFile

_FILES_KEPT = 256
_SDXL_KEYS = ("clip_l", "clip_g")
_FAMILIES = {(768,): "SD 1", (1024,): "SD 2", (768, 1280): "SDXL", (1280,): "the SDXL refiner"}


def find_embeddings(
    texts: Iterable[str], folders: Sequence[Path], architecture: Architecture
) -> tuple[list[Embedding], list[str]]:
    """The embeddings whose file names the texts hold, and a note for each that cannot be used. No other is opened."""
    texts = list(texts)
    letters = _letters(" ".join(texts))
    paths: dict[str, Path] = {}
    for file in listing(folders):
        if _letters(file.name) in letters:  # far quicker than tokenizing every name
            paths.setdefault(file.name.lower(), Path(file.path))

    widths = tuple(encoder.width for encoder in architecture.text_encoders)
    found: dict[str, Embedding] = {}
    notes = []
    # Leaving one out may uncover a shorter name inside its own.
    while paths and (names := set().union(*(names_in(text, paths) for text in texts)) - found.keys()):
        for name in sorted(names):
            try:
                found[name] = open_embedding(paths[name], name, widths)
            except ModelError as error:
                notes.append(f"{error} Its name is read as plain words.")
                del paths[name]
    return list(found.values()), notes


def open_embedding(path: Path, name: str, widths: tuple[int, ...]) -> Embedding:
    """For text encoders of those widths. The same object until the file changes."""
    try:
        status = path.stat()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return _opened(path, status.st_size, status.st_mtime_ns, name, widths)


@lru_cache(_FILES_KEPT)
def _opened(path: Path, size: int, modified: int, name: str, widths: tuple[int, ...]) -> Embedding:
    tensors = _tensors(open_file(path))
    own = tuple(tensor.shape[-1] for tensor in tensors)
    if own[1:] == widths:  # the refiner has only the second of SDXL's text encoders
        tensors = tensors[1:]
    elif own != widths:
        raise ModelError(f"{path.name} is an embedding for {_family(own)}, and the model is {_family(widths)}.")
    counts = {tensor.size // tensor.shape[-1] for tensor in tensors}
    if len(counts) > 1:
        raise ModelError(f"{path.name} is damaged: its clip_l and clip_g hold different numbers of vectors.")
    if (count := counts.pop()) > CHUNK_TOKENS:
        raise ModelError(f"{path.name} holds {count:,} vectors, and a chunk of a prompt has room for {CHUNK_TOKENS}.")
    with np.errstate(all="ignore"):
        vectors = tuple(tensor.read().astype(np.float32).reshape(count, -1) for tensor in tensors)
    if not all(np.isfinite(part).all() for part in vectors):
        raise ModelError(f"{path.name} is damaged: it holds NaN or infinity.")
    return Embedding(name, vectors)


def _tensors(file: TensorFile) -> list[FileTensor]:
    """One for each encoder. A1111 nests it in string_to_param, kohya calls it emb_params, diffusers by its word."""
    tensors = {key: tensor for key, tensor in file.tensors.items() if key.startswith("string_to_param")} or file.tensors
    by_ending = {key.rpartition("/")[2]: tensor for key, tensor in tensors.items()}
    if all(key in by_ending for key in _SDXL_KEYS):
        found = [by_ending[key] for key in _SDXL_KEYS]
    else:
        found = list(tensors.values()) if len(tensors) == 1 else []
    if found and all(tensor.is_readable and tensor.size and len(tensor.shape) in (1, 2) for tensor in found):
        return found
    kind = kind_of(file)
    what = "an embedding of a layout that is not supported" if kind.name == "embedding" else kind.phrase
    raise ModelError(f"{file.path.name} is {what}, and cannot be used as an embedding.")


def _family(widths: tuple[int, ...]) -> str:
    return _FAMILIES.get(widths, f"one with text encoders {' and '.join(map(str, widths))} wide")


def _letters(text: str) -> str:
    """Without what the tokenizer and the prompt's syntax pass over."""
    return "".join(unicodedata.normalize("NFC", text).lower().replace("\\", "").split())
