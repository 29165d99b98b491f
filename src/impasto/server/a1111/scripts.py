"""`alwayson_scripts`: the units of the ControlNet extension. Any other script must be switched off."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, ValidationError

from impasto.pipeline.conditioning.controlnet import MAX_CONTROLS
from impasto.pipeline.images.read import on_white
from impasto.pipeline.request import Control
from impasto.server.a1111.sources import Img2ImgInput
from impasto.server.fields import RequestBody
from impasto.server.http_errors import RefusedError, invalid, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.pictures import decode
from impasto.server.resize import Resize, Size, resized

MODULES = ("none", "canny")
_RESIZES: dict[int | str, Resize] = {
    **dict(zip(("Just Resize", "Crop and Resize", "Resize and Fill"), Resize, strict=True)),
    **{int(how): how for how in Resize},
}
_USUAL_RESOLUTION = 512


class _ControlNetUnit(RequestBody):
    HARMLESS: ClassVar = ("low_vram", "lowvram", "save_detected_map")
    NEUTRAL: ClassVar = {"control_mode": ("Balanced", 0), "hr_option": ("Both", 0)}

    enabled: bool = True
    image: str = Field("", validation_alias=AliasChoices("image", "input_image"))
    module: str = "none"
    model: str = "None"
    weight: float = 1
    resize_mode: int | str = "Crop and Resize"
    guidance_start: float = 0
    guidance_end: float = 1
    threshold_a: float = -1
    threshold_b: float = -1
    processor_res: int = -1
    pixel_perfect: bool = False
    inpaint_crop_input_image: bool = True


def controls(
    scripts: Mapping[str, Mapping[str, list[Any]]],
    model_index: ModelIndex,
    size: Size,
    source: Img2ImgInput,
    notes: list[str],
) -> list[Control]:
    found: list[Control] = []
    for script, settings in scripts.items():
        place, arguments = f"alwayson_scripts.{script[:40]}", settings.get("args", [])
        if script.lower() != "controlnet":
            if arguments and arguments[0] is not False:
                raise RefusedError(422, f"{place} is not supported; of the scripts, only ControlNet is.", field=place)
            continue
        for number, given in enumerate(arguments):
            try:
                unit = _ControlNetUnit.model_validate(given)
            except ValidationError as error:
                raise invalid(error.errors(), f"{place}.{number}") from None
            if unit.enabled and (unit.model.lower(), unit.module.lower()) != ("none", "none"):
                if len(found) == MAX_CONTROLS:
                    raise RefusedError(422, f"{place} has more than {MAX_CONTROLS} units. Send fewer.", field=place)
                found.append(_control(unit, f"{place}.{number}.", model_index, size, source, notes))
    return found


def _control(
    unit: _ControlNetUnit, place: str, model_index: ModelIndex, size: Size, source: Img2ImgInput, notes: list[str]
) -> Control:
    unit.refuse_others(place)
    if (module := unit.module.lower()) not in MODULES:
        raise unsupported(f"{place}module", unit.module, "Use canny, or send the finished map with none.")
    if unit.resize_mode not in _RESIZES:
        raise unsupported(f"{place}resize_mode", unit.resize_mode, "Use 0 (stretch), 1 (crop) or 2 (extend).")
    if module == "canny":
        if not unit.pixel_perfect and unit.processor_res != min(size):
            if unit.processor_res > 0 and unit.processor_res != _USUAL_RESOLUTION:
                raise unsupported(f"{place}processor_res", unit.processor_res, "Send pixel_perfect = true.")
            notes.append("Canny's edges are found at the picture's own size, as with pixel_perfect.")
        low, high = (
            int(own) if own >= 0 else usual for own, usual in ((unit.threshold_a, 100), (unit.threshold_b, 200))
        )
        module = f"canny:{low}:{high}"
    model = model_index.find("ControlNet", unit.model, f"{place}model").path
    if (picture := on_white(decode(unit.image, f"{place}image")) if unit.image else source.picture) is None:
        raise RefusedError(422, f"{place}image is missing. Send the ControlNet's picture.", field=f"{place}image")
    how, region = _RESIZES[unit.resize_mode], source.region
    # The control picture covers the whole source, of which the job repaints only a region.
    if region and unit.image and unit.inpaint_crop_input_image:
        picture = resized(resized(picture, region.whole.size, how).crop(region.box), size, Resize.STRETCH)
    elif how is not Resize.CROP:  # the pipeline crops, at each pass's size
        picture = resized(picture, size, how)
    assert model is not None
    start, end = unit.guidance_start, unit.guidance_end
    return Control(model, picture, weight=unit.weight, start=start, end=end, preprocessor=module)
