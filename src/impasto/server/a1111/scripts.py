"""The scripts of A1111 and Forge. Each one's arguments stand for fields of a request, and are rewritten as those."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from impasto.pipeline.request import MAX_HIRES_SCALE
from impasto.server.a1111.bodies import Blur, Generation, OptionalSide, Side
from impasto.server.http_errors import RefusedError, invalid, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.pictures import decode

CONTROLNET = "controlnet"
_OUTPAINTING_STEP = 64
_Direction = Literal["left", "up", "right", "down"]

ScriptT = TypeVar("ScriptT", bound="_Script")


class _Script(BaseModel):
    """The fields are the script's arguments in their order, with its defaults."""

    model_config = ConfigDict(allow_inf_nan=False)
    FIXED: ClassVar[tuple[str, ...]] = ()  # the arguments of which Impasto has only the default

    @classmethod
    def of(cls: type[ScriptT], arguments: Sequence[Any], place: str) -> ScriptT:
        given = {name: value for name, value in zip(cls.model_fields, arguments, strict=False) if value is not None}
        try:
            script = cls.model_validate(given)
        except ValidationError as error:
            raise invalid(error.errors(), place) from None
        for name in cls.FIXED:
            if (value := getattr(script, name)) != (usual := cls.model_fields[name].default):
                raise unsupported(f"{place}.{name}", value, f"Send {usual}.")
        return script

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        """The fields that it stands for. None takes one out."""
        raise NotImplementedError


class _SdUpscale(_Script):
    info: Any = None
    overlap: OptionalSide = 64
    upscaler: Annotated[int, Field(ge=0)] | str = 0
    scale: Annotated[float, Field(ge=1, le=MAX_HIRES_SCALE)] = 2

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        side, names = min(body.width, body.height), upscaler_names(model_index)
        if body.width != body.height:
            notes.append(f"Tiles are square, so they have the shorter side, {side}.")
        if isinstance(name := self.upscaler, int):
            if name >= len(names):
                raise unsupported("script_args.upscaler", name, "Use a name or a place in /sdapi/v1/upscalers.")
            name = names[name]
        tiling: dict[str, Any] = {"tile_size": side, "tile_overlap": min(self.overlap, side // 2)}
        tiling |= {"width": None, "height": None, "denoising_strength": body.denoising_strength}
        if name.lower() == "none":
            return tiling
        if body.mask:
            raise unsupported("mask", "a picture", "SD upscale redraws all of the picture. Leave it out.")
        return tiling | {
            **{"init_images": None, "firstpass_image": body.init_images[0], "enable_hr": True},
            **{"hr_scale": self.scale, "hr_upscaler": name},
            "hr_second_pass_steps": min(body.steps, int(body.denoising_strength * body.steps) + 1),  # as img2img runs
        }


def _outpainting(
    body: Generation, pixels: int, blur: int, directions: Sequence[str], notes: list[str]
) -> dict[str, Any]:
    """As in both scripts, a side that grows ends as a multiple of 64, and opposite margins share what that adds."""
    size, margins = decode(body.init_images[0], "init_images").size, [0] * 4
    for axis, pair in enumerate((("left", "right"), ("up", "down"))):
        before, after = (pixels * (each in directions) for each in pair)
        if wanted := before + after:
            added = wanted + -(size[axis] + wanted) % _OUTPAINTING_STEP
            margins[axis] = before * added // wanted
            margins[axis + 2] = added - margins[axis]
    notes.append("All new sides are painted in one pass, from the colours next to them, so the result is not A1111's.")
    return {"outpaint": margins, "mask_blur": blur, "mask": None, "denoising_strength": body.denoising_strength}


class _OutpaintingMk2(_Script):
    info: Any = None
    pixels: Side = 128
    mask_blur: Blur = 8
    direction: list[_Direction] = ["left", "up", "right", "down"]

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        return _outpainting(body, self.pixels, self.mask_blur, self.direction, notes)


class _PoorMansOutpainting(_Script):
    FIXED: ClassVar = ("inpainting_fill",)

    pixels: Side = 128
    mask_blur: Blur = 4
    inpainting_fill: int = 0
    direction: list[_Direction] = ["left", "up", "right", "down"]

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        return _outpainting(body, self.pixels, self.mask_blur, self.direction, notes)


class _PerturbedAttention(_Script):
    FIXED: ClassVar = ("attenuation", "start", "end")

    enabled: bool = False
    scale: float = 3
    attenuation: float = 0
    start: float = 0
    end: float = 1

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        return {"pag_scale": self.scale}


class _FreeU(_Script):
    FIXED: ClassVar = ("start", "end")

    enabled: bool = False
    b1: float = 1.01
    b2: float = 1.02
    s1: float = 0.99
    s2: float = 0.95
    start: float = 0
    end: float = 1

    def fields(self, body: Generation, model_index: ModelIndex, notes: list[str]) -> dict[str, Any]:
        return {"freeu": (self.b1, self.b2, self.s1, self.s2), "freeu_version": 2}


# By their names in lower case. The first are for img2img's `script_name`, and the others for `alwayson_scripts`.
SELECTABLE: dict[str, type[_Script]] = {
    "sd upscale": _SdUpscale,
    "outpainting mk2": _OutpaintingMk2,
    "poor man's outpainting": _PoorMansOutpainting,
}
ALWAYS_ON: dict[str, type[_Script]] = {
    "perturbedattentionguidance integrated": _PerturbedAttention,
    "freeu integrated (sd 1.x, sd 2.x, sdxl)": _FreeU,
    "freeu integrated": _FreeU,  # its name in earlier Forges
}


def upscaler_names(model_index: ModelIndex) -> list[str]:
    """In A1111's order, since SD upscale takes a place in this list."""
    return ["None", "Lanczos", "Nearest", *(entry.name for entry in model_index.entries("upscaler"))]


def without_scripts(body: Generation, model_index: ModelIndex, notes: list[str]) -> Generation:
    """The body with fields in place of all scripts but ControlNet. Any that Impasto lacks must be switched off."""
    scripts = [_selected(body)] if body.script_name else []
    for name, settings in body.alwayson_scripts.items():
        place, arguments = f"alwayson_scripts.{name[:50]}", settings.get("args", [])
        if name.lower() == CONTROLNET or not arguments or arguments[0] is False:
            continue
        if name.lower() not in ALWAYS_ON:
            raise RefusedError(422, f"{place} is not supported. /sdapi/v1/scripts lists those that are.", field=place)
        if arguments[0]:  # each one's first argument switches it on
            scripts.append(ALWAYS_ON[name.lower()].of(arguments, place))
    for script in scripts:
        try:
            body = body.model_validate(body.model_dump(exclude_unset=True) | script.fields(body, model_index, notes))
        except ValidationError as error:
            raise invalid(error.errors()) from None
    return body


def _selected(body: Generation) -> _Script:
    if not (kind := SELECTABLE.get(body.script_name.lower())) or not body.init_images:
        raise unsupported("script_name", body.script_name, f"The scripts are img2img's: {', '.join(SELECTABLE)}.")
    return kind.of(body.script_args, "script_args")
