"""Streams a job's notes, progress and pictures as lines of JSON."""

import json
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

from starlette.responses import StreamingResponse

from impasto.server import pictures
from impasto.server.jobs import ServerJob
from impasto.server.service import Service


class JsonLinesResponse(StreamingResponse):
    media_type = "application/x-ndjson"


def stream(job: ServerJob, service: Service) -> JsonLinesResponse:
    async def lines() -> AsyncIterator[str]:
        reporter, ended = _JobReporter(job, service), False
        while not ended:
            job.changed.clear()
            ended = job.ended.is_set()
            if text := "".join(json.dumps(item) + "\n" for item in reporter.new_messages()):
                yield text
            if not ended:
                await job.changed.wait()

    return JsonLinesResponse(lines(), headers={"X-Accel-Buffering": "no"})


class _JobReporter:
    """Turns a job's state into the messages that the client has not been sent yet."""

    def __init__(self, job: ServerJob, service: Service) -> None:
        self._job, self._for_client = job, service.for_client
        self._notes = self._pictures = 0
        self._progress: object = ()
        self._preview: object = None

    def new_messages(self) -> Iterator[dict[str, Any]]:
        job, progress = self._job, self._job.progress
        for text in islice(job.notes, self._notes, None):
            yield {"type": "note", "text": self._for_client(text)}
        if progress is not self._progress:
            counts = {"done": progress.done, "total": progress.total} if progress else {"done": 0, "total": 1}
            task = self._for_client(progress.task) if progress else "Waiting"
            yield {"type": "progress", "task": task, **counts, "fraction": job.fraction}
        if job.preview and job.preview is not self._preview:
            yield {"type": "preview", "image": pictures.preview_base64(job.preview.image)}
        for each in islice(job.pictures.values(), self._pictures, None):
            image = pictures.as_base64(each.data)
            yield {"type": "picture", "image": image, "seed": each.seed, "parameters": each.parameters}
        self._notes, self._pictures = len(job.notes), len(job.pictures)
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
