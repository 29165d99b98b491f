"""From what the user names to a Checkpoint or an Addon."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from impasto._files import Location, user_path
from impasto.checkpoints import detect, hub
from impasto.checkpoints.checkpoint import Addon, Checkpoint
from impasto.checkpoints.model_folder import NO_FOLDER, ModelFolder
from impasto.checkpoints.parts import PartSearch
from impasto.checkpoints.sidecars import choose_vae
from impasto.checkpoints.tiny_vae import Half, read_tiny_vae
from impasto.checkpoints.upscaler import read_upscaler
from impasto.errors import ModelError, RequestError
from impasto.families.base import VAE, Architecture, ModelParts
from impasto.families.common.clip_vision import read_clip_vision
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named, under
from impasto.families.common.text_encoders import Design, encoder_designs
from impasto.families.common.vae import read_vae_file, read_vae_folder, require_plain_tiny_vae
from impasto.families.common.validate import Network, naming
from impasto.families.flux.controlnet import read_flux_controlnet
from impasto.families.parts import MissingPartError, Reading
from impasto.families.registry import family_of_file, family_of_folder
from impasto.families.sd.architecture import require_unet
from impasto.families.sd.controlnet import read_control_lora, read_controlnet
from impasto.families.sd.ip_adapter import read_ip_adapter
from impasto.families.sd.t2i_adapter import read_t2i_adapter
from impasto.families.training import Prediction
from impasto.models.config import ClipVisionConfig, TinyVaeConfig, UpscalerConfig, VaeConfig
from impasto.models.ip_adapter import IPAdapterConfig
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.tensor_file import TensorFile

DEMO_FOLDER = Path(__file__).resolve().parents[1] / "demo"
_DEMO_NOTE = (
    "This is the demo model, a toy that draws coloured shapes. For real pictures, name a model with -m: "
    "a checkpoint file, a diffusers folder or a Hugging Face id."
)


def open_checkpoint(
    model: Location | None,
    *,
    vae: Location | None = None,
    text_encoders: Sequence[Location] = (),
    prediction: Prediction | None = None,
    variant: str | None = None,
    models: ModelFolder = NO_FOLDER,
    need_vae: bool = True,
    need_text: bool = True,
) -> Checkpoint:
    """Open a file, a diffusers folder, a hub id or, for None, the demo model.

    The parts, `prediction` and `variant` replace the model's own. Parts that it lacks are looked for in `models`, or
    around it. One that is not needed and not there gets the published config and no tensors.
    """
    if not isinstance(variant, str | None):
        raise RequestError(f"The variant must be text, not {type(variant).__name__}.")
    if isinstance(prediction, str):
        prediction = cast(Prediction, prediction.lower())
    if prediction not in (None, *get_args(Prediction)):
        raise RequestError(f"Unknown prediction {prediction!r}. Choose from: eps, v, x0, flow.")
    vae, vae_notes = choose_vae(model, vae)
    chosen_vae = None if vae is None else open_vae(vae)  # first, so that a slip here costs no download
    encoders = [locate(each, "add-on")[1] for each in text_encoders]
    replaced = {design for each in encoders for design in encoder_designs(each)}
    name, path = locate(model, "model" if chosen_vae is None else "model without vae", replaced)
    own = path if path.is_dir() else open_file(path)
    search = PartSearch(own, encoders, models, ["VAE"] * need_vae + ["text encoder"] * need_text)
    parts = _read_parts(own, Reading(search, prediction, variant))
    search.require_all_taken()
    if variant is not None and parts.training.variant is None:
        raise RequestError(f"{parts.architecture.title} has no variants to choose from. Drop --variant.")
    decoder, faults = (chosen_vae, []) if chosen_vae else _own_vae(name, parts, needed=need_vae)
    if decoder and (misfit := parts.architecture.vae_misfit(decoder.config, parts.training)):
        source = path.name if vae is None else Path(vae).name
        raise ModelError(f"{source}: the VAE {misfit}. Pass the model's own with --vae: {parts.usual_vae}.")
    return Checkpoint(
        name=name,
        path=path,
        layout=parts.layout,
        architecture=replace(parts.architecture, vae=decoder.config) if decoder else parts.architecture,
        training=parts.training,
        tensors={**parts.tensors, VAE: decoder.tensors if decoder else {}},
        notes=(*([_DEMO_NOTE] if model is None else []), *parts.notes, *search.notes, *vae_notes, *faults),
        given_prediction=prediction,
        part_notes=tuple(search.notes),
        borrowed=tuple(search.borrowed),
        spare=parts.spare,
    )


def _own_vae(name: str, parts: ModelParts, *, needed: bool) -> tuple[Network[VaeConfig] | None, list[str]]:
    """The model's VAE, and notes. One that is damaged stops only the commands that an absent one would."""
    try:
        vae = parts.open_vae()
    except MissingPartError:
        raise
    except ModelError as error:
        if needed:
            raise ModelError(f"{error} Or pass another VAE with --vae.") from error
        return None, [f"Its VAE cannot be used. {error}"]
    if vae is None and needed:
        raise ModelError(
            f"{name} has no VAE. Pass one with --vae: a file, a folder or an id such as {parts.usual_vae}."
        )
    return vae, []


def _read_parts(own: TensorFile | Path, reading: Reading) -> ModelParts:
    if isinstance(own, Path):
        if family := family_of_folder(own):
            return family.read_folder(own, reading)
        raise ModelError(f"{own} {detect.what_folder_is(own)}")
    if family := family_of_file(own.tensors):
        return family.read_file(own, reading)
    kind = detect.kind_of(own)
    raise ModelError(f"{own.path.name} is {kind.phrase}. {kind.advice}")


def open_vae(vae: Location) -> Network[VaeConfig]:
    """A VAE's file or folder, or the VAE inside a checkpoint."""
    _, path = locate(vae, "vae")
    if path.is_dir():
        return read_vae_folder(path / "vae" if (path / "vae").is_dir() else path)
    kind = detect.kind_of(file := open_file(path))
    if kind in (detect.LONE_VAE, detect.CHECKPOINT) and (network := read_vae_file(file)):
        return network
    what = "a checkpoint without a VAE" if kind is detect.CHECKPOINT else kind.phrase
    raise ModelError(f"{path.name} is {what}. --vae takes a VAE, or a checkpoint that holds one.")


def open_controlnet(location: Location, architecture: Architecture | None) -> Addon[Any]:
    """A ControlNet, a Control-LoRA or a T2I-Adapter that fits `architecture`; the config's type tells which.

    With None it has to be a UNet's ControlNet, and the config is only good for describing the file.
    """
    others = (detect.FLUX_CONTROLNET, detect.CONTROL_LORA, detect.T2I_ADAPTER) if architecture else ()
    source = _addon_source(location, detect.CONTROLNET, "Use a ControlNet for SD 1, SD 2, SDXL or FLUX.1.", others)
    network: Network[Any]
    with naming(source.label):
        if architecture is None:
            network = read_controlnet(source.tensors, source.settings, None)
        elif source.kind is detect.FLUX_CONTROLNET:
            network = read_flux_controlnet(source.tensors, architecture)
        elif source.kind is detect.CONTROL_LORA:
            network = read_control_lora(source.tensors, require_unet(architecture, "A Control-LoRA"))
        elif source.kind is detect.T2I_ADAPTER:
            network = read_t2i_adapter(source.tensors, require_unet(architecture, "A T2I-Adapter"))
        else:
            network = read_controlnet(source.tensors, source.settings, require_unet(architecture, "This ControlNet"))
    return Addon(source.name, source.path, network.config, network.tensors, source.kind is detect.CONTROL_LORA)


def is_control_network(location: Location) -> bool:
    """Whether a control is a network of its own, and not a LoRA or a whole model that reads a picture's latent."""
    try:
        _addon_source(
            location, detect.FLUX_CONTROLNET, "", (detect.CONTROLNET, detect.CONTROL_LORA, detect.T2I_ADAPTER)
        )
    except ModelError:
        return False
    return True


def open_ip_adapter(location: Location, architecture: Architecture) -> Addon[IPAdapterConfig]:
    fitted = require_unet(architecture, "IP-Adapter")
    source = _addon_source(location, detect.IP_ADAPTER, "Use an IP-Adapter for SD 1 or SDXL.")
    with naming(source.label):
        network = read_ip_adapter(source.tensors, fitted)
    return Addon(source.name, source.path, network.config, network.tensors)


def open_image_encoder(location: Location) -> Addon[ClipVisionConfig]:
    advice = "Use CLIP's ViT-H or ViT-bigG, such as the folder image_encoder of h94/IP-Adapter."
    source = _addon_source(location, detect.IMAGE_ENCODER, advice, (detect.TEXT_ENCODER,))  # a whole CLIP has both
    with naming(source.label):
        network = read_clip_vision(source.tensors, source.settings)
    return Addon(source.name, source.path, network.config, network.tensors)


def open_tiny_vae(location: Location, half: Half = "decoder") -> Addon[TinyVaeConfig]:
    source = _addon_source(location, detect.TINY_VAE, "Use madebyollin/taesd, taesdxl, taef1 or taef2.")
    if source.settings:
        require_plain_tiny_vae(source.settings)
    with naming(source.label):
        return Addon(source.name, source.path, *read_tiny_vae(source.tensors, half))


def open_upscaler(location: Location) -> Addon[UpscalerConfig]:
    source = _addon_source(location, detect.UPSCALER, "Use an ESRGAN, Real-ESRGAN or compact (SRVGG) model.")
    with naming(source.label):
        network = read_upscaler(source.tensors)
    return Addon(source.name, source.path, network.config, network.tensors)


def locate(model: Location | None, want: hub.Want = "model", without: Collection[Design] = ()) -> tuple[str, Path]:
    """A name for people, and the file or folder, which is downloaded if need be. What exists here always wins.

    Text encoders of the designs `without` are not downloaded.
    """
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
        return given, hub.fetch(given, want, without)
    if given.lower().startswith(("http://", "https://")):
        raise ModelError(
            f"{given[:300]} is a web address. Download the file and name that, "
            "or name a diffusers repository on Hugging Face as owner/name."
        )
    raise ModelError(f"There is no file or folder {given[:300]}. {_suggestion(path, want)}")


@dataclass(frozen=True)
class _AddonSource:
    name: str
    path: Path
    label: str  # for errors
    tensors: Named
    settings: JsonConfig | None
    kind: detect.Kind


def _addon_source(
    location: Location, wanted: detect.Kind, advice: str, others: Collection[detect.Kind] = ()
) -> _AddonSource:
    """The file has to be of the `wanted` kind, or of one of the `others`."""
    name, path = locate(location, "add-on")
    tensors: Named
    if not path.is_dir():
        label, tensors, settings = path.name, open_file(path).tensors, None
    elif (path / "model_index.json").is_file():
        raise ModelError(f"{path} is a whole model, not {wanted.phrase}. {advice}")
    else:
        label, tensors, settings = str(path), folder_tensors(path), JsonConfig(path / "config.json", optional=True)
    kind = detect.kind_of_names(tensors)
    if kind is detect.CHECKPOINT and wanted is detect.CONTROLNET and under(tensors, "control_model."):
        kind = wanted  # the first ControlNets came with a copy of SD 1.5
    if kind not in (wanted, *others):
        raise ModelError(f"{label} is {kind.phrase}. {advice}")
    return _AddonSource(name, path, label, tensors, settings, kind)


def _suggestion(path: Path, want: hub.Want) -> str:
    from difflib import get_close_matches

    try:
        names = [entry.name for entry in path.parent.iterdir()]
    except (OSError, ValueError):
        names = []
    close = get_close_matches(f"{path.name}.safetensors", names, 1, 1) or get_close_matches(path.name, names, 1, 0.85)
    file = "file" if want == "add-on" else "checkpoint file"
    return f"Did you mean {close[0]}?" if close else f"Name a {file}, a diffusers folder or a hub id."
