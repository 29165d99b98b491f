"""img2img's picture and mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL import Image, ImageOps

from impasto.pipeline.images.fill import filled
from impasto.pipeline.images.mask import read_mask
from impasto.pipeline.images.read import on_white
from impasto.server.a1111.bodies import Generation
from impasto.server.http_errors import unsupported
from impasto.server.pictures import decode
from impasto.server.resize import InpaintRegion, Resize, Size, feathered, region_around, resized


@dataclass(frozen=True)
class Img2ImgInput:
    """img2img's picture and mask at the job's size, and what the output needs to know of them."""

    picture: Image.Image | None = None
    mask: Image.Image | None = None
    region: InpaintRegion | None = None
    recorded: Mapping[str, object] = field(default_factory=dict)
    notes: Sequence[str] = ()


def start_picture(body: Generation) -> Image.Image:
    if len(set(body.init_images)) > 1:
        raise unsupported("init_images", f"{len(body.init_images)} pictures", "Send each in a request of its own.")
    return on_white(decode(body.init_images[0], "init_images"))


def read_source(body: Generation, whole: Image.Image, size: Size) -> Img2ImgInput:
    if body.resize_mode == 3:
        raise unsupported("resize_mode", 3, "Use 0 (stretch), 1 (crop) or 2 (extend).")
    how = Resize(body.resize_mode)
    if not body.mask:
        return Img2ImgInput(resized(whole, size, how))
    if body.inpainting_fill > 1:
        raise unsupported("inpainting_fill", body.inpainting_fill, "Use 0 (fill) or 1 (original).")

    mask, notes = read_mask(decode(body.mask, "mask", colours=False), whole)
    blur = (body.mask_blur_x, body.mask_blur_y) if body.mask_blur is None else (body.mask_blur, body.mask_blur)
    mask = feathered(ImageOps.invert(mask) if body.inpainting_mask_invert else mask, blur)
    region = region_around(whole, mask, body.inpaint_full_res_padding, size) if body.inpaint_full_res else None
    if region:
        whole, mask, how = whole.crop(region.box), region.mask, Resize.STRETCH
    picture, mask = resized(whole, size, how), resized(mask, size, how)
    recorded = {
        "Mask blur": max(blur),
        "Mask mode": "Inpaint not masked" if body.inpainting_mask_invert else None,
        "Inpaint area": "Only masked" if region else None,
        "Masked area padding": body.inpaint_full_res_padding if region else None,
        "Masked content": None if body.inpainting_fill else "fill",
    }
    return Img2ImgInput(picture if body.inpainting_fill else filled(picture, mask), mask, region, recorded, notes)
