"""Profiles from model.json, the registry of NVIDIA's Stable-Diffusion-WebUI-TensorRT extension.

The file maps a compute capability ("cc89") to checkpoint names, and each of those to a list of engines. An engine's
config.profile gives the min, opt and max shape of each UNet input. Versions 0.1 and 0.2 share this layout.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from impasto.engines.profile import ROWS_PER_CHUNK, TOKENS_PER_CHUNK, Profile, Range
from impasto.engines.records import positive
from impasto.errors import EngineError, RequestError

MAX_REGISTRY_BYTES = 16 << 20  # an entry takes about 2 KB
_SCALE = 8
_ARCHITECTURES = {(4, 768): "sd15", (4, 1024): "sd21", (4, 2048): "sdxl"}  # by the latent's and the context's channels
_PLACES = ("models/Unet-trt/model.json", "Unet-trt/model.json", "model.json")
_WHERE = "The extension keeps it at models/Unet-trt/model.json in the WebUI's folder."


class ImportedProfile(NamedTuple):
    checkpoint: str  # the WebUI's name for it, which is not a path
    architecture: str | None  # judged by the inputs' widths; None if only the checkpoint can tell, as for inpainting
    profile: Profile


def import_registry(path: Path) -> list[ImportedProfile]:
    """Each checkpoint's distinct profiles, in the file's order. LoRA entries have none, and are passed over.

    `path` is the registry, or one of the WebUI's folders on the way to it.
    """
    path = next((path / tail for tail in _PLACES if os.path.isfile(path / tail)), path)  # noqa: PTH113 (a name may be too long)
    found: dict[ImportedProfile, None] = {}
    for checkpoints in _load(path).values():
        for checkpoint, entries in checkpoints.items():
            for number, entry in enumerate(entries, 1):
                place = f"{path}: engine {number} of {checkpoint!r}"
                try:
                    if entry["config"].get("lora") is not True:
                        found[ImportedProfile(checkpoint, *_convert(entry["config"]["profile"]))] = None
                except RequestError as error:
                    raise EngineError(f"{place} cannot be imported. {error}") from None
                except (AttributeError, LookupError, TypeError, ValueError):
                    raise EngineError(
                        f"{place} needs a config.profile with min, opt and max shapes, in whole numbers, for sample "
                        "and encoder_hidden_states. Correct or delete that entry in a copy of the file."
                    ) from None
    if not found:
        raise EngineError(f"{path} lists no UNet engines, so there is nothing to import. Build from a preset instead.")
    return list(found)


def _load(path: Path) -> dict[str, dict[str, list[Any]]]:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's fails on a name that is too long)
        raise EngineError(f"{path} holds no model.json. {_WHERE}")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REGISTRY_BYTES + 1)
    except OSError as error:
        raise EngineError(f"Cannot read {path} ({error.strerror}). {_WHERE}") from None
    if len(data) > MAX_REGISTRY_BYTES:
        raise EngineError(f"{path} is larger than the limit of {MAX_REGISTRY_BYTES >> 20} MiB for a registry. {_WHERE}")
    try:
        registry = json.loads(data)
    except json.JSONDecodeError as error:
        raise EngineError(f"{path} is not valid JSON: {error.msg}, at line {error.lineno}. {_WHERE}") from None
    except (ValueError, RecursionError):
        raise EngineError(f"{path} is not JSON text in UTF-8, or is nested too deeply. {_WHERE}") from None
    if not isinstance(registry, dict) or not all(
        isinstance(checkpoints, dict) and all(isinstance(entries, list) for entries in checkpoints.values())
        for checkpoints in registry.values()
    ):
        raise EngineError(f"{path} is not the TensorRT extension's registry of engines. {_WHERE}")
    return registry


def _convert(shapes: Any) -> tuple[str | None, Profile]:
    rows, channels, height, width = _axes(shapes["sample"])
    _, length, context_width = _axes(shapes["encoder_hidden_states"])
    profile = Profile(
        "",
        Range(*(cells * _SCALE for cells in width)),
        Range(*(cells * _SCALE for cells in height)),
        _batch(rows, length),
        Range(*(-(-tokens // ROWS_PER_CHUNK) * TOKENS_PER_CHUNK for tokens in length)),
    )
    return _ARCHITECTURES.get((channels.opt, context_width.opt)), profile


def _axes(corners: Any) -> list[Range]:
    return [Range(*map(positive, axis)) for axis in zip(*corners, strict=True)]


def _batch(rows: Range, length: Range) -> Range:
    """The batch sizes that the user asked the extension for.

    It stores two rows per image. But the WebUI sends a long prompt and a short negative in separate calls, so where
    prompts may pass one chunk it stores one row per image: for all of a static batch, otherwise for min, and for opt
    too if the opt prompt is long.
    """
    if length.max <= ROWS_PER_CHUNK:
        per_image = (2, 2, 2)
    elif rows.min == rows.max:
        per_image = (1, 1, 1)
    else:
        per_image = (1, 1 if length.opt > ROWS_PER_CHUNK else 2, 2)
    return Range(*(-(-count // each) for count, each in zip(rows, per_image, strict=True)))
