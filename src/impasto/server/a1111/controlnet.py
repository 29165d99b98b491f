"""The units of the ControlNet extension, in `alwayson_scripts`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image, ImageOps
from pydantic import AliasChoices, Field, ValidationError, model_validator

from impasto.checkpoints.control_type import MASKED_VALUES, control_type_of, find_control_type
from impasto.pipeline.conditioning.control_unit import MAX_CONTROLS, MODES
from impasto.pipeline.images.mask import read_mask
from impasto.pipeline.images.read import on_white
from impasto.pipeline.images.resize import ResizeMode, resized
from impasto.pipeline.request import Control
from impasto.server.a1111.scripts import CONTROLNET
from impasto.server.a1111.sources import RESIZE_MODES, StartPicture
from impasto.server.fields import RequestBody
from impasto.server.http_errors import RefusedError, invalid, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.pictures import decode

_INPAINTING = ("inpaint_global_harmonious", "inpaint_only", "inpaint")  # the last is the first one's old name
MODULES = ("none", "canny", "tile_resample", *_INPAINTING[:2])
_MODES: dict[int | str, str] = {**dict(enumerate(MODES)), **{label: name for name, label in MODES.items()}}
_RESIZES: dict[int | str, ResizeMode] = {
    **dict(zip(("Just Resize", "Crop and Resize", "Resize and Fill"), RESIZE_MODES, strict=True)),
    **dict(enumerate(RESIZE_MODES)),
}
_USUAL_RESOLUTION = 512
_LEAST_RESAMPLING = 1.1  # below this rate, tile_resample leaves the picture as it is


class _ControlNetUnit(RequestBody):
    HARMLESS: ClassVar = ("low_vram", "lowvram", "save_detected_map", "is_ui", "pulid_mode", "union_control_type")
    NEUTRAL: ClassVar = {
        "hr_option": ("Both", 0),
        "input_mode": ("simple",),
        **dict.fromkeys(("guess_mode", "guessmode", "loopback"), (False,)),
        **dict.fromkeys(("advanced_weighting", "effective_region_mask", "ipadapter_input", "batch_images"), ("", [])),
    }
    IGNORES_UNKNOWN: ClassVar = True

    enabled: bool = True
    image: str = Field("", validation_alias=AliasChoices("image", "input_image"))
    mask: str = Field("", validation_alias=AliasChoices("mask", "mask_image"))
    control_mode: int | str = "Balanced"
    control_type: str | None = None  # Impasto's own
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

    @model_validator(mode="before")
    @classmethod
    def _unpack_image(cls, given: Any) -> Any:
        """The extension also takes the picture and its mask together, under `image`."""
        if isinstance(given, dict) and isinstance(both := given.get("image"), dict):
            return {**given, "image": both.get("image") or "", "mask": both.get("mask") or ""}
        return given


def controls(
    scripts: Mapping[str, Mapping[str, list[Any]]],
    model_index: ModelIndex,
    start: StartPicture,
    notes: list[str],
) -> list[Control]:
    found: list[Control] = []
    for script, settings in scripts.items():
        place, arguments = f"alwayson_scripts.{script[:40]}", settings.get("args", [])
        for number, given in enumerate(arguments if script.lower() == CONTROLNET else ()):
            try:
                unit = _ControlNetUnit.model_validate(given)
            except ValidationError as error:
                raise invalid(error.errors(), f"{place}.{number}") from None
            if unit.enabled and (unit.model.lower(), unit.module.lower()) != ("none", "none"):
                if len(found) == MAX_CONTROLS:
                    raise RefusedError(422, f"{place} has more than {MAX_CONTROLS} units. Send fewer.", field=place)
                found.append(_control(unit, f"{place}.{number}.", model_index, start, notes))
    return found


def _control(
    unit: _ControlNetUnit, place: str, model_index: ModelIndex, start: StartPicture, notes: list[str]
) -> Control:
    notes += unit.refuse_others(place)
    if unit.control_mode not in _MODES:
        raise unsupported(f"{place}control_mode", unit.control_mode, "Use 0 (balanced), 1 (prompt) or 2 (ControlNet).")
    if unit.resize_mode not in _RESIZES:
        raise unsupported(f"{place}resize_mode", unit.resize_mode, "Use 0 (stretch), 1 (crop) or 2 (extend).")
    preprocessor = _preprocessor(unit, place, start, notes)
    model = model_index.find("ControlNet", unit.model, f"{place}model").path
    assert model is not None
    kind = find_control_type(unit.control_type) if unit.control_type else control_type_of(model)
    if unit.module.lower() in _INPAINTING and kind == "plain" and not unit.control_type:
        kind = "inpaint"
    picture = _picture(unit, place, start, inpaints=kind in MASKED_VALUES)
    return Control(
        model,
        picture,
        weight=unit.weight,
        start=unit.guidance_start,
        end=unit.guidance_end,
        preprocessor=preprocessor,
        type=kind,
        mode=_MODES[unit.control_mode],
        crop_to_mask=unit.inpaint_crop_input_image or not unit.image,
    )


def _preprocessor(unit: _ControlNetUnit, place: str, start: StartPicture, notes: list[str]) -> str:
    if (module := unit.module.lower()) not in (*MODULES, *_INPAINTING):
        raise unsupported(f"{place}module", unit.module, "Use one of module_list, or send the finished map with none.")
    if module == "tile_resample" and unit.threshold_a >= _LEAST_RESAMPLING:
        raise unsupported(f"{place}threshold_a", unit.threshold_a, "Send 1, and shrink the picture yourself.")
    if module == "inpaint_only" and not (start.settings.get("mask") or start.settings["outpaint"]):
        way_out = "Send the picture and its mask to img2img, or use inpaint_global_harmonious."
        raise unsupported(f"{place}module", unit.module, way_out)
    if module != "canny":
        return "none"
    if not unit.pixel_perfect and unit.processor_res != min(start.size):
        if unit.processor_res > 0 and unit.processor_res != _USUAL_RESOLUTION:
            raise unsupported(f"{place}processor_res", unit.processor_res, "Send pixel_perfect = true.")
        notes.append("Canny's edges are found at the picture's own size, as with pixel_perfect.")
    low, high = (int(own) if own >= 0 else usual for own, usual in ((unit.threshold_a, 100), (unit.threshold_b, 200)))
    return f"canny:{low}:{high}"


def _picture(unit: _ControlNetUnit, place: str, start: StartPicture, *, inpaints: bool) -> Image.Image:
    """The unit's picture. For an inpainting ControlNet it is transparent under the unit's mask."""
    if (given := decode(unit.image, f"{place}image") if unit.image else start.picture) is None:
        raise RefusedError(422, f"{place}image is missing. Send the ControlNet's picture.", field=f"{place}image")
    how = _RESIZES[unit.resize_mode] if unit.image else start.settings.get("resize_mode", "crop")
    covers_picture = start.settings.get("only_masked") and unit.inpaint_crop_input_image

    def fitted(layer: Image.Image) -> Image.Image:
        """The pipeline crops by itself, at each pass's size, and cuts out the part that is repainted."""
        return (
            layer
            if how == "crop"
            else resized(layer, start.picture.size if start.picture and covers_picture else start.size, how)
        )

    shown, picture = given.getchannel("A"), fitted(on_white(given)).copy()
    # Clients send a blank mask with every unit.
    sent = decode(unit.mask, f"{place}mask", colours=False) if unit.mask else None
    if sent and (mask := read_mask(sent, on_white(given))[0]).getbbox():
        if not inpaints:
            raise unsupported(f"{place}mask", "a picture", "Only an inpainting ControlNet takes one.")
        shown = ImageOps.invert(mask)
    if inpaints:
        picture.putalpha(fitted(shown))
    return picture
