"""Writes a model as one safetensors file, or as the GGUF file that stable-diffusion.cpp and ComfyUI-GGUF load."""

import math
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
from impasto.checkpoints.sources import source_file
from impasto.errors import ModelError, RequestError
from impasto.families.training import Training
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.files.writing import BLOCK, BLOCK_TYPES, TensorEntry, write_gguf, write_safetensors
from impasto.tensors.stored import StoredTensor, Tensors

TYPES = ("auto", "f16", "bf16", *BLOCK_TYPES)  # auto is the family's choice
_WRITERS = {".safetensors": write_safetensors, ".gguf": write_gguf}
# Few bytes, and their errors reach every pixel. stable-diffusion.cpp's converter spares the first three too.
_NEVER_QUANTISED = ("embedding", "time_embed.", "label_emb.", "text_projection")
_PROBE = "A red fox, 2 naïve owls and 一只猫."
_STALE_METADATA = ("general.", "impasto.", "modelspec.hash", "sshs_", "format", "_quantization", "quantization")


def check_target(target: Path, stored_type: str, *, overwrite: bool) -> None:
    """Refuse a wrong output or type. This is cheap, so that a slip shows before a model is downloaded."""
    if stored_type not in TYPES:
        raise RequestError(f"Unknown type {stored_type[:20]!r}. Choose from: {', '.join(TYPES)}.")
    if target.suffix.lower() not in _WRITERS:
        raise RequestError(f"The output's suffix says which format to write: end {target} in .safetensors or .gguf.")
    if stored_type in BLOCK_TYPES and target.suffix.lower() != ".gguf":
        raise RequestError(f"Only GGUF holds {stored_type} weights. Name the output {target.stem}.gguf.")
    with _writing(target):
        if target.exists() and not target.is_file():
            raise RequestError(f"{target} exists and is not a file. Name another output.")
        if os.path.lexists(target) and not overwrite:
            raise RequestError(f"{target} exists. Name another output, or pass --force to replace it.")


def convert(
    checkpoint: Checkpoint,
    target: Path,
    stored_type: str = "auto",
    loras: Sequence[LoraUse] = (),
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Write the model, and return notes. `target` appears whole, and only once it has opened as the same model."""
    check_target(target, stored_type, overwrite=overwrite)
    merged, notes = apply_loras(checkpoint, loras)
    suffix, left_out = target.suffix.lower(), _left_out(checkpoint)
    networks = {role: {} if role in left_out else own for role, own in _without_damaged_idle(merged).items()}
    if any(merged.tensors[role] is not checkpoint.tensors[role] for role in left_out):
        notes.append("The LoRAs' changes to a text encoder are left out with it. Pass --text-encoder to include both.")
    if left_out:
        notes.append(
            f"The file is without the {' and '.join(sorted(left_out)).replace('vae', 'VAE')}, as its source is."
        )
    single = merged.architecture.single_file(networks, merged.training, gguf=suffix == ".gguf")
    wide_vectors = suffix == ".gguf" and merged.architecture.comes_in_parts
    entries = [_typed(entry, stored_type, wide_vectors) for entry in single.entries] + _markers(merged.training, suffix)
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
            _require_same_model(partial, checkpoint, whole=not left_out)
    if stored_type in BLOCK_TYPES and any(tensor.quantisation for tensor in sources):
        notes.append("The model was quantised already, and the errors add up. Convert the original if you have it.")
    return notes + single.notes


def _left_out(checkpoint: Checkpoint) -> set[str]:
    """The roles that the source does not hold and no flag names, if the family's files may lack some."""
    files = {role: source_file(tensors) for role, tensors in checkpoint.tensors.items()}
    lacking = {role for role, file in files.items() if file is None or file.path in checkpoint.borrowed}
    return lacking if checkpoint.architecture.comes_in_parts else set()


def _without_damaged_idle(checkpoint: Checkpoint) -> dict[str, Tensors]:
    """Each role's tensors. Many SDXL merges have NaN in a layer that never runs, which is then written as zeros."""
    networks: dict[str, Tensors] = {}
    for role, tensors in checkpoint.tensors.items():
        used = checkpoint.used_tensors(role)
        sound = {name: tensor for name, tensor in tensors.items() if name in used or _fits_float16(tensor)}
        networks[role] = {**sound, **checkpoint.spare.get(role, {})}
    return networks


def _fits_float16(tensor: StoredTensor) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(tensor.read().astype(np.float16)).all())


def _typed(entry: TensorEntry, stored_type: str, wide_vectors: bool) -> TensorEntry:
    """stable-diffusion.cpp takes only matrices quantised, in blocks along their rows.

    ComfyUI-GGUF decodes only layers' weights, so a transformer's vectors and learned tokens are float32.
    """
    if wide_vectors and math.prod(entry.shape) == entry.shape[-1]:
        return replace(entry, type="f32")
    if stored_type not in BLOCK_TYPES:
        return entry if stored_type == "auto" else replace(entry, type=stored_type)
    suits = len(entry.shape) == 2 and entry.shape[1] % BLOCK == 0
    spared = entry.spared or any(part in entry.key for part in _NEVER_QUANTISED)
    return replace(entry, type=stored_type) if suits and not spared else entry


def _markers(training: Training, suffix: str) -> list[TensorEntry]:
    """By custom the markers are empty, which not every GGUF reader allows."""
    return [TensorEntry(key, (1,) if suffix == ".gguf" else (0,)) for key in training.markers]


def _metadata(
    checkpoint: Checkpoint, record: Mapping[str, str], loras: Sequence[LoraUse], suffix: str
) -> dict[str, str]:
    """The new file's metadata. The source's is kept, for it may name the author and the licence."""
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
        metadata.setdefault("general.architecture", checkpoint.architecture.family)
    return {_encodable(key): _encodable(value) for key, value in metadata.items()}


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _sources(checkpoint: Checkpoint) -> list[FileTensor]:
    networks = checkpoint.tensors.values()
    return [tensor for tensors in networks for tensor in tensors.values() if isinstance(tensor, FileTensor)]


def _require_apart(target: Path, sources: Iterable[Path]) -> None:
    if target.exists() and any(target.samefile(source) for source in sources):
        raise RequestError(f"{target} is one of the files being read, and is never written over. Name another output.")


def _require_same_model(path: Path, checkpoint: Checkpoint, *, whole: bool) -> None:
    """A file holds no tokenizer, so a folder's own has to agree with the one that comes with Impasto."""
    try:
        got, want = open_checkpoint(path, need_vae=whole, need_text=whole).architecture, checkpoint.architecture
        same = got == want if whole else got.key == want.key
        if same and (not checkpoint.path.is_dir() or got.tokenize(_PROBE) == want.tokenize(_PROBE)):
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
