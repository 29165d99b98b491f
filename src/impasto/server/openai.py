"""OpenAI's image routes."""

import time
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from impasto.pipeline import request as pipeline
from impasto.server import pictures
from impasto.server.fields import Fields
from impasto.server.http_errors import Json, RefusedError
from impasto.server.model_index import Entry
from impasto.server.service import Served, Service
from impasto.server.tasks import Drawing, Finish, Format
from impasto.server.validation import Wish

router = APIRouter(prefix="/v1", tags=["OpenAI"])
_MOST_AT_ONCE = 4


class ImageGeneration(Fields):
    HARMLESS: ClassVar = ("user", "safety_identifier", "moderation")
    NEUTRAL: ClassVar = {"quality": ("auto", "standard"), "background": ("auto", "opaque")}

    prompt: str
    model: str = Field("", description="A checkpoint. Default: the one in use.")
    n: Annotated[int, Field(ge=1)] = 1
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100

    # Not OpenAI's. What is left out is up to the model.
    negative_prompt: str = ""
    seed: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    sampler: str | None = None
    scheduler: str | None = None


@router.post("/images/generations")
async def generate_images(body: ImageGeneration, service: Served, client: Request) -> Json:
    """The server keeps no pictures, so a `url` is a data URI. After an interrupt there may be fewer than `n`."""
    job = await service.draw(lambda: _wish(body, service), client)
    made = [pictures.as_base64(each.data) for each in await job.result()]
    if not made:
        raise RefusedError(409, "The job was interrupted.", headers={"X-Should-Retry": "false"})
    prefix = f"data:image/{body.output_format};base64," if body.response_format == "url" else ""
    assert isinstance(job.task, Drawing)
    return Json(
        {
            "created": int(time.time()),
            "data": [{body.response_format: prefix + each} for each in made],
            "output_format": body.output_format,
            "size": "{}x{}".format(*job.task.sizes[0]),
        }
    )


@router.get("/models")
def list_models(service: Served) -> dict[str, Any]:
    return {"object": "list", "data": [_model(entry) for entry in service.collection.entries("checkpoint")]}


@router.get("/models/{model:path}")
def get_model(model: str, service: Served) -> dict[str, Any]:
    return _model(service.collection.find("checkpoint", model, "model"))


def _model(entry: Entry) -> dict[str, Any]:
    return {"id": entry.name, "object": "model", "created": 0, "owned_by": "impasto"}


def _wish(body: ImageGeneration, service: Service) -> Wish:
    body.refuse_others()
    options = service.options
    model = service.collection.find("checkpoint", body.model, "model") if body.model else options.model
    width, height = (None, None) if body.size == "auto" else map(int, body.size.split("x"))
    own = body.model_dump(include={"prompt", "negative_prompt", "seed", "steps", "cfg_scale", "sampler", "scheduler"})
    request = pipeline.Request(width=width, height=height, count=body.n, batch_size=min(body.n, _MOST_AT_ONCE), **own)
    vae = options.vae if model == options.model else None
    return Wish(model, vae, request, Finish(body.output_format, body.output_compression))
