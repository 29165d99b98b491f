"""OpenAI's image routes."""

import time
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from impasto.pipeline import request as pipeline
from impasto.server import pictures
from impasto.server.fields import OwnFields
from impasto.server.http_errors import AsciiJsonResponse, RefusedError
from impasto.server.model_index import ModelChoice, ModelEntry
from impasto.server.service import Service, ServiceDep
from impasto.server.tasks import Format, GenerateTask, OutputOptions
from impasto.server.validation import ParsedRequest

router = APIRouter(prefix="/v1", tags=["OpenAI"])
_MOST_AT_ONCE = 4


class ImageGeneration(OwnFields):
    HARMLESS: ClassVar = ("user", "safety_identifier", "moderation")
    NEUTRAL: ClassVar = {"quality": ("auto", "standard"), "background": ("auto", "opaque")}

    prompt: str
    model: str = Field("", description="A checkpoint. Default: the one in use.")
    n: Annotated[int, Field(ge=1)] = 1
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100

    # These fields are not OpenAI's. Those that are left out take the model's defaults.
    negative_prompt: str = ""
    seed: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    sampler: str | None = None
    scheduler: str | None = None


@router.post("/images/generations")
async def generate_images(body: ImageGeneration, service: ServiceDep, client: Request) -> AsciiJsonResponse:
    """The server keeps no pictures, so a `url` is a data URI. After an interrupt there may be fewer than `n`."""
    job = await service.start_job(lambda: _parse_body(body, service), client)
    made = [pictures.as_base64(each.data) for each in await job.result()]
    if not made:
        raise RefusedError(409, "The job was interrupted.", headers={"X-Should-Retry": "false"})
    prefix = f"data:image/{body.output_format};base64," if body.response_format == "url" else ""
    assert isinstance(job.task, GenerateTask)
    return AsciiJsonResponse(
        {
            "created": int(time.time()),
            "data": [{body.response_format: prefix + each} for each in made],
            "output_format": body.output_format,
            "size": "{}x{}".format(*job.task.sizes[0]),
        }
    )


@router.get("/models")
def list_models(service: ServiceDep) -> dict[str, Any]:
    return {"object": "list", "data": [_model(entry) for entry in service.model_index.entries("checkpoint")]}


@router.get("/models/{model:path}")
def get_model(model: str, service: ServiceDep) -> dict[str, Any]:
    return _model(service.model_index.find("checkpoint", model, "model"))


def _model(entry: ModelEntry) -> dict[str, Any]:
    return {"id": entry.name, "object": "model", "created": 0, "owned_by": "impasto"}


def _parse_body(body: ImageGeneration, service: Service) -> ParsedRequest:
    body.refuse_others()
    options = service.options
    model = service.model_index.find("checkpoint", body.model, "model") if body.model else options.model
    width, height = (None, None) if body.size == "auto" else map(int, body.size.split("x"))
    own = body.model_dump(include={"prompt", "negative_prompt", "seed", "steps", "cfg_scale", "sampler", "scheduler"})
    request = pipeline.Request(
        width=width, height=height, count=body.n, batch_size=min(body.n, _MOST_AT_ONCE), **own, **body.own_settings()
    )
    choice = body.model_choice(options.choice if model == options.model else ModelChoice(model), service.model_index)
    return ParsedRequest(choice, request, OutputOptions(body.output_format, body.output_compression))
