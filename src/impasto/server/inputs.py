"""The routes that say how the server reads a picture. The page asks them, so that it needs no rules of its own."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter
from PIL import Image
from pydantic import BaseModel, ConfigDict

from impasto.checkpoints.model_folder import ModelEntry, matches
from impasto.checkpoints.sources import NamedFile
from impasto.checkpoints.usual_folders import Kind
from impasto.pipeline.images.mask import read_mask
from impasto.pipeline.images.read import on_white
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import restore
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import schedule_label
from impasto.server import pictures
from impasto.server.model_index import ModelIndex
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
    with service.jobs.reserve(client):
        return await service.validator.run(lambda: _settings(body.image, service.model_index))


def _settings(image: str, model_index: ModelIndex) -> dict[str, Any]:
    recipe, found = Recipe.of(pictures.decode(image, "image"), "The picture"), dict[Path, ModelEntry]()

    def find(kind: Kind, file: NamedFile) -> Path | None:
        """Only hashes that are known count, since a client must not make the server read every model."""
        entries = model_index.entries(kind)
        named = matches(file.digest or "", entries) or matches(file.name, entries)
        if len(named) != 1:
            return None
        found[path := named[0].path or Path()] = named[0]  # the demo model has no path
        return path

    def spelled(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [spelled(name, each) for each in value]
        if isinstance(value, Path):
            return found[value].name if name == "hires_upscaler" else found[value].file
        labels = {"sampler": lambda own: find_sampler(own).label, "scheduler": schedule_label, "seed": str}
        name = name.removeprefix("hires_")
        return labels[name](value) if name in labels else value  # a seed can have more digits than JSON readers keep

    restored = restore(recipe, {"image": None} if recipe.is_from_image else {}, find)
    left = {key: value for key, value in recipe.fields.items() if key in restored.missing or key in recipe.units}
    return {
        "prompt": recipe.prompt,
        "negative_prompt": recipe.negative_prompt,
        "settings": {name: spelled(name, value) for name, value in restored.values.items()},
        "fields": {name: f"{key}: {recipe.fields.get(key, key)}" for name, key in restored.keys.items()},
        "unrestored": [f"{key}: {value}" for key, value in {**left, **restored.unrepeated}.items()],
    }
