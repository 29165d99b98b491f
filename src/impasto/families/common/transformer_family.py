"""Recognises and reads a diffusion transformer, however it is stored."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from impasto.errors import RequestError
from impasto.families.base import DENOISER, DenoiserShape, Family, ModelParts, text_role
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import by_last_layer, unstacked
from impasto.families.common.lora_names import LEAST_SHARE, LoraLayer
from impasto.families.common.outline import Outline
from impasto.families.common.transformer import Transformer
from impasto.families.common.validate import checked, naming, require_known, shapes_of
from impasto.families.parts import Reading
from impasto.families.training import ShiftLine, Training
from impasto.models.transformer import PATCH
from impasto.tensors.files.tensor_file import TensorFile

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "transformer.", "net.", "")
_OTHER_NETWORKS = ("text_encoders.", "vae.", "first_stage_model.", "model_sampling.")  # of an all-in-one file
_FOLDER = "transformer"
_SCHEDULE_FIXED = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "num_train_timesteps": 1000,
    "shift_terminal": None,
    "time_shift_type": "exponential",
    **dict.fromkeys(("invert_sigmas", "stochastic_sampling"), False),
    **dict.fromkeys(("use_beta_sigmas", "use_exponential_sigmas", "use_karras_sigmas"), False),
}


class TransformerFamily(Family):
    tokenizer_files = r"tokenizer(_\d)?/[\w.]+\.(json|txt|jinja)"

    def __init__(self, models: Mapping[str, Transformer[Any]]) -> None:
        """`models` are the published ones, by the names that commands take. They are of one class."""
        self.published = {name: (each, each.training(each.possible_variants()[0])) for name, each in models.items()}
        self._usual = next(iter(models.values()))
        self._layers = {**self._usual.own_layers, **self._usual.diffusers_layers}
        self._telling = [
            [f"{module}.weight" for module, stack in {layer: (layer,), **self._layers}.items() if layer in stack]
            for layer in self._usual.telling_layers
        ]

    def claims_file(self, tensor_names: Collection[str]) -> bool:
        return self._prefix(tensor_names) is not None

    def read_file(self, file: TensorFile, reading: Reading) -> ModelParts:
        prefix = self._prefix(file.tensors) or ""
        own = {name.removeprefix(prefix): t for name, t in file.tensors.items() if not name.startswith(_OTHER_NETWORKS)}
        return self._read("single file", file.path, own, None, reading)

    def claims_folder(self, folder: Path) -> bool:
        settings = JsonConfig(_denoiser_folder(folder) / "config.json", optional=True)
        return bool(settings.get("_class_name") == self._usual.diffusers_class)

    def read_folder(self, folder: Path, reading: Reading) -> ModelParts:
        own = _denoiser_folder(folder)
        return self._read("diffusers folder", folder, folder_tensors(own), JsonConfig(own / "config.json"), reading)

    def network_folders(self, folder: Path) -> Sequence[str]:
        return list(self._usual.folder_names.values())[::-1]

    def lora_origin(self, layers: Sequence[LoraLayer]) -> str | None:
        """The published model that has nearly all of the LoRA's layers, in their sizes."""
        own = [layer for layer in layers if layer.network == DENOISER]
        for architecture, _ in self.published.values():
            shapes = _module_shapes(architecture)
            if own and sum(shapes.get(layer.name) == layer.shape for layer in own) >= LEAST_SHARE * len(own):
                return architecture.lora_title
        return None

    def _prefix(self, names: Collection[str]) -> str | None:
        def holds(prefix: str) -> bool:
            return all(any(prefix + name in names for name in spellings) for spellings in self._telling)

        return next(filter(holds, _PREFIXES), None)

    def _read(
        self, layout: str, path: Path, tensors: Named, settings: JsonConfig | None, reading: Reading
    ) -> ModelParts:
        kind = type(self._usual)
        if reading.prediction not in (None, "flow"):
            raise RequestError(
                f"{kind.title} is a flow model, so it cannot predict {reading.prediction}. Drop --prediction."
            )
        with naming(path if settings else path.name):
            tensors = {_with_parameter(name): tensor for name, tensor in tensors.items()}
            whole = by_last_layer(tensors, self._layers)
            config = kind.infer(Outline("transformer", whole), whole, settings)
            denoiser = self._checked(replace(self._usual, config=config), tensors)
        architecture, encoders = kind.assemble(config, reading.parts)
        variant, notes = _variant(architecture, path, reading.variant)
        training = architecture.training(variant)
        if settings:
            training = _scheduled(training, JsonConfig(path / "scheduler" / "scheduler_config.json", optional=True))
        networks = {text_role(index): each.tensors if each else {} for index, each in enumerate(encoders)}
        vae = architecture.wanted_vae()
        open_vae = partial(reading.parts.find, vae)
        return ModelParts(
            layout, architecture, training, {DENOISER: denoiser, **networks}, open_vae, vae.published, notes
        )

    def _checked(self, architecture: Transformer[Any], tensors: Named) -> Named:
        shapes = shapes_of(architecture.denoiser(DenoiserShape(1, PATCH, PATCH, 1)))
        layers = unstacked(tensors, self._layers, shapes)
        require_known("transformer", layers, shapes)
        for name in (name for name, shape in shapes.items() if shape[1:] == (1,) and name in layers):  # learned tokens
            if layers[name].size == shapes[name][0]:
                layers[name] = replace(layers[name], shape=shapes[name], strides=())
        return checked("transformer", shapes, layers)


@cache
def _module_shapes(architecture: Transformer[Any]) -> dict[str, tuple[int, int]]:
    """The rows and columns of each module that a LoRA can name."""
    shapes = shapes_of(architecture.denoiser(DenoiserShape(1, PATCH, PATCH, 1)))
    return {
        name: (sum(shapes[f"{layer}.weight"][0] for layer in stack), math.prod(shapes[f"{stack[0]}.weight"][1:]))
        for name, stack in architecture.lora_modules(DENOISER, tuple(shapes)).items()
    }


def _denoiser_folder(folder: Path) -> Path:
    return folder / _FOLDER if (folder / _FOLDER).is_dir() else folder


def _with_parameter(name: str) -> str:
    """FLUX's own code calls a norm's gain its scale, and a learned token has no parameter's name."""
    return name if name.endswith((".weight", ".bias")) else f"{name.removesuffix('.scale')}.weight"


def _variant(architecture: Transformer[Any], path: Path, asked: str | None) -> tuple[str, list[str]]:
    """Variants with the same tensors are told apart by the user, by a folder's index or by the model's name."""
    possible = architecture.possible_variants()
    if asked is not None:
        if asked.lower() not in possible:
            raise RequestError(f"{path.name} cannot be the variant {asked[:60]!r}. Choose from: {', '.join(possible)}.")
        return asked.lower(), []
    stated = architecture.stated_variant(JsonConfig(path / "model_index.json", optional=True))
    name = next((part for part in path.parts if part.startswith("models--")), path.name).lower()  # in the hub's cache
    named = (each for each in possible if re.search(architecture.variants[each].names, name))
    if found := (stated if stated in possible else None) or next(named, None):
        return found, []
    others = " or ".join(f"--variant {each}" for each in possible[1:])
    note = (
        f"Nothing tells which {architecture.title} this is, so it runs as {possible[0]}. If it is not, pass {others}."
    )
    return possible[0], [note] * bool(others)


def _scheduled(training: Training, schedule: JsonConfig) -> Training:
    if not schedule.values:
        return training
    schedule.require(_SCHEDULE_FIXED)
    if not schedule.get("use_dynamic_shifting"):
        return replace(training, shift=schedule.number("shift", 1), shift_line=None)
    usual = ShiftLine()
    few, many = (
        schedule.count("base_image_seq_len", usual.few_tokens),
        schedule.count("max_image_seq_len", usual.many_tokens),
    )
    if few == many:
        raise schedule.refusal("max_image_seq_len")
    at_few, at_many = (
        schedule.number("base_shift", usual.at_few, below=20),
        schedule.number("max_shift", usual.at_many, below=20),
    )
    return replace(training, shift_line=ShiftLine(few, at_few, many, at_many))
