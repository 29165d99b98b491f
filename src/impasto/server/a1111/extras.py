"""A1111's route that enlarges a picture."""

import html
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from PIL import Image
from pydantic import Field

from impasto.checkpoints.loading import open_upscaler
from impasto.pipeline.events import Picture
from impasto.pipeline.images.resize import Size
from impasto.pipeline.upscaler import MAX_SCALE
from impasto.server import pictures
from impasto.server.config import MAX_INPUT_PIXELS
from impasto.server.fields import RequestBody
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelIndex
from impasto.server.service import ServiceDep
from impasto.server.tasks import OutputOptions, UpscaleTask
from impasto.server.users import ClientDep

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])
_FILTERS = {"none": Image.Resampling.LANCZOS, "lanczos": Image.Resampling.LANCZOS, "nearest": Image.Resampling.NEAREST}


class Enlargement(RequestBody):
    HARMLESS: ClassVar = ("show_extras_results", "codeformer_weight", "upscale_first", "upscaler_2")
    NEUTRAL: ClassVar = dict.fromkeys(("gfpgan_visibility", "codeformer_visibility"), (0,))
    IGNORES_UNKNOWN: ClassVar = True

    image: str
    resize_mode: Literal[0, 1] = Field(0, description="0 enlarges by upscaling_resize, and 1 to the width and height.")
    upscaling_resize: Annotated[float, Field(gt=0, le=MAX_SCALE)] = 2
    upscaling_resize_w: Annotated[int, Field(ge=0, le=1 << 16)] = 512
    upscaling_resize_h: Annotated[int, Field(ge=0, le=1 << 16)] = 512
    upscaling_crop: bool = True
    upscaler_1: str = "None"

    def neutral_values(self) -> dict[str, tuple[Any, ...]]:
        blends = (self.model_extra or {}).get("upscaler_2", "None") not in ("None", "")
        return {**self.NEUTRAL, **({"extras_upscaler_2_visibility": (0,)} if blends else {})}


@router.post("/extra-single-image")
async def enlarge(body: Enlargement, service: ServiceDep, client: ClientDep) -> dict[str, str]:
    """An ESRGAN file waits for a device like any job. As in A1111, the upscaler None changes nothing."""
    body.refuse_others()
    if body.upscaler_1.lower() in _FILTERS:
        with service.jobs.reserve(client):
            data = await service.validator.run(partial(_resampled, body))
    else:
        job = await service.start_task(partial(_task, body, service.model_index), client)
        if not (made := await job.result()):
            raise RefusedError(409, "The job was interrupted.")
        data = made[0].data
    return {
        "image": pictures.as_base64(data),
        "html_info": f"<p>Postprocess upscaler: {html.escape(body.upscaler_1)}</p>",
    }


def _resampled(body: Enlargement) -> bytes:
    image, name = pictures.decode(body.image, "image"), body.upscaler_1.lower()
    scale, size = (1.0, image.size) if name == "none" else _target(body, image.size)
    if image.getchannel("A").getextrema() == (255, 255):
        image = image.convert("RGB")
    image = image.resize(_scaled(image.size, scale), _FILTERS[name])
    return pictures.encode(Picture(image, 0, image.info.get("parameters", "")), OutputOptions(size=size)).data


def _task(body: Enlargement, model_index: ModelIndex) -> UpscaleTask:
    path = model_index.find("upscaler", body.upscaler_1, "upscaler_1").path
    assert path is not None
    open_upscaler(path)
    scale, size = _target(body, pictures.decode(body.image, "image").size)
    return UpscaleTask(path, body.image, max(1, scale), OutputOptions(size=size))


def _target(body: Enlargement, own: Size) -> tuple[float, Size]:
    """The factor, and the size after cropping."""
    asked = (max(1, body.upscaling_resize_w), max(1, body.upscaling_resize_h))
    scale = max(asked[0] / own[0], asked[1] / own[1]) if body.resize_mode else body.upscaling_resize
    width, height = _scaled(own, scale)
    if width * height > MAX_INPUT_PIXELS:
        raise RefusedError(422, f"{width}x{height} is above this server's {MAX_INPUT_PIXELS:,} pixels. Ask for less.")
    return scale, asked if body.resize_mode and body.upscaling_crop else (width, height)


def _scaled(size: Size, scale: float) -> Size:
    return max(1, int(size[0] * scale + 1e-6)), max(1, int(size[1] * scale + 1e-6))
