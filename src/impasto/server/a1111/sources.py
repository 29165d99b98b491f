"""The picture that a request starts from, and the size at which it is drawn."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.pipeline.images.resize import ResizeMode, Size
from impasto.server.a1111.bodies import Generation
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.pictures import decode, decode_mask
from impasto.server.validation import check_size

RESIZE_MODES: tuple[ResizeMode, ...] = ("stretch", "crop", "extend")  # by A1111's numbers


@dataclass(frozen=True)
class StartPicture:
    """What a request starts from: a picture, or only a size."""

    sent: str  # the picture in base64
    picture: Image.Image | None
    size: Size  # at which it is drawn, before any margins or hires fix
    settings: dict[str, Any]  # the request's keywords


def read_start(body: Generation, checkpoint: Checkpoint, notes: list[str]) -> StartPicture:
    if body.mask and not body.init_images:
        raise RefusedError(422, "A mask was sent without init_images. Send both, to img2img.", field="mask")
    field, sent = _sent(body)
    picture = decode(sent, field) if sent or body.init_images else None
    is_sized = bool(body.model_fields_set & {"width", "height"})
    settings: dict[str, Any] = {"image": picture, "outpaint": body.outpaint}
    if picture and body.outpaint:  # clients send a width and a height with everything
        left, top, right, bottom = body.outpaint
        check_size(picture.width + left + right, picture.height + top + bottom)
        mask = decode_mask(body.mask, "mask") if body.mask else None
        settings |= {"strength": body.given("denoising_strength", None), "mask": mask, "mask_blur": body.mask_blur}
        return StartPicture(sent, picture, picture.size, settings)

    follows_picture = picture and not is_sized and (body.is_hires or body.tile_size)
    size = _size(picture.size if picture and follows_picture else _asked(body, checkpoint, picture), checkpoint, notes)
    if picture or is_sized or not body.reference:
        settings |= {"width": size[0], "height": size[1]}
    if body.init_images:
        settings |= {"strength": body.given("denoising_strength", None), **_masking(body)}
    if picture and picture.size != size and not follows_picture and not settings.get("only_masked"):
        settings["resize_mode"] = RESIZE_MODES[body.resize_mode if body.init_images else 0]
    return StartPicture(sent, picture, size, settings)


def _sent(body: Generation) -> tuple[str, str]:
    """The field that holds the picture, and its text."""
    if not body.init_images:
        return "firstpass_image", body.firstpass_image if body.is_hires else ""
    if len(set(body.init_images)) > 1:
        raise unsupported("init_images", f"{len(body.init_images)} pictures", "Send each in a request of its own.")
    if body.resize_mode == len(RESIZE_MODES):
        raise unsupported("resize_mode", body.resize_mode, "Use 0 (stretch), 1 (crop) or 2 (extend).")
    return "init_images", body.init_images[0]


def _asked(body: Generation, checkpoint: Checkpoint, picture: Image.Image | None) -> Size:
    """A side that is left out is the picture's or the model's own, unless the model gets A1111's defaults."""
    if body.has_a1111_defaults(checkpoint):
        return body.width, body.height
    width, height = picture.size if picture else (checkpoint.training.native_size,) * 2
    return body.given("width", width), body.given("height", height)


def _size(asked: Size, checkpoint: Checkpoint, notes: list[str]) -> Size:
    width, height = size = rounded_down(asked[0], checkpoint), rounded_down(asked[1], checkpoint)
    check_size(*size)
    if size != asked:
        notes.append(f"The size is rounded down to {width}x{height}.")
    return size


def rounded_down(side: int, checkpoint: Checkpoint) -> int:
    step = checkpoint.architecture.size_step
    return max(step, side // step * step)


def _masking(body: Generation) -> dict[str, Any]:
    if not body.mask:
        return {}
    if body.inpainting_fill > 1:
        raise unsupported("inpainting_fill", body.inpainting_fill, "Use 0 (fill) or 1 (original).")
    return {
        "mask": decode_mask(body.mask, "mask"),
        "mask_blur": (body.mask_blur_x, body.mask_blur_y) if body.mask_blur is None else body.mask_blur,
        "invert_mask": body.inpainting_mask_invert,
        "masked_content": "original" if body.inpainting_fill else "fill",
        "only_masked": body.inpaint_full_res,
        "mask_padding": body.inpaint_full_res_padding if body.inpaint_full_res else None,
    }
