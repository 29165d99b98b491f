"""From a picture's parameters back to the settings and files that made it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from impasto.checkpoints.control_type import CONTROL_TYPES, HINTS
from impasto.checkpoints.sources import NamedFile
from impasto.checkpoints.usual_folders import Kind
from impasto.pipeline.canvas import MASKED_CONTENTS
from impasto.pipeline.conditioning.control_unit import MODES
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.png_text.fields import ANY_OF, FIELDS, RecordedField
from impasto.pipeline.png_text.recipe import Recipe, named_file
from impasto.pipeline.png_text.syntax import FIRST_PASS_FIELD, OUTPAINT_FIELD, REFERENCES_FIELD, title
from impasto.pipeline.request import HIRES_SIZES, LATENT_UPSCALERS
from impasto.sampling.samplers import automatic_schedule, find_sampler

FindFile = Callable[[Kind, NamedFile], Path | None]

_DESCRIPTIVE = {"Version", "Hashes", "Template", "Negative Template", "User"}
_FLAGS = {"model": "-m", "width": "-W", "height": "-H", "text_encoders": "--text-encoder"}
_CONTROL_NUMBERS = {"weight": "Weight", "start": "Guidance Start", "end": "Guidance End"}
_CONTROL_MODES = {label.lower(): mode for mode, label in MODES.items()}
_CONTROL_WAYS = {
    "Module": ("none", "canny", "inpaint_global_harmonious", "inpaint_only"),
    "Resize Mode": ("crop and resize",),
    "Control Mode": tuple(_CONTROL_MODES),
}
_MOST_LISTED = 20


@dataclass
class Restored:
    values: dict[str, Any] = field(default_factory=dict)  # by setting; those that were given are left out
    keys: dict[str, str] = field(default_factory=dict)  # the field that each value came from
    # For each field that a flag would bring back, the end of a sentence that starts "The picture was made".
    missing: dict[str, str] = field(default_factory=dict)
    unrepeated: dict[str, str] = field(default_factory=dict)  # the fields that no setting stands for

    @property
    def note(self) -> str | None:
        listed = [f"{key}: {value[:60]}" for key, value in self.unrepeated.items()]
        more = f"; and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
        return f"Not repeated: {'; '.join(listed[:_MOST_LISTED])}{more}." if listed else None


def restore(recipe: Recipe, given: Mapping[str, Any], find: FindFile, *, same_model: bool = True) -> Restored:
    """The recorded value of each setting that is not `given`. Files come from `find` alone, never from their text.

    Without `same_model` the picture is repeated with another checkpoint, which the recorded one's parts would not fit.
    """
    result, used = Restored(), {*_DESCRIPTIVE, *recipe.units, *recipe.adapters}
    recipe, modules = _with_modules(recipe, find)
    used |= modules
    is_retouched = cache(lambda: _is_retouched(recipe, given))
    for row in sorted(FIELDS, key=lambda row: 2 if row.key == "Size" else row.needs is not None):
        keys = [row.key] if row.key in recipe.fields else recipe.numbered(row.key)
        settings = {**result.values, **given}
        if not keys or not _applies(row, recipe, settings, is_retouched):
            continue
        used |= {*keys, f"{row.key} hash"}
        if row.setting is None or row.setting in given or (row.of_model and not same_model):
            continue
        if row.key == "Size" and "image" in given and not _scales_image(recipe, given, settings, is_retouched):
            continue
        if row.setting in HIRES_SIZES and given.keys() & HIRES_SIZES:
            continue
        values = [_value(row, recipe, key, find, result.missing) for key in keys]
        if None not in values:
            result.values[row.setting], result.keys[row.setting] = values[0] if keys == [row.key] else values, keys[0]
    _settle_schedule(recipe, given, result)

    if recipe.is_from_image and "image" not in given:
        result.missing["Denoising strength"] = "from another, which it does not hold. Pass that one with -i."
    needs_mask = "Mask blur" in recipe.fields and OUTPAINT_FIELD not in recipe.fields
    redraws_whole = given.keys() & {*HIRES_SIZES, "tile_size"} and is_retouched()
    if needs_mask and not given.keys() & {"mask", "outpaint"} and not redraws_whole:
        result.missing["Mask blur"] = "with a mask, which it does not hold. Pass that with --mask."
    if REFERENCES_FIELD in recipe.fields and "reference" not in given:
        result.missing[REFERENCES_FIELD] = (
            "from reference pictures, which it does not hold. Pass them with --reference."
        )
    used |= {REFERENCES_FIELD, *result.missing} | ({"Mask blur"} if recipe.fields.get("Mask blur") == "0" else set())
    result.unrepeated = {key: value for key, value in recipe.fields.items() if key not in used}
    for key, unit in recipe.units.items():
        odd = (way for way, known in _CONTROL_WAYS.items() if unit.get(way, known[0]).lower() not in known)
        result.unrepeated |= {f"{key} {way}": unit[way] for way in odd}
    return result


def control_model(unit: Mapping[str, str]) -> NamedFile:
    return named_file(unit.get("Model", ""))


def control_settings(unit: Mapping[str, str]) -> dict[str, Any]:
    """The keywords of `Control` or `IPAdapter` that one recorded unit stands for."""
    settings: dict[str, Any] = {}
    for name, key in _CONTROL_NUMBERS.items():
        with suppress(KeyError, ValueError):
            settings[name] = float(unit[key])
    if mode := _CONTROL_MODES.get(unit.get("Control Mode", "").lower()):
        settings["mode"] = mode
    if unit.get("Control Type") in (*CONTROL_TYPES, *HINTS):
        settings["type"] = unit["Control Type"]
    if unit.get("Inpaint Crop Input Image") == "False":
        settings["crop_to_mask"] = False
    if unit.get("Module", "").lower() == "canny":
        settings["preprocessor"] = "canny"
        with suppress(KeyError, ValueError, OverflowError):
            settings["preprocessor"] = "canny:{}:{}".format(*(int(float(unit[f"Threshold {end}"])) for end in "AB"))
    return settings


def flag_of(setting: str) -> str:
    return _FLAGS.get(setting, f"--{setting.replace('_', '-')}")


def _applies(row: RecordedField, recipe: Recipe, settings: Mapping[str, Any], is_retouched: Callable[[], bool]) -> bool:
    """Whether a field means this row's setting. One strength is recorded, for either a picture or hires fix."""

    def has(need: str) -> bool:
        return any(settings.get(name, False) is not False for name in ANY_OF.get(need, (need,)))

    if row.setting in HIRES_SIZES:
        return not has("image") or (FIRST_PASS_FIELD in recipe.fields and not has("mask") and not is_retouched())
    if row.key == "Denoising strength" and not recipe.is_hires == has("hires") == (row.needs == "hires"):
        return False
    if row.setting == "outpaint" and (has("mask") or has("hires") or is_retouched()):
        return False
    if row.key == "Denoising strength" and not _strength_suits(recipe, has, is_retouched):
        return False
    if row.needs in ("mask", "only_masked") and is_retouched():  # they belong to the mask that made it
        return False
    if row.setting == "masked_content" and recipe.fields[row.key].lower() not in MASKED_CONTENTS:
        return False  # A1111's latent noise and latent nothing are listed as not repeated
    if row.setting == "mask_blur" and has("outpaint"):
        return True
    if row.setting == "hires_upscaler" and has("tile_size") and "Tile size" not in recipe.fields:
        return recipe.fields[row.key].lower() not in LATENT_UPSCALERS
    return row.needs is None or has(row.needs)


def _strength_suits(recipe: Recipe, has: Callable[[str], bool], is_retouched: Callable[[], bool]) -> bool:
    """Outpainting needs a high strength and tiles a low one, so they neither take nor pass on another kind of job's."""
    if OUTPAINT_FIELD in recipe.fields:
        return has("outpaint") or not (has("mask") or is_retouched())
    gains_tiles = has("tile_size") and "Tile size" not in recipe.fields
    was_latent = recipe.fields.get("Hires upscaler", "").lower() in LATENT_UPSCALERS
    return not (has("outpaint") or (gains_tiles and (was_latent or is_retouched())))


def _is_retouched(recipe: Recipe, given: Mapping[str, Any]) -> bool:
    """Whether the given image is the picture itself, or an enlarged copy, and not the one that it was made from."""
    if given.get("image") is None:  # there is none, or it is still to be chosen
        return False
    return Recipe.parse(read_picture(given["image"], "image").info.get("parameters", "")).fields == recipe.fields


def _scales_image(
    recipe: Recipe, given: Mapping[str, Any], settings: Mapping[str, Any], is_retouched: Callable[[], bool]
) -> bool:
    """Whether the recorded size applies to the given image, as it does only where a job from that image is repeated.

    A picture that is retouched keeps its size. With only the masked area drawn, the size is that area's.
    """
    if given.keys() & {"width", "height"} or "outpaint" in settings:
        return False
    if settings.get("only_masked"):
        return "Inpaint area" in recipe.fields and not is_retouched()
    as_made = not recipe.picture_size or recipe.fields["Size"] == "{}x{}".format(*recipe.picture_size)
    return bool(recipe.is_from_image and (as_made or FIRST_PASS_FIELD in recipe.fields)) and not is_retouched()


def _value(row: RecordedField, recipe: Recipe, key: str, find: FindFile, missing: dict[str, str]) -> object:
    """One field's value. If it has none here, `missing` is told."""
    assert row.setting
    if row.read:
        with suppress(ValueError, KeyError):
            return row.read(recipe.fields[key])
    if row.kind is None:
        what = f"{key}: {recipe.fields[key][:60]}"
        missing[key] = f"with {what}, which Impasto does not have. Choose another with {flag_of(row.setting)}."
    elif path := find(row.kind, recipe.file(key)):
        return path
    else:
        what = f"{row.kind} {title(*recipe.file(key)).strip()[:170]}".strip()
        missing[key] = f"with the {what}, which was not found. Pass it with {flag_of(row.setting)}, or use --models."
    return None


def _settle_schedule(recipe: Recipe, given: Mapping[str, Any], result: Restored) -> None:
    """Read the schedule as A1111 means it: "Automatic" depends on the sampler, and older texts name it there."""
    recorded = recipe.fields.get("Schedule type", "")
    if automatic := recorded.lower() == "automatic":
        result.missing.pop("Schedule type", None)
    if "scheduler" in given or not (name := given.get("sampler") or result.values.get("sampler")):
        return
    sampler = find_sampler(name)
    if sampler.scheduler and ("sampler" in given or not recorded):
        result.values["scheduler"] = sampler.scheduler
    elif (automatic or not recorded) and (schedule := automatic_schedule(sampler)):
        result.values["scheduler"] = schedule if automatic else "normal"


def _with_modules(recipe: Recipe, find: FindFile) -> tuple[Recipe, set[str]]:
    """Forge lists the VAE and the text encoders alike as "Module N", so each one's folder tells which it is."""
    fields, modules = dict(recipe.fields), recipe.numbered("Module")
    for number, key in enumerate(modules, 1):
        fields["VAE" if find("VAE", recipe.file(key)) else f"Text encoder {number}"] = fields[key]
    return replace(recipe, fields=fields), set(modules)
