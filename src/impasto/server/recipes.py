"""What a picture records, in the terms of this server: its names for files, and prompts as its models read them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto._text import decode_text
from impasto.checkpoints.model_folder import ModelEntry, matches
from impasto.checkpoints.sources import NamedFile
from impasto.checkpoints.usual_folders import Kind
from impasto.errors import ImpastoError
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import control_model, control_settings, restore
from impasto.pipeline.png_text.syntax import MAX_CHARACTERS, OUTPAINT_FIELD, REFERENCES_FIELD, has_settings
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import schedule_label
from impasto.server import pictures
from impasto.server.a1111.options import A1111Options
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelIndex
from impasto.server.validation import RequestValidator
from impasto.text.syntax import PromptSyntax

_MOST_REFERENCES = 16


def read_recipe(sent: str) -> Recipe:
    """The recipe of a picture, or of the text file that A1111 can save beside one."""
    try:
        return Recipe.of(pictures.decode(sent, "image"), "The picture")
    except RefusedError:
        if has_settings(text := decode_text(pictures.file_of(sent, "image")[: 4 * MAX_CHARACTERS], "replace").strip()):
            return Recipe.parse(text)
        raise


def syntax_for(recipe: Recipe, options: A1111Options, validator: RequestValidator) -> PromptSyntax | None:
    """How the recipe's prompts will be read: by the recorded checkpoint if it is here, or else by the one in use."""
    model = _entry(validator.model_index, "checkpoint", recipe.file("Model")) or options.model
    with suppress(ImpastoError):
        return validator.checkpoint(options.for_model(model).choice).architecture.syntax
    return None


def settings_of(recipe: Recipe, options: A1111Options, validator: RequestValidator) -> dict[str, Any]:
    """The reply of /impasto/v1/settings."""
    model_index, found = validator.model_index, dict[Path, ModelEntry]()
    if syntax := syntax_for(recipe, options, validator):
        recipe = recipe.spelled_for(syntax)

    def find(kind: Kind, file: NamedFile) -> Path | None:
        if (entry := _entry(model_index, kind, file)) is None:
            return None
        found[path := entry.path or Path()] = entry  # the demo model has no path
        return path

    def spelled(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [spelled(name, each) for each in value]
        if isinstance(value, Path):
            return found[value].name if name == "hires_upscaler" else found[value].file
        labels = {"sampler": lambda own: find_sampler(own).label, "scheduler": schedule_label, "seed": str}
        name = name.removeprefix("hires_").removeprefix("variation_")
        return labels[name](value) if name in labels else value  # a seed can have more digits than JSON readers keep

    needs = {
        "image": recipe.is_from_image,
        "mask": "Mask blur" in recipe.fields and OUTPAINT_FIELD not in recipe.fields,
    }
    given = {"reference": None} | {name: None for name, is_needed in needs.items() if is_needed}
    restored = restore(recipe, given, find)
    controls = {key: _unit(unit, model_index, "ControlNet", "LoRA", "checkpoint") for key, unit in recipe.units.items()}
    adapters = {key: _unit(unit, model_index, "IP-Adapter", "ControlNet") for key, unit in recipe.adapters.items()}
    lost = {*restored.missing, *(key for key, unit in (controls | adapters).items() if unit is None)}
    left = {key: value for key, value in recipe.fields.items() if key in lost}
    count = recipe.fields.get(REFERENCES_FIELD, "")
    references = min(_MOST_REFERENCES, int(count[:2]) if count.isdecimal() else 0)
    return {
        "prompt": recipe.prompt,
        "negative_prompt": recipe.negative_prompt,
        "settings": {name: spelled(name, value) for name, value in restored.values.items()},
        "fields": {name: f"{key}: {recipe.fields.get(key, key)}" for name, key in restored.keys.items()},
        "needs": [name for name, is_needed in needs.items() if is_needed],
        "controls": list(filter(None, controls.values())),
        "references": [*[{}] * references, *filter(None, adapters.values())],
        "unrestored": [f"{key}: {value}" for key, value in {**left, **restored.unrepeated}.items()],
    }


def _unit(unit: dict[str, str], model_index: ModelIndex, *kinds: Kind) -> dict[str, Any] | None:
    """A ControlNet's or an IP-Adapter's model and keywords. None if its file is not here, or for several pictures."""
    entry = next(filter(None, (_entry(model_index, kind, control_model(unit)) for kind in kinds)), None)
    return {"model": entry.name, **control_settings(unit)} if entry and unit.get("Images", "1") == "1" else None


def _entry(model_index: ModelIndex, kind: Kind, file: NamedFile) -> ModelEntry | None:
    """Only hashes that are known count, since a client must not make the server read every model."""
    entries = model_index.entries(kind)
    named = matches(file.digest or "", entries) or matches(file.name, entries)
    return named[0] if len(named) == 1 else None
