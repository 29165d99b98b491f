"""Picks the reader for a file by its first bytes, since files get renamed."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from impasto.tensors.files import torch_legacy
from impasto.tensors.files.declarations import attach_scales
from impasto.tensors.files.gguf import GgufFile
from impasto.tensors.files.safetensors import SafetensorsFile
from impasto.tensors.files.tensor_file import TensorFile
from impasto.tensors.files.torch_zip import TorchZipFile

SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".gguf")  # by which checkpoints are found in a folder

_READERS: dict[bytes, type[TensorFile]] = {
    b"PK\x03\x04": TorchZipFile,
    torch_legacy.SIGNATURE: torch_legacy.TorchLegacyFile,
    b"GGUF": GgufFile,
}


def open_file(path: Path) -> TensorFile:
    """Open a file by its signature. Safetensors has none, so its reader gets the rest and says what is wrong.

    Its `tensors` are plain named weights: scales and markers have become part of the weights that they belong to.
    """
    return open_shards([path])[0]


def open_shards(paths: Sequence[Path]) -> list[TensorFile]:
    """Open the files of one network together, since a weight's scale may lie in another of them."""
    attach_scales(files := [_reader(path)(path) for path in paths])
    return files


def _reader(path: Path) -> type[TensorFile]:
    start = b""
    with suppress(OSError), path.open("rb") as stream:
        start = stream.read(max(map(len, _READERS)))
    return next((reader for signature, reader in _READERS.items() if start.startswith(signature)), SafetensorsFile)
