"""The routes of jobs that outlast their request and the server's process. A user finds only their own."""

import asyncio
import hashlib
import json
from functools import cache, partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel, Field
from starlette.responses import FileResponse

from impasto.server.a1111.bodies import JobBody
from impasto.server.a1111.routes import keep_overrides
from impasto.server.http_errors import AsciiJsonResponse, RefusedError
from impasto.server.job import ServerJob
from impasto.server.job_store import Idempotency, RepeatedJobError, Status, StoredJob, StoredPicture
from impasto.server.jobs import stopping
from impasto.server.service import Keeping, Service, ServiceDep
from impasto.server.streaming import JsonLinesResponse, messages_of, picture_path, server_sent, stream
from impasto.server.users import Client, ClientDep

router = APIRouter(prefix="/impasto/v1/jobs", tags=["Jobs"])

_LATEST = (1 << 63) - 1
# A picture never changes, and a browser may keep it only for the user who fetched it.
_PICTURE_CACHING = {"Cache-Control": "private, max-age=86400, immutable", "Vary": "Authorization, Cookie"}


class JobFailure(BaseModel):
    status: int
    text: str


class JobView(BaseModel):
    id: str
    status: Status
    progress: float = Field(description="From 0 to 1.")
    pictures: list[str] = Field(description="Paths on this server.")
    seeds: list[int] = Field(description="Each picture's.")
    parameters: list[str] = Field(description="Each picture's settings, as its PNG has them.")
    notes: list[str]
    error: JobFailure | None
    model: str
    prompt: str
    negative_prompt: str
    width: int
    height: int
    seed: int
    variation_seed: int | None = Field(description="The first picture's, if they are variations.")
    count: int
    tries: int
    created: float = Field(description="Seconds since 1970.")
    ended: float | None


class JobList(BaseModel):
    jobs: list[JobView]
    next: str | None = Field(description="The `before` of the next page, if there is one.")
    used_bytes: int
    quota_bytes: int


@router.post("", status_code=202, response_model=JobView)
async def submit(
    body: JobBody,
    service: ServiceDep,
    client: ClientDep,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Response:
    """Accepts a job. Sent again with the same Idempotency-Key, it gives the same job."""
    owner, idempotency = client.user.id, None
    try:
        if idempotency_key:
            idempotency = Idempotency(idempotency_key, await asyncio.to_thread(_digest, body))
            await asyncio.to_thread(service.store.refuse_repeat, owner, idempotency)
        settled = cache(partial(body.settled, service.options[client.user.name], service.model_index))
        job = await service.start_job(lambda: service.parse_job(settled()), client, Keeping(settled, idempotency))
        stored = job.stored
        await keep_overrides(body, service, client)
    except RepeatedJobError as repeated:
        await asyncio.to_thread(service.store.flush)  # the first request may still be waiting for the disk
        stored = await _find(repeated.job_id, service, client)
    assert stored
    return AsciiJsonResponse(_view(stored, service, client), 202, {"Location": f"{router.prefix}/{stored.id}"})


@router.get("", response_model=JobList)
async def list_jobs(
    service: ServiceDep,
    client: ClientDep,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    before: Annotated[int, Query(ge=0, le=_LATEST, description="The `next` of the page before.")] = _LATEST,
) -> Response:
    """The user's jobs, the newest first."""
    store, owner = service.store, client.user.id
    found, used = await asyncio.to_thread(
        lambda: (store.newest(owner, limit + 1, before, status), store.used_bytes(owner))
    )
    jobs, following = [_view(each, service, client) for each in found[:limit]], found[limit:]
    page = {"jobs": jobs, "next": str(found[limit - 1].created) if following else None}
    return AsciiJsonResponse({**page, "used_bytes": used, "quota_bytes": store.quota})


@router.get("/{job_id}", response_model=JobView)
async def get_job(job_id: str, service: ServiceDep, client: ClientDep) -> Response:
    return AsciiJsonResponse(_view(await _find(job_id, service, client), service, client))


@router.delete("/{job_id}", response_model=JobView)
async def cancel_job(job_id: str, service: ServiceDep, client: ClientDep, forget: bool = False) -> Response:
    """Cancels a job, which keeps its finished pictures. With `forget`, the job and its pictures are deleted too."""
    if job := _live(job_id, service, client):
        job.stop()
        await job.ended.wait()
    stored = await _find(job_id, service, client)
    if stored.status in ("queued", "running"):  # the server has put it back for its next start
        await asyncio.to_thread(service.store.finish, stored, "cancelled", {})
        stored = await _find(job_id, service, client)
    if forget:
        await asyncio.to_thread(service.store.delete, client.user.id, job_id)
    return AsciiJsonResponse(_view(stored, service, client))


@router.get("/{job_id}/events", response_class=JsonLinesResponse)
async def follow_job(job_id: str, service: ServiceDep, client: ClientDep) -> Response:
    """What the job has done so far, and then the rest as it happens. Hanging up does not stop it.

    The events are lines of JSON or, with `Accept: text/event-stream`, server-sent events.
    """
    if not (job := _live(job_id, service, client)) or job.has_client:
        if job:  # its own request gets the stream of pictures, so this one tells only how it ended
            await job.ended.wait()
        job = ServerJob.of(stored := await _find(job_id, service, client))
        if stored.status in ("queued", "running"):
            raise stopping()
        job.ended.set()
    if "text/event-stream" in client.request.headers.get("accept", ""):
        return server_sent(messages_of(job, service), named=False)
    return stream(job, service)


@router.get("/{job_id}/pictures/{number}.png", response_class=FileResponse)
async def get_picture(job_id: str, number: int, service: ServiceDep, client: ClientDep) -> Response:
    path = service.store.folder / _picture(await _find(job_id, service, client), number).file
    if not path.is_file():
        raise RefusedError(410, "This picture's file has been removed from the server.")
    return FileResponse(path, media_type="image/png", headers=_PICTURE_CACHING)


@router.delete("/{job_id}/pictures/{number}.png")
async def delete_picture(job_id: str, number: int, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """Deletes a picture of a job that has ended. The job goes with its last one."""
    _picture(stored := await _find(job_id, service, client), number)
    if stored.status in ("queued", "running"):
        raise RefusedError(409, "This picture's job has not ended. Wait for it, or cancel it.")
    await asyncio.to_thread(service.store.delete, client.user.id, job_id, number)
    return {}


def _digest(body: JobBody) -> str:
    return hashlib.sha256(json.dumps(body.model_dump(exclude_unset=True), sort_keys=True).encode()).hexdigest()


async def _find(job_id: str, service: Service, client: Client) -> StoredJob:
    return await asyncio.to_thread(service.store.find, client.user.id, job_id)


def _live(job_id: str, service: Service, client: Client) -> ServerJob | None:
    return next((job for job in service.jobs.of(client.user) if job.id == job_id and job.stored), None)


def _picture(stored: StoredJob, number: int) -> StoredPicture:
    if picture := next((each for each in stored.pictures if each.number == number), None):
        return picture
    raise RefusedError(404, "This job has no such picture.")


def _view(stored: StoredJob, service: Service, client: Client) -> dict[str, Any]:
    live = _live(stored.id, service, client) if stored.status in ("queued", "running") else None
    return {
        "id": stored.id,
        "status": stored.status,
        "progress": live.fraction
        if live
        else len(stored.pictures) / stored.summary["count"]
        if stored.status != "done"
        else 1.0,
        "pictures": [picture_path(stored.id, each.number) for each in stored.pictures],
        "seeds": [stored.seed_of(each.number) for each in stored.pictures],
        "parameters": [each.parameters for each in stored.pictures],
        "notes": list(map(service.for_client, live.notes)) if live else stored.outcome.get("notes", []),
        "error": stored.outcome.get("error"),
        "variation_seed": None,
        **stored.summary,
        "tries": stored.tries,
        "created": stored.created / 1e6,
        "ended": stored.outcome.get("ended"),
    }
