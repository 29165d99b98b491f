"""The routes that say how the server reads a picture. The page asks them, so that it needs no rules of its own."""

from typing import Any

from fastapi import APIRouter
from PIL import Image
from pydantic import BaseModel, ConfigDict

from impasto.pipeline.images.mask import read_mask
from impasto.pipeline.images.read import on_white
from impasto.server import pictures
from impasto.server.recipes import read_recipe, settings_of
from impasto.server.service import ServiceDep
from impasto.server.users import ClientDep

router = APIRouter(prefix="/impasto/v1", tags=["Impasto"])
_PREVIEW_SIDE = 2048


class SentPicture(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image: str


class SentSource(SentPicture):
    mask: str = ""


@router.post("/source")
async def read_source(body: SentSource, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """A picture's size, and it or its mask as img2img would read it, in a PNG of at most 2048 pixels a side."""

    def read() -> dict[str, Any]:
        image = on_white(pictures.decode(body.image, "image"))
        shown = read_mask(pictures.decode(body.mask, "mask", colours=False), image)[0] if body.mask else image
        width, height = image.size
        shown.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE), Image.Resampling.BILINEAR)
        return {"width": width, "height": height, "preview": pictures.preview_base64(shown)}

    with service.jobs.reserve(client):
        return await service.validator.run(read)


@router.post("/settings")
async def read_settings(body: SentPicture, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """The settings that a picture records, as `generate --from` reads them, with the server's names for files."""
    options, validator = service.options[client.user.name], service.validator
    with service.jobs.reserve(client):
        return await validator.run(lambda: settings_of(read_recipe(body.image), options, validator))
