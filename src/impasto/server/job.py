"""One accepted request: how far it is, what it has made, and how it is stopped."""

import asyncio
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, TypeVar

from impasto.pipeline.builds.queue import BuildReport
from impasto.pipeline.events import Note, Preview, Progress
from impasto.server.http_errors import RefusedError
from impasto.server.job_store import Status, StoredJob, StoredPicture
from impasto.server.request_log import current_entry
from impasto.server.tasks import EncodedPicture, GenerateTask, Report, Task, TaskStarted

MOST_PREVIEWS = 3

T = TypeVar("T")


class ServerJob:
    """Only a job's latest progress and previews are kept, so a slow client costs no memory."""

    def __init__(self, owner: str, task: Task | None, notes: Iterable[str] = ()) -> None:
        """A job from the store has no task until its turn."""
        self.id, self.owner, self.task, self.notes = secrets.token_hex(12), owner, task, dict.fromkeys(notes)
        self.request_id = current_entry().id
        self.label = ""  # the client's own name for it
        self.rebuild: Callable[[], Coroutine[Any, Any, GenerateTask]] | None = None  # gives the task with its pictures
        self.body_bytes = 0  # of the request, if that stays in memory
        self.has_client = False  # whether a request waits for it; otherwise it outlasts this process
        self.stored: StoredJob | None = None
        self.saved: dict[int, StoredPicture] = {}  # by number
        self.accepted = time.monotonic()
        self.began: float | None = None
        self.progress: Progress | None = None
        self.sampling: Progress | None = None
        self.previews: deque[Preview] = deque(maxlen=MOST_PREVIEWS)
        self.preview_count = 0
        self.pictures: dict[int, EncodedPicture] = {}  # by number, so that a retry adds none twice
        self.built: BuildReport | None = None
        self.failure: RefusedError | None = None
        self.stopped = self.skipping = False
        self.suspended = False  # whether it was stopped because the server is stopping
        self.changed, self.ended = asyncio.Event(), asyncio.Event()
        self._runner: asyncio.Future[Any] | None = None
        self._passes: dict[str, float] = {}

    @staticmethod
    def of(stored: StoredJob) -> "ServerJob":
        job = ServerJob(stored.owner, None, stored.outcome.get("notes", ()))
        job.id, job.stored = stored.id, stored
        job.saved = {picture.number: picture for picture in stored.pictures}
        job.stopped = stored.status == "cancelled"
        if error := stored.outcome.get("error"):
            job.failure = RefusedError(error["status"], error["text"])
        return job

    @property
    def status(self) -> Status:
        """The status with which the job ends."""
        return "failed" if self.failure else "cancelled" if self.stopped else "done"

    @property
    def batch(self) -> Hashable:
        """Jobs for which this is equal can share a batch."""
        task = self.task
        return (task.model_ref, task.key) if isinstance(task, GenerateTask) and task.key else self

    @property
    def images(self) -> int:
        return self.task.count if isinstance(self.task, GenerateTask) else 1

    @property
    def preview(self) -> Preview | None:
        return self.previews[-1] if self.previews else None

    @property
    def fraction(self) -> float:
        """The share of the job that is done. Each pass is weighted by its pixels."""
        if not isinstance(self.task, GenerateTask):
            return self.progress.done / max(1, self.progress.total) if self.progress else 0.0
        areas = [math.prod(size) for size in dict.fromkeys(self.task.sizes)]
        return sum(share * area for share, area in zip(self._passes.values(), areas, strict=False)) / sum(areas)

    @property
    def seconds_left(self) -> float:
        elapsed = time.monotonic() - self.began if self.began else 0.0
        return elapsed / done - elapsed if (done := self.fraction) else 0.0

    async def stoppable(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Do a part of the job's work. It gives None if it is stopped or skipped."""
        if self.stopped:
            work.close()
            return None
        runner = self._runner = asyncio.ensure_future(work)
        await asyncio.wait([runner])
        self._runner = None
        return None if runner.cancelled() else runner.result()

    def stop(self, *, suspend: bool = False) -> None:
        if not self.stopped and not self.ended.is_set():
            self.stopped, self.suspended = True, suspend
            if self._runner and not self.skipping:
                self._runner.cancel()

    def skip(self) -> None:
        """Give up the batch that is being made, and go on with those after it."""
        if self._runner and self.began and not self.stopped and not self.skipping:
            self.skipping = self._runner.cancel()

    async def result(self) -> list[EncodedPicture]:
        """Wait for the job's pictures. A job that was stopped has those that were finished by then."""
        await self.ended.wait()
        if self.failure:
            raise self.failure
        return [self.pictures[number] for number in sorted(self.pictures)]

    def record(self, report: Report) -> None:
        match report:
            case TaskStarted():
                self.began = self.began or time.monotonic()
            case Note():
                self.notes[report.text] = None
            case Progress():
                self.progress = report
                if report.task.startswith("Sampling"):
                    self.sampling, self._passes[report.task] = report, report.done / report.total
            case Preview():
                if self.preview is None or self.preview.done != report.done:  # keep a batch's first
                    self.previews.append(report)
                    self.preview_count += 1
            case EncodedPicture():
                self.pictures[report.number] = report
            case BuildReport():
                self.built = report
        self.announce()

    def announce(self) -> None:
        """Wake all who follow the job. Each takes `changed` before it looks, and so misses nothing."""
        self.changed.set()
        self.changed = asyncio.Event()
