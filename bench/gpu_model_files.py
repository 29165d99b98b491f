"""The published architectures with seeded weights that are read from a real file, though a small one.

The file has one tensor for each shape of matrix, with some rows to spare, and each matrix is a run of its rows. So a
job reads all its gigabytes through the usual code, from the page cache, and no two neighbouring layers are the same.
"""

import zlib
from dataclasses import replace
from pathlib import Path

import gpu_models

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.families.base import DENOISER, VAE, text_role
from impasto.families.common.validate import shapes_of
from impasto.families.registry import published
from impasto.models import clip, qwen, t5, vae
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.writing import TensorEntry, write_gguf, write_safetensors
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.seeded import SeededTensor
from impasto.tensors.stored import ArrayTensor, StoredTensor, Tensors

_SPARE_ROWS = 251
_TABLES = (clip.TOKEN_TABLE, qwen.TOKEN_TABLE, t5.TOKEN_TABLE)  # only a prompt's rows of them are read


def checkpoint(name: str, folder: Path, denoiser_type: str | None = None) -> Checkpoint:
    """`denoiser_type` is one of GGUF's, such as q8_0. Files that are in `folder` already are used again."""
    seeded = gpu_models.checkpoint(name) if name in ("sd15", "sdxl") else _transformer(name)
    usual = "f16" if name in ("sd15", "sdxl") else "bf16"
    tensors = {
        role: _from_file(own, folder / f"{name} {role} {kind}", kind)
        for role, own in seeded.tensors.items()
        for kind in [(role == DENOISER and denoiser_type) or usual]
    }
    return replace(seeded, tensors=tensors)


def with_lora(plain: Checkpoint, rank: int = 16) -> Checkpoint:
    """The checkpoint under a LoRA that changes each of the denoiser's matrices."""

    def patched(key: str, tensor: StoredTensor) -> StoredTensor:
        shapes = {"up": (tensor.shape[0], rank), "down": (rank, *tensor.shape[1:])}
        return PatchedTensor(tensor, (LowRank({name: SeededTensor(key, shapes[name]) for name in shapes}, 0.1),))

    own = {key: patched(key, each) if len(each.shape) == 2 else each for key, each in plain.tensors[DENOISER].items()}
    return replace(plain, tensors={**plain.tensors, DENOISER: own})


def _transformer(name: str) -> Checkpoint:
    architecture, training = published()[name]
    shapes = {DENOISER: architecture.shapes(), VAE: shapes_of(architecture.decoder(8, 8))}
    for index, encoder in enumerate(architecture.encoders()):
        width = encoder.config.width
        tables = dict.fromkeys(_TABLES, (1 << 18, width)) | {clip.POSITION_TABLE: (clip.CHUNK_LENGTH, width)}
        tables[t5.BIAS_TABLE] = (32, encoder.config.heads)
        shapes[text_role(index)] = shapes_of(encoder.graph(encoder.length(512))) | tables
    tensors = {role: {key: SeededTensor(key, shape) for key, shape in own.items()} for role, own in shapes.items()}
    if name.startswith("flux2"):
        ones = SeededTensor("weight", (4 * architecture.vae.latent_channels,)).read()
        tensors[VAE] |= {vae.MEAN_TABLE: ArrayTensor(ones - 1), vae.VARIANCE_TABLE: ArrayTensor(ones)}
    return Checkpoint(name, Path(name), "seeded", architecture, training, tensors)


def _from_file(tensors: Tensors, path: Path, kind: str) -> dict[str, StoredTensor]:
    matrices = {key: each.shape for key, each in tensors.items() if len(each.shape) > 1 and key not in _TABLES}
    if not path.exists():
        wholes = {shape: (shape[0] + _SPARE_ROWS, *shape[1:]) for shape in matrices.values()}
        entries = [
            TensorEntry(str(shape), whole, (SeededTensor(str(shape), whole),), type=kind)
            for shape, whole in wholes.items()
        ]
        write = write_safetensors if kind in ("f16", "bf16") else write_gguf
        write(path, entries, {"general.architecture": "seeded"}, lambda entry: None)
    stored, firsts = open_file(path).tensors, {key: zlib.crc32(key.encode()) % _SPARE_ROWS for key in matrices}
    cut = {key: stored[str(shape)].rows(firsts[key], firsts[key] + shape[0]) for key, shape in matrices.items()}
    return {**tensors, **cut}
