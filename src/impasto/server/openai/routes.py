"""OpenAI's image routes. Their jobs are not kept, so a `url` is a data URI."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from impasto.pipeline.events import Picture, Preview
from impasto.server import pictures
from impasto.server.http_errors import AsciiJsonResponse, RefusedError, openai_error
from impasto.server.job import ServerJob
from impasto.server.model_index import ModelEntry
from impasto.server.openai.bodies import ImageEdit, ImageGeneration, read_edit
from impasto.server.openai.translate import find_model, translate_image_body
from impasto.server.service import Service, ServiceDep
from impasto.server.streaming import changes, server_sent
from impasto.server.tasks import GenerateTask, OutputOptions
from impasto.server.users import Client, ClientDep

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_EDIT_FORMS = dict.fromkeys(("multipart/form-data", "application/json"), {"schema": ImageEdit.model_json_schema()})  # noqa: RUF024
# The events require these counts, and nothing is billed here.
_NO_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


@router.post("/images/generations")
async def generate_images(body: ImageGeneration, service: ServiceDep, client: ClientDep) -> Response:
    """After an interrupt there may be fewer pictures than `n`."""
    return await _answer(body, service, client)


@router.post("/images/edits", openapi_extra={"requestBody": {"required": True, "content": _EDIT_FORMS}})
async def edit_images(service: ServiceDep, client: ClientDep) -> Response:
    """Inpainting with a mask. Without one, editing by reference if the model can, and otherwise img2img."""
    return await _answer(await read_edit(client.request), service, client)


@router.get("/models")
def list_models(service: ServiceDep) -> dict[str, Any]:
    return {"object": "list", "data": [_model(entry) for entry in service.model_index.entries("checkpoint")]}


@router.get("/models/{model:path}")
def get_model(model: str, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    return _model(find_model(model, service.options[client.user.name], service.model_index))


def _model(entry: ModelEntry) -> dict[str, Any]:
    return {"id": entry.name, "object": "model", "created": 0, "owned_by": "impasto"}


async def _answer(body: ImageGeneration, service: Service, client: Client) -> Response:
    parse = partial(translate_image_body, body, service.options[client.user.name], service.validator)
    job = await service.start_job(parse, client)
    if body.stream:
        return server_sent(_events(job, body, service), named=True)
    if not (made := await job.result()):
        raise _interrupted()
    prefix = f"data:image/{body.output_format};base64," if body.response_format == "url" else ""
    return AsciiJsonResponse(
        {
            "created": int(time.time()),
            "data": [{body.response_format: prefix + pictures.as_base64(each.data)} for each in made],
            "output_format": body.output_format,
            "size": "{}x{}".format(*made[0].size),
        }
    )


async def _events(job: ServerJob, body: ImageGeneration, service: Service) -> AsyncIterator[dict[str, Any] | None]:
    assert isinstance(job.task, GenerateTask)
    kind, size = "image_edit" if isinstance(body, ImageEdit) else "image_generation", job.task.sizes[-1]
    quality = {"standard": "medium", "hd": "high"}.get(body.quality, body.quality)

    def event(name: str, data: bytes, size: tuple[int, int], **more: object) -> dict[str, Any]:
        fields = {"output_format": body.output_format, "quality": quality, "size": "{}x{}".format(*size), **more}
        fields |= {"b64_json": pictures.as_base64(data), "background": "opaque", "created_at": int(time.time())}
        return {"type": f"{kind}.{name}", **fields}

    shown: list[Preview] = []
    sent = 0
    async for is_quiet in changes(job):
        previews, finished = list(job.previews), list(job.pictures.values())[sent:]
        for preview in [each for each in previews if each not in shown][
            : 0 if sent else body.partial_images - len(shown)
        ]:
            output = OutputOptions(body.output_format, body.output_compression, size=size)
            encoded = await asyncio.to_thread(pictures.encode, Picture(preview.image, preview.seed, ""), output)
            yield event("partial_image", encoded.data, size, partial_image_index=len(shown))
            shown.append(preview)
        for picture in finished:
            yield event("completed", picture.data, picture.size, usage=_NO_USAGE)
        sent += len(finished)
        if is_quiet:
            yield None
    if refusal := job.failure or (None if sent else _interrupted()):
        yield {"type": "error", **openai_error(refusal, service.for_client(refusal.detail))}


def _interrupted() -> RefusedError:
    return RefusedError(409, "The job was interrupted.", headers={"X-Should-Retry": "false"})
