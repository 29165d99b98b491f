"""Which file a network's weights came from, for the record that a picture keeps."""

import re
from typing import NamedTuple

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.usual_folders import diffusers_folder_around
from impasto.tensors.files.tensor_file import FileTensor, TensorFile
from impasto.tensors.stored import Tensors

_FOLDER_WEIGHTS = re.compile(r"(diffusion_)?(pytorch_)?model([.-].*)?")  # such a file is known by its folder
_HUB_CACHE = re.compile(r"models--(.+)--(.+)")


class NamedFile(NamedTuple):
    name: str
    digest: str | None


def source_file(tensors: Tensors) -> TensorFile | None:
    return next((tensor.file for tensor in tensors.values() if isinstance(tensor, FileTensor)), None)


def is_in_folder(file: TensorFile) -> bool:
    """Whether the file holds the weights of a folder in diffusers' layout."""
    return bool(_FOLDER_WEIGHTS.fullmatch(file.path.stem)) and file.path.with_name("config.json").is_file()


def separate_part(checkpoint: Checkpoint, role: str) -> str | None:
    """The name of the file, folder or hub repository that one network came from, unless that is the checkpoint."""
    file = source_file(checkpoint.tensors[role])
    if file is None or file.path.is_relative_to(checkpoint.path):
        return None
    if not is_in_folder(file):
        return file.path.name
    if file.path in checkpoint.borrowed and file.path.parents[1] == diffusers_folder_around(checkpoint.path):
        return None  # it is found again in the same way
    repository = next(filter(None, map(_HUB_CACHE.fullmatch, file.path.parts)), None)
    return "/".join(repository.groups()) if repository else file.path.parent.name
