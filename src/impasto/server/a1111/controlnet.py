"""The units of the ControlNet extension, in `alwayson_scripts`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image, ImageOps
from pydantic import AliasChoices, Field, ValidationError, model_validator

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.control_type import MASKED_VALUES, control_type_of, find_control_type
from impasto.pipeline.checks import listed
from impasto.pipeline.conditioning.control_unit import MAX_CONTROLS, MODES
from impasto.pipeline.conditioning.ip_adapter import MAX_PICTURES
from impasto.pipeline.images.mask import read_mask
from impasto.pipeline.images.read import on_white
from impasto.pipeline.images.resize import ResizeMode, resized
from impasto.pipeline.request import Control
from impasto.server.a1111.scripts import CONTROLNET
from impasto.server.a1111.sources import RESIZE_MODES, StartPicture
from impasto.server.adapters import SentAdapter, find_control, names_adapter
from impasto.server.fields import RequestBody
from impasto.server.http_errors import RefusedError, invalid, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.pictures import decode

_INPAINTING = ("inpaint_global_harmonious", "inpaint_only", "inpaint")  # the last is the first one's old name
_PREPROCESSORS = ("none", "canny", "tile_resample", *_INPAINTING[:2])
# The modules of IP-Adapters, as the extension has named them and as Forge does.
_ENCODING = (
    *("ip-adapter-auto", "ip-adapter_clip_h", "ip-adapter_clip_g"),
    *("ip-adapter_clip_sd15", "ip-adapter_clip_sdxl", "ip-adapter_clip_sdxl_plus_vith"),
    *("clip-vit-h (ipadapter)", "clip-vit-bigg (ipadapter)"),
)
MODULES = (*_PREPROCESSORS, *_ENCODING[:3])
_UNION_TYPES = {
    **{"Unknown": None, "OpenPose": "pose", "Depth": "depth", "Soft Edge": "softedge", "Hard Edge": "canny"},
    **{"Normal Map": "normal", "Segmentation": "seg", "Tile": "tile", "Inpaint": "inpaint"},
}
_MODES: dict[int | str, str] = {**dict(enumerate(MODES)), **{label: name for name, label in MODES.items()}}
_RESIZES: dict[int | str, ResizeMode] = {
    **dict(zip(("Just Resize", "Crop and Resize", "Resize and Fill"), RESIZE_MODES, strict=True)),
    **dict(enumerate(RESIZE_MODES)),
}
_USUAL_RESOLUTION = 512
_LEAST_RESAMPLING = 1.1  # below this rate, tile_resample leaves the picture as it is


class _ControlNetUnit(RequestBody):
    HARMLESS: ClassVar = ("low_vram", "lowvram", "save_detected_map", "is_ui", "pulid_mode")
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
    more_images: list[str] = Field([], max_length=MAX_PICTURES - 1)
    union_control_type: str = "Unknown"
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
        """The extension also takes the picture and its mask together under `image`, and a list of such pairs."""
        if not isinstance(given, dict) or not (image := given.get("image")) or not isinstance(image, dict | list):
            return given
        pairs = listed(image)
        if not all(isinstance(each, dict) for each in pairs):
            pairs = [dict(zip(("image", "mask"), pairs, strict=False))]
        first, *others = (pair.get("image") or "" for pair in pairs)
        return {**given, "image": first, "more_images": others, "mask": pairs[0].get("mask") or ""}


def read_units(
    scripts: Mapping[str, Mapping[str, list[Any]]],
    checkpoint: Checkpoint,
    model_index: ModelIndex,
    start: StartPicture,
    notes: list[str],
) -> tuple[list[Control], list[SentAdapter]]:
    controls, adapters = list[Control](), list[SentAdapter]()
    for script, settings in scripts.items():
        for number, given in enumerate(settings.get("args", []) if script.lower() == CONTROLNET else ()):
            place = f"alwayson_scripts.{script}.{number}."
            try:
                unit = _ControlNetUnit.model_validate(given)
            except ValidationError as error:
                raise invalid(error.errors(), place[:-1]) from None
            if not unit.enabled or (unit.model.lower(), unit.module.lower()) == ("none", "none"):
                continue
            if len(controls) + len(adapters) == MAX_CONTROLS:
                raise RefusedError(422, f"ControlNet has more than {MAX_CONTROLS} units. Send fewer.", field=place[:-1])
            notes += unit.refuse_others(place)
            if unit.module.lower() in _ENCODING or names_adapter(unit.model, model_index):
                adapters.append(_adapter(unit, place, start))
            else:
                model = find_control(unit.model, checkpoint, model_index, f"{place}model")
                controls.append(_control(unit, model, place, start, notes))
    return controls, adapters


def _adapter(unit: _ControlNetUnit, place: str, start: StartPicture) -> SentAdapter:
    """The module names an image encoder, but the adapter's own shape says which one fits."""
    if unit.module.lower() not in (*_ENCODING, "none"):
        raise unsupported(f"{place}module", unit.module, f"Use {_ENCODING[0]}. Impasto has no face recognition model.")
    if _MODES.get(unit.control_mode) != "balanced":
        raise unsupported(f"{place}control_mode", unit.control_mode, "An IP-Adapter has no modes. Use 0.")
    mask = decode(unit.mask, f"{place}mask", colours=False) if unit.mask else None
    if mask and any(band.getbbox() for band in mask.convert("RGBa").split()[:3]):  # clients send a blank one
        raise unsupported(f"{place}mask", "a picture", "An IP-Adapter takes none.")
    if not (image := unit.image or start.sent):
        raise RefusedError(422, f"{place}image is missing. Send the IP-Adapter's picture.", field=f"{place}image")
    reach = {"start": unit.guidance_start, "end": unit.guidance_end}
    return SentAdapter(model=unit.model, image=[image, *unit.more_images], weight=unit.weight, **reach)


def _control(unit: _ControlNetUnit, model: Path, place: str, start: StartPicture, notes: list[str]) -> Control:
    if unit.more_images:
        raise unsupported(f"{place}image", "several pictures", "Send a unit for each.")
    if unit.control_mode not in _MODES:
        raise unsupported(f"{place}control_mode", unit.control_mode, "Use 0 (balanced), 1 (prompt) or 2 (ControlNet).")
    if unit.resize_mode not in _RESIZES:
        raise unsupported(f"{place}resize_mode", unit.resize_mode, "Use 0 (stretch), 1 (crop) or 2 (extend).")
    preprocessor = _preprocessor(unit, place, start, notes)
    kind = _type(unit, model, place)
    picture = _picture(unit, place, start, inpaints=find_control_type(kind) in MASKED_VALUES)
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


def _type(unit: _ControlNetUnit, model: Path, place: str) -> str:
    """The arithmetic that the file needs or, if that is plain, the kind of hint, which a union ControlNet is told."""
    if unit.union_control_type not in _UNION_TYPES:
        raise unsupported(f"{place}union_control_type", unit.union_control_type, f"Use {', '.join(_UNION_TYPES)}.")
    if (kind := unit.control_type or control_type_of(model)) != "plain" or unit.control_type:
        return kind
    if (module := unit.module.lower()) in _INPAINTING:
        return "inpaint"
    return _UNION_TYPES[unit.union_control_type] or ("tile" if module == "tile_resample" else kind)


def _preprocessor(unit: _ControlNetUnit, place: str, start: StartPicture, notes: list[str]) -> str:
    if (module := unit.module.lower()) not in (*_PREPROCESSORS, *_INPAINTING):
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
    is_cut = start.settings.get("only_masked") and unit.inpaint_crop_input_image
    size = start.picture.size if start.picture and is_cut else start.size
    # The pipeline crops by itself, at each pass's size, and cuts out the part that is repainted. But it would stretch
    # or extend a picture along with the source, where a unit keeps to its own mode.
    is_left = how == start.settings.get("resize_mode", "crop") == "crop"
    scale = min(given.width / size[0], given.height / size[1]) if how == "crop" else 1
    width, height = (max(1, round(scale * side)) for side in size)

    def fitted(layer: Image.Image) -> Image.Image:
        return layer if is_left else resized(layer, (width, height), how)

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
