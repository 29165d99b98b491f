"""Reads a LoRA file's header and its alphas, whatever model it is for. The factors stay in the file."""

import io
import json
import math
import re
import struct
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from impasto.checkpoints.detect import kind_of
from impasto.checkpoints.lora.forms import MAX_RANK, LayerChange, MisfitError, changes
from impasto.checkpoints.lora.keys import UNET, locate, split_key
from impasto.errors import ModelError
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.storage_types import ITEM_BYTES
from impasto.tensors.files.tensor_file import FileTensor, TensorFile

_FILES_KEPT = 64
_MAX_KEY_LENGTH = 1000
_MAX_CONFIG_BYTES = 1 << 22
_BUNDLED = re.compile(r"bundle_emb\.(.+)\.(string_to_param\.\*|emb_params|clip_[lg])")
_NUMBER_ROLES = ("alpha", "scale")
_NUMBER_CODES = {"F64": "<d", "F32": "<f", "F16": "<e", "I64": "<q", "I32": "<i", "I16": "<h", "I8": "<b", "U8": "<B"}
_OTHER_METHODS = {
    "an OFT or BOFT": r"\.b?oft_",
    "a GLoRA": r"\.a1\.weight",
    "an (IA)3": r"\.on_input|\.ia3_l",
    "a ControlNet": r"\nlora_controlnet\n",
}


class Layer(NamedTuple):
    module: str  # as the file spells it
    network: str
    name: str  # flattened
    changes: tuple[LayerChange, ...]
    numbers: tuple[FileTensor, ...]  # its alpha


@dataclass(frozen=True, eq=False)
class Lora:
    file: TensorFile
    layers: tuple[Layer, ...]
    embeddings: Mapping[str, Mapping[str, FileTensor]]  # those that came bundled, by name, each as in a file of its own


def open_lora(path: Path) -> Lora:
    """A file's LoRA. It is the same object until the file changes, so that its patches compare equal."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read the LoRA {path}: {getattr(error, 'strerror', error)}.") from error
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Name the LoRA's .safetensors file.")
    return _opened(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(_FILES_KEPT)
def _opened(path: Path, stamp: Hashable) -> Lora:
    file = open_file(path)
    modules: dict[str, dict[str, FileTensor]] = {}
    embeddings: dict[str, dict[str, FileTensor]] = {}
    for key, tensor in file.tensors.items():
        if len(key) > _MAX_KEY_LENGTH:
            continue
        if bundled := _BUNDLED.fullmatch(key):
            embeddings.setdefault(bundled[1], {})[bundled[2]] = tensor
        elif parts := split_key(key):
            if not tensor.is_readable and parts[1] not in _NUMBER_ROLES:
                raise ModelError(
                    f"{path.name} stores {key[:100]!a} as {tensor.stored[:20]!a}, which is not supported. "
                    "Use a float16 file."
                )
            modules.setdefault(parts[0], {})[parts[1]] = tensor
    config = _peft_config(file)
    with file.opened() as stream:  # once, for there may be a thousand alphas
        layers = [_layer(module, roles, config, stream) for module, roles in modules.items()]
    if not any(change.addition for layer in layers for change in layer.changes):  # a checkpoint has whole gains too
        raise ModelError(f"{path.name} is {_what_it_is(file)}. Use a LoRA, LoCon, LoHa, LoKr or DoRA file.")
    return Lora(file, tuple(layer for layer in layers if layer.changes), embeddings)


def _layer(module: str, roles: dict[str, FileTensor], config: Mapping[str, Any], stream: io.FileIO) -> Layer:
    network, name = locate(module)
    stored = {role: roles[role] for role in _NUMBER_ROLES if role in roles}
    try:
        numbers = {role: _number(tensor, stream) for role, tensor in stored.items()}
        if config:
            numbers = _configured(config, network, module) | numbers
        return Layer(module, network, name, tuple(changes(roles, partial(_scale, numbers))), tuple(stored.values()))
    except MisfitError:
        raise ModelError(
            f"{next(iter(roles.values())).file.path.name} is damaged: the shapes or the alpha of {module[:100]!a} "
            f"make no sense, or its rank is over {MAX_RANK}. Download it again."
        ) from None


def _scale(numbers: Mapping[str, float], rank: int | None) -> float:
    if "scale" in numbers:
        return numbers["scale"]
    if rank is None or "alpha" not in numbers:
        return 1.0
    return numbers["alpha"] / (math.sqrt(rank) if numbers.get("use_rslora") else rank)


def _number(tensor: FileTensor, stream: io.FileIO) -> float:
    if tensor.size != 1 or not (tensor.is_readable or tensor.stored in _NUMBER_CODES):
        raise MisfitError
    if tensor.stored in _NUMBER_CODES or tensor.stored == "BF16":
        size = ITEM_BYTES[tensor.stored]
        stream.seek(tensor.offset + tensor.first * size)
        code = _NUMBER_CODES.get(tensor.stored, "<f")  # bfloat16 is the upper half of a float32
        (number,) = struct.unpack(code, stream.read(size).rjust(struct.calcsize(code), b"\0"))
    else:
        number = tensor.read().item()
    return _finite(number)


def _finite(number: object) -> float:
    if not isinstance(number, int | float) or not abs(number) < 1e30:
        raise MisfitError
    return float(number)


def _peft_config(file: TensorFile) -> Mapping[str, Any]:
    """PEFT keeps alphas out of the tensors: diffusers puts them in the metadata, and PEFT itself in a file beside."""
    text: str | bytes | None = file.metadata.get("lora_adapter_metadata")
    source = file.path.name
    if text is None and file.path.stem == "adapter_model":
        beside = file.path.with_name("adapter_config.json")
        with suppress(OSError):
            if beside.is_file():
                with beside.open("rb") as stream:
                    text, source = stream.read(_MAX_CONFIG_BYTES), str(beside)
    if text is None:
        return {}
    with suppress(ValueError, RecursionError, MisfitError):
        if isinstance(config := json.loads(text), dict):  # from bytes, a BOM or UTF-16 is understood
            return {key: _setting(key.rpartition(".")[2], value) for key, value in config.items()}
    raise ModelError(f"{source} is damaged: PEFT's settings must be JSON, with numbers for alphas. Download it again.")


def _setting(name: str, value: object) -> object:
    if name in ("lora_alpha", "alpha") and value is not None:
        return _finite(value)
    if name != "alpha_pattern":
        return value
    # PEFT takes the first that matches, as a regular expression. One from a file could run for ever, so it is text.
    patterns = enumerate(value.items() if isinstance(value, dict) else ())
    return {key.strip("^$").replace("\\.", "."): (place, _finite(alpha)) for place, (key, alpha) in patterns}


def _configured(config: Mapping[str, Any], network: str, module: str) -> dict[str, float]:
    def setting(name: str) -> Any:
        keys = (f"{network}.{name}", *[f"transformer.{name}"] * (network == UNET), name)
        return next((config[key] for key in keys if key in config), None)

    alpha = setting("lora_alpha") or setting("alpha")
    if patterns := setting("alpha_pattern"):
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        _, alpha = min((patterns[ending] for ending in endings if ending in patterns), default=(0, alpha))
    return {} if alpha is None else {"alpha": alpha, "use_rslora": bool(setting("use_rslora"))}


def _what_it_is(file: TensorFile) -> str:
    names = "\n" + "\n".join(file.tensors) + "\n"
    for method, pattern in _OTHER_METHODS.items():
        if re.search(pattern, names):
            return f"{method} adapter, which is not supported"
    kind = kind_of(file)
    return "a LoRA without one complete layer" if kind.name == "lora" else f"{kind.phrase}, not a LoRA"
