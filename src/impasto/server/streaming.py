"""Streams a job's notes, progress and pictures, as lines of JSON or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from starlette.responses import StreamingResponse

from impasto.server import pictures
from impasto.server.job import ServerJob
from impasto.server.service import Service

_QUIET_SECONDS = 15  # proxies close a connection that says nothing for long
_UNBUFFERED = {"X-Accel-Buffering": "no"}


class JsonLinesResponse(StreamingResponse):
    media_type = "application/x-ndjson"


def picture_path(job_id: str, number: int) -> str:
    return f"/impasto/v1/jobs/{job_id}/pictures/{number}.png"


async def changes(job: ServerJob) -> AsyncIterator[bool]:
    """Yields at once, whenever the job changes, and last when it has ended. True means that all has been quiet."""
    is_quiet = False
    while True:
        changed, ended = job.changed, job.ended.is_set()
        yield is_quiet
        if ended:
            return
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(changed.wait(), _QUIET_SECONDS)
        is_quiet = not changed.is_set()


def server_sent(messages: AsyncIterator[dict[str, Any] | None], *, named: bool) -> StreamingResponse:
    """If events are `named`, each has its type as its name. None only keeps the connection open."""

    async def events() -> AsyncIterator[str]:
        async for each in messages:
            name = f"event: {each['type']}\n" if each and named else ""
            yield f"{name}data: {json.dumps(each)}\n\n" if each else ":\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers=_UNBUFFERED)


async def messages_of(job: ServerJob, service: Service) -> AsyncIterator[dict[str, Any]]:
    reporter = _JobReporter(job, service)
    async for is_quiet in changes(job):
        for message in list(reporter.new_messages(repeat_progress=is_quiet)):  # the job goes on while one is sent
            yield message
            if message["type"] in ("done", "error"):
                return


def stream(job: ServerJob, service: Service) -> JsonLinesResponse:
    lines = (json.dumps(message) + "\n" async for message in messages_of(job, service))
    return JsonLinesResponse(lines, headers=_UNBUFFERED)


class _JobReporter:
    """Turns a job's state into the messages that the client has not been sent yet."""

    def __init__(self, job: ServerJob, service: Service) -> None:
        self._job, self._for_client = job, service.for_client
        self._notes = self._pictures = self._saved = 0
        self._progress: object = ()
        self._preview: object = None

    def new_messages(self, *, repeat_progress: bool = False) -> Iterator[dict[str, Any]]:
        job, progress = self._job, self._job.progress
        for text in islice(job.notes, self._notes, None):
            yield {"type": "note", "text": self._for_client(text)}
        if repeat_progress or (progress is not self._progress and (progress or not job.ended.is_set())):
            counts = {"done": progress.done, "total": progress.total} if progress else {"done": 0, "total": 1}
            task = self._for_client(progress.task) if progress else "Waiting"
            yield {"type": "progress", "task": task, **counts, "fraction": job.fraction}
        if job.preview and job.preview is not self._preview:
            yield {"type": "preview", "image": pictures.preview_base64(job.preview.image)}
        for number, saved in islice(job.saved.items(), self._saved, None) if not job.has_client else ():
            assert job.stored
            path, seed = picture_path(job.id, number), job.stored.seed_of(number)
            yield {"type": "picture", "path": path, "seed": seed, "parameters": saved.parameters}
        for each in islice(job.pictures.values(), self._pictures, None) if job.has_client else ():
            image = pictures.as_base64(each.data)
            yield {"type": "picture", "image": image, "seed": each.seed, "parameters": each.parameters}
        self._notes, self._pictures, self._saved = len(job.notes), len(job.pictures), len(job.saved)
        self._progress, self._preview = progress, job.preview
        if job.ended.is_set():
            yield from self._ending()

    def _ending(self) -> Iterator[dict[str, Any]]:
        job = self._job
        for engine, built, seconds, _ in job.built.engines if job.built else ():
            names = {"name": engine.name, "architecture": engine.target.architecture}
            yield {"type": "engine", **names, "built": built, "seconds": seconds}
        for subject, message in job.built.failures if job.built else ():
            yield {"type": "failure", "subject": self._for_client(subject), "text": self._for_client(message)}
        if job.failure:
            yield {"type": "error", "status": job.failure.status_code, "text": self._for_client(job.failure.detail)}
        else:
            yield {"type": "done", "interrupted": job.stopped}
