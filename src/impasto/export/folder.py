"""A checkpoint as a folder of ONNX models. None takes its place until all are written."""

import os
import shutil
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from impasto._files import Location, stamp
from impasto._staging import publish, staging_folder
from impasto._units import format_need, format_room
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.errors import RequestError
from impasto.export import networks
from impasto.export.onnx_graph import DTYPES, OnnxGraph
from impasto.export.writing import data_path, weights_bytes, write_model
from impasto.families.base import DENOISER, VAE, text_role
from impasto.families.sd.architecture import require_unet
from impasto.graph.values import Precision
from impasto.tensors.stored import Tensors

NETWORKS = ("unet", "vae", "text")
# A model's first fields are its IR version, in two bytes, and its producer.
_SIGNATURE: bytes = onnx.ModelProto(producer_name="impasto").SerializeToString()


class OnnxModel(NamedTuple):
    draft: OnnxGraph
    tensors: Tensors
    precision: Precision


def parts_of(
    checkpoint: Checkpoint, chosen: Collection[str], precision: str, *, control: bool = False, clip_skip: int = 1
) -> list[OnnxModel]:
    if unknown := set(chosen) - set(NETWORKS):
        raise RequestError(f"Unknown network {min(unknown)!r}. Choose from: {', '.join(NETWORKS)}.")
    if precision not in DTYPES:
        raise RequestError(f"ONNX models cannot be written in {precision!r}. Choose from: {', '.join(DTYPES)}.")
    if control and "unet" not in chosen:
        raise RequestError("--control-inputs is for the UNet, which --network leaves out. Add --network unet.")
    parts = list(_parts(checkpoint, chosen, next(p for p in DTYPES if p == precision), control, clip_skip))
    for part in parts:
        part.draft.metadata = {key: str(value) for key, value in facts_of(checkpoint).items()}
    return parts


def facts_of(checkpoint: Checkpoint) -> dict[str, str | float]:
    """What a program that runs the models has to know, and cannot see in them."""
    return {"prediction": checkpoint.training.prediction, "latent_scale": checkpoint.training.latent_scale}


def _parts(
    checkpoint: Checkpoint, chosen: Collection[str], precision: Precision, control: bool, clip_skip: int
) -> Iterator[OnnxModel]:
    architecture, tensors = require_unet(checkpoint.architecture, "Export to ONNX"), checkpoint.tensors
    if not 1 <= clip_skip <= (most := architecture.max_clip_skip):
        raise RequestError(f"--clip-skip is {clip_skip}; this model takes 1 to {most}.")
    if "unet" in chosen:
        yield OnnxModel(networks.unet_model(architecture, precision, control=control), tensors[DENOISER], precision)
    if "vae" in chosen:
        safe: Precision = "f32" if precision == "f16" and VAE in architecture.overflows_f16 else precision
        for half in (networks.decoder_model, networks.encoder_model):
            yield OnnxModel(half(architecture.vae, safe), tensors[VAE], safe)
    if "text" in chosen:
        for index, encoder in enumerate(architecture.encoders(architecture.clip_skip(clip_skip)[0])):
            name, own = "text_encoder" + f"_{index + 1}" * (index > 0), tensors[text_role(index)]
            draft = networks.text_model(
                name, encoder.config, precision, own, layers=encoder.layers, normed=encoder.normed
            )
            yield OnnxModel(draft, own, precision)


def write_folder(folder: Path, parts: list[OnnxModel], progress: Callable[[str, int, int], None]) -> list[list[Path]]:
    """Each part's files: the model, then its data if that is apart. Only Impasto's own exports are replaced."""
    paths = [folder / f"{part.draft.name}.onnx" for part in parts]
    if folder.exists() and not folder.is_dir():
        raise RequestError(f"{folder} is a file. Name a folder with -o.")
    earlier = {path: _earlier_export(path) for path in paths}
    folder.mkdir(parents=True, exist_ok=True)
    with staging_folder(folder) as staging:  # first, as it frees the room that a killed export took
        _require_room(folder, sum(weights_bytes(part.draft) for part in parts))
        for part, path in zip(parts, paths, strict=True):
            write_model(staging / path.name, part.draft, part.tensors, partial(progress, path.name))
        for path in paths:
            if stamp(path) not in (None, earlier[path]):
                raise _overtaken(path)
        try:
            return [_publish_model(staging / path.name, path, overwrite=earlier[path] is not None) for path in paths]
        except FileExistsError as error:
            raise _overtaken(error.filename) from None


def _earlier_export(path: Path) -> Hashable:
    """The stamp of the export that this one replaces, or None if the name is free. Other files are refused."""
    if (found := stamp(path)) is not None and _is_ours(path):
        return found
    if taken := next(filter(os.path.lexists, (path, data_path(path))), None):
        raise RequestError(f"{taken} exists, and Impasto did not write it. Move it, or name another folder with -o.")
    return None


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2 + len(_SIGNATURE))[2:] == _SIGNATURE


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise RequestError(
            f"The models take {format_need(needed)}, and {folder} has {format_room(free)} free. "
            "Make room, or name another folder with -o."
        )


def _overtaken(path: Location) -> RequestError:
    return RequestError(f"Something else wrote {path} during the export, and it is kept. Name another folder with -o.")


def _publish_model(staged: Path, path: Path, *, overwrite: bool) -> list[Path]:
    if not data_path(staged).exists():
        publish(staged, path, overwrite=overwrite)
        if overwrite:
            data_path(path).unlink(missing_ok=True)
        return [path]
    if overwrite:
        path.unlink(missing_ok=True)  # first, so that a kill cannot leave the old model with the new data
    publish(data_path(staged), data_path(path), overwrite=overwrite)
    publish(staged, path, overwrite=False)
    return [path, data_path(path)]
