"""The weights of one network in a diffusers folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from impasto.errors import ModelError
from impasto.families.common.key_names import Named
from impasto.tensors.files.readers import open_shards

_WEIGHTS = re.compile(
    r"(?P<stem>(?:diffusion_pytorch_|pytorch_)?model)(?P<variant>\.\w+)?(?:-[0-9]{5}-of-(?P<shards>[0-9]{5}))?"
    r"(?P<late>\.\w+)?(?P<suffix>\.safetensors|\.bin)"
)
_SUFFIXES = (".safetensors", ".bin")  # best first, as in diffusers
_VARIANTS = (".fp16", "", ".bf16", ".fp32")  # best first: float16 halves the download and the memory


def weight_files(names: Iterable[str]) -> list[str]:
    """The names, among one network's files, of the best format and variant that has all its shards."""
    sets = defaultdict(list)
    for name in sorted(names):
        if (match := _WEIGHTS.fullmatch(name)) and (variant := match["variant"] or match["late"] or "") in _VARIANTS:
            rank = _SUFFIXES.index(match["suffix"]), _VARIANTS.index(variant)
            sets[rank, int(match["shards"] or 1), match["stem"], bool(match["late"])].append(name)
    return next((files for (_, shards, *_), files in sorted(sets.items()) if len(files) == shards), [])


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    except OSError as error:
        raise ModelError(f"Cannot read {folder}: {error.strerror}.") from error


def folder_tensors(folder: Path) -> Named:
    names = file_names(folder)
    if chosen := weight_files(names):
        shards = open_shards([folder / name for name in chosen])
        return {key: tensor for shard in shards for key, tensor in shard.tensors.items()}
    if any("-of-" in name and name.endswith(_SUFFIXES) for name in names):
        raise ModelError(f"{folder} lacks some shards of its weights. Download the whole folder.")
    raise ModelError(f"{folder} has no .safetensors or .bin weights. Download the whole folder.")
