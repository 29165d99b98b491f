"""From what the user names to a Checkpoint or an Addon."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from impasto._files import Location, user_path
from impasto.checkpoints import detect, hub
from impasto.checkpoints.checkpoint import Addon, Checkpoint, Prediction
from impasto.checkpoints.tiny_vae import Half, read_tiny_vae
from impasto.checkpoints.upscaler import read_upscaler
from impasto.errors import ModelError, RequestError
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.validate import Network, naming
from impasto.families.sd import configs
from impasto.families.sd.controlnet import read_controlnet
from impasto.families.sd.folder import folder_tensors, read_folder, read_vae_folder
from impasto.families.sd.key_names import Named, under
from impasto.families.sd.single_file import read_file, read_vae_file
from impasto.models.config import Architecture, ControlNetConfig, TinyVaeConfig, UpscalerConfig, VaeConfig
from impasto.tensors.files.readers import open_file

DEMO_FOLDER = Path(__file__).resolve().parents[1] / "demo"
_DEMO_NOTE = (
    "This is the demo model, a toy that draws coloured shapes. For real pictures, name a model with -m: "
    "a checkpoint file, a diffusers folder or a Hugging Face id."
)


def open_checkpoint(
    model: Location | None, *, vae: Location | None = None, prediction: Prediction | None = None, need_vae: bool = True
) -> Checkpoint:
    """Open a file, a diffusers folder, a hub id or, for None, the demo model.

    `vae` and `prediction` replace the model's own. Without `need_vae`, a model that has none gets the standard VAE's
    config and no tensors.
    """
    if isinstance(prediction, str):
        prediction = cast(Prediction, prediction.lower())
    if prediction not in (None, "eps", "v"):
        raise RequestError(f"Unknown prediction {prediction!r}. Choose from: eps, v.")
    chosen_vae = None if vae is None else open_vae(vae)  # first, so that a slip here costs no download
    name, path = locate(model, "model" if chosen_vae is None else "model without vae")
    parts = read_folder(path, prediction) if path.is_dir() else read_file(open_file(path), prediction)
    decoder = chosen_vae or parts.open_vae()
    if decoder is None:
        if need_vae:
            example = "stabilityai/sdxl-vae" if parts.family == "sdxl" else "stabilityai/sd-vae-ft-mse"
            raise ModelError(f"{name} has no VAE. Pass one with --vae: a file, a folder or an id such as {example}.")
        decoder = Network(VaeConfig(), {})
    encoders = parts.text_encoders
    return Checkpoint(
        name=name,
        path=path,
        layout=parts.layout,
        architecture=Architecture(parts.family, parts.unet.config, decoder.config, tuple(e.config for e in encoders)),
        training=parts.training,
        unet=parts.unet.tensors,
        vae=decoder.tensors,
        text_encoders=tuple(encoder.tensors for encoder in encoders),
        notes=(*([_DEMO_NOTE] if model is None else []), *parts.notes),
    )


def open_vae(vae: Location) -> Network[VaeConfig]:
    _, path = locate(vae, "vae")
    if not path.is_dir():
        return read_vae_file(open_file(path))
    return read_vae_folder(path / "vae" if (path / "vae").is_dir() else path)


def open_controlnet(location: Location, architecture: Architecture | None) -> Addon[ControlNetConfig]:
    """One that fits `architecture`. With None, the config is only good for describing the file."""
    source = _addon_source(location, detect.CONTROLNET, "Use a full ControlNet for SD 1, SD 2 or SDXL.")
    with naming(source.label):
        network = read_controlnet(source.tensors, source.name, source.settings, architecture)
    return Addon(source.name, source.path, network.config, network.tensors)


def open_tiny_vae(location: Location, half: Half = "decoder") -> Addon[TinyVaeConfig]:
    source = _addon_source(location, detect.TINY_VAE, "Use madebyollin/taesd or, for SDXL, madebyollin/taesdxl.")
    if source.settings:
        configs.require_plain_tiny_vae(source.settings)
    with naming(source.label):
        return Addon(source.name, source.path, *read_tiny_vae(source.tensors, half))


def open_upscaler(location: Location) -> Addon[UpscalerConfig]:
    source = _addon_source(location, detect.UPSCALER, "Use an ESRGAN, Real-ESRGAN or compact (SRVGG) model.")
    with naming(source.label):
        network = read_upscaler(source.tensors)
    return Addon(source.name, source.path, network.config, network.tensors)


def locate(model: Location | None, want: hub.Want = "model") -> tuple[str, Path]:
    """A name for people, and the file or folder, which is downloaded if need be. What exists here always wins."""
    if model is None:
        return "demo", DEMO_FOLDER
    if not isinstance(model, str | os.PathLike):
        raise RequestError(f"A model is named by its path or hub id, not by {type(model).__name__}.")
    if not (given := os.fspath(model)):
        raise ModelError("The model's name is empty. Name a checkpoint file, a diffusers folder or a hub id.")
    try:
        # Links are not resolved: in the hub's cache they lead to files that are named by their hash.
        path = user_path(given).absolute()
        if path.name == "model_index.json" and path.is_file():
            path = path.parent
        if path.is_dir():
            return path.resolve().name if path.name == ".." else path.name, path
        if path.is_file():
            return path.stem, path
        is_hub_id = isinstance(model, str) and hub.is_hub_id(model)
    except OSError as error:
        raise ModelError(f"Cannot read {given[:300]}: {error.strerror}.") from error
    if is_hub_id:
        return given, hub.fetch(given, want)
    if given.lower().startswith(("http://", "https://")):
        raise ModelError(
            f"{given[:300]} is a web address. Download the file and name that, "
            "or name a diffusers repository on Hugging Face as owner/name."
        )
    raise ModelError(f"There is no file or folder {given[:300]}. {_suggestion(path, want)}")


@dataclass(frozen=True)
class _Source:
    name: str
    path: Path
    label: str  # for errors
    tensors: Named
    settings: JsonConfig | None


def _addon_source(location: Location, wanted: detect.Kind, advice: str) -> _Source:
    name, path = locate(location, "add-on")
    if not path.is_dir():
        source = _Source(name, path, path.name, open_file(path).tensors, None)
    elif (path / "model_index.json").is_file():
        raise ModelError(f"{path} is a whole model, not {wanted.phrase}. {advice}")
    else:
        source = _Source(name, path, str(path), folder_tensors(path), JsonConfig(path / "config.json", optional=True))
    kind = detect.kind_of_names(source.tensors)
    if kind is detect.CHECKPOINT and wanted is detect.CONTROLNET and under(source.tensors, "control_model."):
        return source  # the first ControlNets came with a copy of SD 1.5
    if kind is not wanted:
        raise ModelError(f"{source.label} is {kind.phrase}. {advice}")
    return source


def _suggestion(path: Path, want: hub.Want) -> str:
    from difflib import get_close_matches

    try:
        names = [entry.name for entry in path.parent.iterdir()]
    except (OSError, ValueError):
        names = []
    close = get_close_matches(f"{path.name}.safetensors", names, 1, 1) or get_close_matches(path.name, names, 1, 0.85)
    file = "file" if want == "add-on" else "checkpoint file"
    return f"Did you mean {close[0]}?" if close else f"Name a {file}, a diffusers folder or a hub id."
