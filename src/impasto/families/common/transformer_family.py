"""Recognises and reads a diffusion transformer, however it is stored."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from impasto.errors import RequestError
from impasto.families.base import DENOISER, Family, ModelParts, text_role
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import by_last_layer, unstacked, with_parameter
from impasto.families.common.lora_names import LEAST_SHARE, LoraLayer
from impasto.families.common.outline import Outline
from impasto.families.common.record import NO_RECORD, Record, is_grid, read_record
from impasto.families.common.transformer import Transformer
from impasto.families.common.validate import checked, naming, require_known
from impasto.families.parts import Reading
from impasto.families.training import ShiftLine, Training
from impasto.models.transformer import Rotary
from impasto.tensors.files.tensor_file import TensorFile

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "transformer.", "net.", "")
_OTHER_NETWORKS = ("text_encoders.", "vae.", "first_stage_model.", "model_sampling.")  # of an all-in-one file
_FOLDER = "transformer"
_SCHEDULE_FIXED = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "num_train_timesteps": 1000,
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
            [
                module + parameter
                for module, stack in {layer: (layer,), **self._layers}.items()
                if layer in stack
                for parameter in (".weight", "")
            ]
            for layer in self._usual.telling_layers
        ]

    def claims_file(self, tensor_names: Collection[str]) -> bool:
        return self._prefix(tensor_names) is not None

    def read_file(self, file: TensorFile, reading: Reading) -> ModelParts:
        prefix = self._prefix(file.tensors) or ""
        own = {name.removeprefix(prefix): t for name, t in file.tensors.items() if not name.startswith(_OTHER_NETWORKS)}
        return self._read("single file", file.path, own, None, reading, read_record(file))

    def claims_folder(self, folder: Path) -> bool:
        settings = JsonConfig(_denoiser_folder(folder) / "config.json", optional=True)
        has_rest = all((folder / name).is_dir() for name in self._usual.more_folders)
        return has_rest and bool(settings.get("_class_name") == self._usual.diffusers_class)

    def read_folder(self, folder: Path, reading: Reading) -> ModelParts:
        own = _denoiser_folder(folder)
        prefixes = {own: "", **{folder / name: prefix for name, prefix in self._usual.more_folders.items()}}
        tensors = {prefix + key: t for each, prefix in prefixes.items() for key, t in folder_tensors(each).items()}
        return self._read("diffusers folder", folder, tensors, JsonConfig(own / "config.json"), reading)

    def network_folders(self, folder: Path) -> Sequence[str]:
        return [*self._usual.folder_names.values(), *self._usual.more_folders][::-1]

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
        self,
        layout: str,
        path: Path,
        tensors: Named,
        settings: JsonConfig | None,
        reading: Reading,
        record: Record = NO_RECORD,
    ) -> ModelParts:
        kind = type(self._usual)
        if reading.prediction not in (None, "flow"):
            raise RequestError(
                f"{kind.title} is a flow model, so it cannot predict {reading.prediction}. Drop --prediction."
            )
        with naming(path if settings else path.name):
            tensors = {with_parameter(name): tensor for name, tensor in tensors.items()}
            whole = by_last_layer(tensors, self._layers)
            config = _corrected(kind.infer(Outline("transformer", whole), whole, settings), record)
            denoiser = self._checked(replace(self._usual, config=config), tensors)
        architecture, encoders = kind.assemble(config, reading.parts)
        schedule = JsonConfig(path / "scheduler" / "scheduler_config.json", optional=True)
        index, flow = JsonConfig(path / "model_index.json", optional=True), record.sections.get("flow", {})
        variant, notes = _variant(architecture, path, reading.variant, flow.get("variant"), index, schedule)
        architecture, keeps_shift = architecture.for_variant(variant), kind.variants[variant].keeps_shift
        training = _on_stated_grid(architecture.training(variant), index)
        training = _recorded(_scheduled(training, schedule, keeps_shift=keeps_shift), flow)
        training = replace(training, variant_assumed=bool(notes))
        spare = {text_role(n): each.spare for n, each in enumerate(encoders) if each}
        networks = {text_role(n): each.tensors if each else {} for n, each in enumerate(encoders)}
        vae = architecture.wanted_vae()
        open_vae = partial(reading.parts.find, vae)
        return ModelParts(
            layout, architecture, training, {DENOISER: denoiser, **networks}, open_vae, vae.published, notes, spare
        )

    def _checked(self, architecture: Transformer[Any], tensors: Named) -> Named:
        shapes = architecture.shapes()
        layers = unstacked(tensors, self._layers, shapes)
        require_known("transformer", layers, {*shapes, *map(with_parameter, architecture.markers)})
        for name in (name for name, shape in shapes.items() if shape[1:] == (1,) and name in layers):  # learned tokens
            if layers[name].size == shapes[name][0]:
                layers[name] = replace(layers[name], shape=shapes[name], strides=())
        for name, tensor in ((name, tensor) for name, tensor in layers.items() if name in shapes):  # not the markers
            if tensor.shape == architecture.stored_shape(name, shapes[name]) != shapes[name] and tensor.is_contiguous:
                layers[name] = replace(tensor, shape=shapes[name], strides=())
        return checked("transformer", shapes, layers)


@cache
def _module_shapes(architecture: Transformer[Any]) -> dict[str, tuple[int, int]]:
    """The rows and columns of each module that a LoRA can name."""
    shapes = architecture.shapes()
    return {
        name: (sum(shapes[f"{layer}.weight"][0] for layer in stack), math.prod(shapes[f"{stack[0]}.weight"][1:]))
        for name, stack in architecture.lora_modules(DENOISER, tuple(shapes)).items()
    }


def _denoiser_folder(folder: Path) -> Path:
    return folder / _FOLDER if (folder / _FOLDER).is_dir() else folder


def _corrected(config: Any, record: Record) -> Any:
    own = record.sections.get("transformer", {})
    axes = tuple(own.get("axes", ()))
    if (len(axes), sum(axes)) != (len(config.rotary.axes), config.head_size):  # the record may be another model's
        return config
    return replace(config, rotary=Rotary(axes, own.get("theta", config.rotary.theta)), eps=own.get("eps", config.eps))


def _recorded(training: Training, flow: Mapping[str, Any]) -> Training:
    """The training with the shift that `convert` took over from a folder, unless the user names another variant."""
    if flow.get("variant") != training.variant:
        return training
    terminal, sigmas = flow.get("terminal", training.terminal), tuple(flow.get("sigmas", training.sigmas))
    training = replace(training, terminal=terminal, sigmas=sigmas)
    if "shift_line" in flow:
        return replace(training, shift_line=ShiftLine(*flow["shift_line"]))
    return replace(training, shift=flow["shift"], shift_line=None) if "shift" in flow else training


def _variant(
    architecture: Transformer[Any],
    path: Path,
    asked: str | None,
    recorded: str | None,
    index: JsonConfig,
    schedule: JsonConfig,
) -> tuple[str, list[str]]:
    """Variants with the same tensors are told apart by the user, by what the model states, or by its name."""
    possible, variants = architecture.possible_variants(), architecture.variants
    if asked is not None:
        if asked.lower() not in possible:
            raise RequestError(f"{path.name} cannot be the variant {asked[:60]!r}. Choose from: {', '.join(possible)}.")
        return asked.lower(), []
    stated = recorded or architecture.stated_variant(index)
    repositories = (part for part in path.parts if part.startswith("models--"))  # in the hub's cache
    names = (path.parent.name if path.name == _FOLDER else path.name, *repositories)
    clues = (
        *(each for each in possible if each == stated),
        *(each for name in names for each in possible if re.search(variants[each].names, name.lower())),
        *(each for each in possible if variants[each].shift == schedule.get("shift")),
    )
    if clues:
        return clues[0], []
    others = " or ".join(f"--variant {each}" for each in possible[1:])
    note = (
        f"Nothing tells which {architecture.title} this is, so it runs as {possible[0]}. If it is not, pass {others}."
    )
    return possible[0], [note] * bool(others)


def _on_stated_grid(training: Training, index: JsonConfig) -> Training:
    """A variant that has a grid of noise levels takes the one that its folder states."""
    if not training.sigmas or (sigmas := index.get("sample_sigmas")) is None:
        return training
    if not is_grid(sigmas):
        raise index.refusal("sample_sigmas")
    return replace(training, sigmas=tuple(sigmas))


def _scheduled(training: Training, schedule: JsonConfig, *, keeps_shift: bool) -> Training:
    if not schedule.values:
        return training
    schedule.require(_SCHEDULE_FIXED)
    terminal = schedule.number("shift_terminal", 0, below=1) if schedule.get("shift_terminal") else 0.0
    training = replace(training, terminal=terminal)
    if not schedule.get("use_dynamic_shifting"):
        return replace(training, shift=schedule.number("shift", 1), shift_line=None)
    if keeps_shift:
        return training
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
