"""What `impasto inspect` says about a file or folder."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from impasto._files import Location
from impasto._shell import command_line
from impasto.checkpoints import detect
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import (
    locate,
    open_controlnet,
    open_image_encoder,
    open_ip_adapter,
    open_tiny_vae,
    open_upscaler,
    open_vae,
)
from impasto.checkpoints.lora.file import open_lora
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.tiny_vae import halves_in
from impasto.errors import ModelError, RequestError
from impasto.families.base import VAE
from impasto.families.common.folders import file_names, folder_tensors, weight_files
from impasto.families.common.key_names import Named
from impasto.families.common.text_encoders import find_text_encoders
from impasto.families.common.validate import naming
from impasto.families.registry import family_of_folder, published
from impasto.families.sd.controlnet import controlnet_family
from impasto.families.sd.ip_adapter import ip_adapter_family
from impasto.models.config import VaeConfig
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.model import NO_CHOICES, ModelChoices
from impasto.pipeline.png_text.recipe import Recipe
from impasto.tensors.files.declarations import QuantisationError
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.tensor_file import FileTensor, TensorFile
from impasto.tensors.stored import StoredTensor

_UNKNOWNS = dict.fromkeys(
    ("family", "design", "prediction", "zero_terminal_snr", "native_size", "distillation", "variant")
)


def describe(model: Location | None, choices: ModelChoices = NO_CHOICES) -> dict[str, Any]:
    """The description as JSON, always with the same keys.

    A sound file that cannot be the model has the reason among its notes.
    """
    model = ModelFolder.open(choices.models).locate("checkpoint", model)
    name, path = locate(model, "anything")
    if path.is_dir() and (family_of_folder(path) or not weight_files(file_names(path))):
        return _checkpoint(choices.open(model))
    try:
        tensors, refusal = folder_tensors(path) if path.is_dir() else open_file(path).tensors, None
    except QuantisationError as error:
        tensors, refusal = error.tensors, error
    except ModelError:
        if picture := _picture(name, path):
            return picture
        raise
    kind = detect.kind_of_names(tensors)
    notes = [f"{name if path.is_dir() else path.name} is {kind.phrase}. {kind.advice}"]
    try:
        if refusal:
            raise refusal
        if kind is detect.CHECKPOINT:
            return _checkpoint(choices.open(model))
        design = _design(kind, path, tensors)
    except ModelError as error:
        design, notes = {}, [str(error)]
    layout = "diffusers folder" if path.is_dir() else "single file"
    head = {"name": name, "path": str(path), "kind": kind.name, "usable": False, "layout": layout}
    return {**head, **_UNKNOWNS, **design, **_contents({kind.name: tensors.values()}), "notes": notes}


def _picture(name: str, path: Path) -> dict[str, Any] | None:
    """A picture, with its recorded settings as its metadata. None if the file is no picture."""
    try:
        picture = read_picture(path, "picture")
    except RequestError:
        return None
    try:
        recipe = Recipe.of(picture, name)
    except RequestError:
        settings, advice = (
            {},
            "It records no settings. To start from its pixels, pass it to `impasto generate` with -i.",
        )
    else:
        settings = {"Prompt": recipe.prompt, "Negative prompt": recipe.negative_prompt, **recipe.fields}
        advice = f"`{command_line(['impasto', 'generate', '--from', str(path)])}` repeats it, with its model as -m."
    head = {"name": name, "path": str(path), "kind": "picture", "usable": False, "layout": "single file"}
    found = {
        "design": f"{picture.width}x{picture.height}",
        "metadata": settings,
        "notes": [f"{path.name} is a picture. {advice}"],
    }
    return {**head, **_UNKNOWNS, **_contents({}), **found}


def _design(kind: detect.Kind, path: Path, tensors: Named) -> dict[str, Any]:
    """Opens what is not a checkpoint as a job would, so that what is wrong with it shows."""
    if kind is detect.CONTROLNET:
        family = controlnet_family(open_controlnet(path, None).config)
        return {"family": family and family.family}
    if kind is detect.IP_ADAPTER:
        fitting = ip_adapter_family(tensors)
        return {"family": fitting.family, "design": open_ip_adapter(path, fitting).config.design} if fitting else {}
    if kind is detect.IMAGE_ENCODER:
        vision = open_image_encoder(path).config
        return {"design": f"{vision.layers} layers of width {vision.width}"}
    if kind is detect.TINY_VAE:
        for half in halves_in(tensors):
            open_tiny_vae(path, half)
        return {"design": " and ".join(halves_in(tensors))}
    if kind is detect.UPSCALER:
        config = open_upscaler(path).config
        return {"design": f"{config.scale}x {'ESRGAN' if config.growth else 'compact'}, {config.blocks} blocks"}
    if kind is detect.LORA and path.is_file():
        counts = Counter(layer.network for layer in open_lora(path).layers)
        return {"design": "changes layers: " + ", ".join(f"{count} in {name}" for name, count in counts.most_common())}
    if kind is detect.EMBEDDING:
        shapes = [(1, *t.shape)[-2:] for t in tensors.values() if t.is_readable and len(t.shape) in (1, 2)]
        return {"design": " and ".join(f"{rows} x {width}" for rows, width in shapes[:2]) or None}
    if kind is detect.LONE_VAE:
        return {"design": _vae_design(open_vae(path).config)}
    if kind is detect.TEXT_ENCODER:
        with naming(path.name):
            found = find_text_encoders(tensors)
        return {"design": " and ".join(f"{k}, {c.layers} layers of width {c.width}" for k, c, _ in found) or None}
    return {}


def _vae_design(config: VaeConfig) -> str:
    fitting = (each.title for each, training in published().values() if not each.vae_misfit(config, training))
    users = ", ".join(dict.fromkeys(fitting))
    return f"{config.latent_channels} latent channels" + f", with the shapes for {users}" * bool(users)


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    training, architecture = checkpoint.training, checkpoint.architecture
    networks = {name: checkpoint.used_tensors(role) for role, name in architecture.folder_names.items()}
    held = {name: tensors.values() for name, tensors in networks.items() if tensors}
    no_vae = not checkpoint.tensors[VAE] and not architecture.comes_in_parts
    return {
        "name": checkpoint.name,
        "path": str(checkpoint.path),
        "kind": detect.CHECKPOINT.name,
        "usable": True,
        "layout": checkpoint.layout,
        "family": architecture.family,
        "design": "refiner" if architecture.is_refiner else "inpainting" if architecture.is_inpainting else None,
        "prediction": training.prediction,
        "zero_terminal_snr": training.zero_terminal_snr,
        "native_size": training.native_size,
        "distillation": training.distillation,
        "variant": training.variant,
        **_contents(held, training.markers, checkpoint.borrowed),
        "missing": [name for name in networks if name not in held],
        "notes": [
            *checkpoint.notes,
            *["There is no VAE to use: pass one with --vae."] * no_vae,
        ],
    }


def _contents(
    networks: Mapping[str, Iterable[StoredTensor]], markers: Iterable[str] = (), borrowed: Collection[Path] = ()
) -> dict[str, Any]:
    used: dict[TensorFile, set[str]] = {}
    summaries = {}
    for name, tensors in networks.items():
        types: Counter[str] = Counter()
        for tensor in tensors:
            assert isinstance(tensor, FileTensor)
            types[tensor.stored] += tensor.size
            used.setdefault(tensor.file, set()).add(tensor.key)
        summaries[name] = {"parameters": types.total(), "types": dict(types.most_common())}
    used = {file: keys for file, keys in used.items() if file.path not in borrowed}
    return {
        "networks": summaries,
        "missing": [],
        "ignored": sorted(key for file, keys in used.items() for key in file.tensors.keys() - {*keys, *markers}),
        "metadata": {key: value for file in used for key, value in file.metadata.items()},
    }
