"""Writes a model as one float16 safetensors file, or as the GGUF file that stable-diffusion.cpp loads."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from impasto._staging import publish, staging_folder
from impasto._units import format_need, format_room
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.errors import ModelError, RequestError
from impasto.families.training import Training
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.files.writing import BLOCK, TYPES, TensorEntry, write_gguf, write_safetensors
from impasto.tensors.stored import StoredTensor, Tensors

_WRITERS = {".safetensors": write_safetensors, ".gguf": write_gguf}
# Few bytes, and their errors reach every pixel. stable-diffusion.cpp's converter spares the first three too.
_NEVER_QUANTISED = ("embedding", "time_embed.", "label_emb.", "text_projection")
_STALE_METADATA = ("general.", "impasto.", "modelspec.hash", "sshs_", "format", "_quantization", "quantization")


def check_target(target: Path, stored_type: str, *, overwrite: bool) -> None:
    """Cheap, so that a slip shows before a model is downloaded."""
    if stored_type not in TYPES:
        raise RequestError(f"Unknown type {stored_type[:20]!r}. Choose from: {', '.join(TYPES)}.")
    if target.suffix.lower() not in _WRITERS:
        raise RequestError(f"The output's suffix says which format to write: end {target} in .safetensors or .gguf.")
    if stored_type != "f16" and target.suffix.lower() != ".gguf":
        raise RequestError(f"Only GGUF holds {stored_type} weights. Name the output {target.stem}.gguf.")
    with _writing(target):
        if target.exists() and not target.is_file():
            raise RequestError(f"{target} exists and is not a file. Name another output.")
        if os.path.lexists(target) and not overwrite:
            raise RequestError(f"{target} exists. Name another output, or pass --force to replace it.")


def convert(
    checkpoint: Checkpoint,
    target: Path,
    stored_type: str = "f16",
    loras: Sequence[LoraUse] = (),
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Returns notes. `target` appears whole or not at all, and only once it has been opened again as the same model."""
    check_target(target, stored_type, overwrite=overwrite)
    merged, notes = apply_loras(checkpoint, loras)
    suffix = target.suffix.lower()
    single = merged.architecture.single_file(_without_damaged_idle(merged), merged.training)
    entries = [_typed(entry, stored_type) for entry in single.entries] + _markers(merged.training, suffix)
    done, total = 0, sum(entry.nbytes for entry in entries)

    def written(entry: TensorEntry) -> None:
        nonlocal done
        done += entry.nbytes
        progress(done, total)

    with _writing(target):
        sources = _sources(checkpoint)
        _require_apart(target, {*(tensor.file.path for tensor in sources), *(use.path for use in loras)})
        with _staged(target, total, overwrite=overwrite) as partial:
            _WRITERS[suffix](partial, entries, _metadata(checkpoint, single.metadata, loras, suffix), written)
            _require_same_model(partial, checkpoint)
    if stored_type != "f16" and any(tensor.quantisation for tensor in sources):
        notes.append("The model was quantised already, and the errors add up. Convert the original if you have it.")
    return notes + single.notes


def _without_damaged_idle(checkpoint: Checkpoint) -> dict[str, Tensors]:
    """Each role's tensors. Many SDXL merges have NaN in a layer that never runs, which is then written as zeros."""
    networks: dict[str, Tensors] = {}
    for role, tensors in checkpoint.tensors.items():
        used = checkpoint.used_tensors(role)
        networks[role] = {name: tensor for name, tensor in tensors.items() if name in used or _fits_float16(tensor)}
    return networks


def _fits_float16(tensor: StoredTensor) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(tensor.read().astype(np.float16)).all())


def _typed(entry: TensorEntry, stored_type: str) -> TensorEntry:
    """stable-diffusion.cpp takes only matrices quantised, in blocks along their rows."""
    suits = len(entry.shape) == 2 and entry.shape[1] % BLOCK == 0
    spared = any(part in entry.key for part in _NEVER_QUANTISED)
    return replace(entry, type=stored_type) if suits and not spared else entry


def _markers(training: Training, suffix: str) -> list[TensorEntry]:
    """By custom the markers are empty, which not every GGUF reader allows."""
    return [TensorEntry(key, (1,) if suffix == ".gguf" else (0,)) for key in training.markers]


def _metadata(
    checkpoint: Checkpoint, record: Mapping[str, str], loras: Sequence[LoraUse], suffix: str
) -> dict[str, str]:
    """The source's is kept, for it may name the author and the licence."""
    own = open_file(checkpoint.path).metadata if checkpoint.path.is_file() else {}
    metadata = {key: value for key, value in own.items() if key and not key.startswith(_STALE_METADATA)}
    metadata["modelspec.prediction_type"] = {"eps": "epsilon"}.get(
        prediction := checkpoint.training.prediction, prediction
    )
    metadata |= record
    tags = (f"<lora:{use.path.stem}:{use.text:g}:{use.unet:g}>" for use in loras)
    if merged := " ".join(filter(None, (own.get("impasto.merged"), *tags))):
        metadata["impasto.merged"] = merged
    if suffix == ".gguf":
        metadata["general.architecture"] = checkpoint.architecture.family
    return {_encodable(key): _encodable(value) for key, value in metadata.items()}


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _sources(checkpoint: Checkpoint) -> list[FileTensor]:
    networks = checkpoint.tensors.values()
    return [tensor for tensors in networks for tensor in tensors.values() if isinstance(tensor, FileTensor)]


def _require_apart(target: Path, sources: Iterable[Path]) -> None:
    if target.exists() and any(target.samefile(source) for source in sources):
        raise RequestError(f"{target} is one of the files being read, and is never written over. Name another output.")


def _require_same_model(path: Path, checkpoint: Checkpoint) -> None:
    try:
        if open_checkpoint(path).architecture == checkpoint.architecture:
            return
    except ModelError:
        pass
    raise ModelError(f"{checkpoint.name} is of a design that a single file cannot describe. Keep using it as it is.")


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror or error}. Name another output.") from error


@contextmanager
def _staged(target: Path, nbytes: int, *, overwrite: bool) -> Iterator[Path]:
    """The path to write the model at. It becomes `target` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with staging_folder(target.parent) as folder:  # first, as it frees the room that a killed conversion took
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise RequestError(
                f"{target} needs {format_need(nbytes)} and its disk has {format_room(free)} free. "
                "Make room, or write it elsewhere."
            )
        yield folder / "model"
        try:
            publish(folder / "model", target, overwrite=overwrite)
        except FileExistsError:
            raise RequestError(
                f"Something else wrote {target} during the conversion, and that file is kept. "
                "Name another output, or pass --force to replace it."
            ) from None
