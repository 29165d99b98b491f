"""The accepted requests: how many there may be, how far each is, and how one is stopped."""

import asyncio
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from impasto.pipeline.builds.queue import BuildReport
from impasto.pipeline.events import Note, Preview, Progress
from impasto.server.http_errors import RefusedError, as_refusal
from impasto.server.metrics import Metrics
from impasto.server.tasks import DevicePool, EncodedPicture, GenerateTask, Report, Task, TaskStarted


class ServerJob:
    """An accepted request. Only its latest progress and preview are kept, so a slow client costs no memory."""

    def __init__(self, task: Task, notes: tuple[str, ...]) -> None:
        self.task, self.notes = task, dict.fromkeys(notes)
        self.accepted = time.monotonic()
        self.began: float | None = None
        self.progress: Progress | None = None
        self.sampling: Progress | None = None
        self.preview: Preview | None = None
        self.pictures: dict[int, EncodedPicture] = {}  # keyed by seed, so that a retry adds none twice
        self.built: BuildReport | None = None
        self.failure: RefusedError | None = None
        self.stopped = self.skipping = False
        self.changed, self.ended = asyncio.Event(), asyncio.Event()
        self.runner: asyncio.Future[None] | None = None
        self._passes: dict[str, float] = {}

    @property
    def fraction(self) -> float:
        """The share of the job that is done. Each pass is weighted by its pixels."""
        if not isinstance(self.task, GenerateTask):
            return self.progress.done / max(1, self.progress.total) if self.progress else 0.0
        areas = [math.prod(size) for size in dict.fromkeys(self.task.sizes)]
        return sum(share * area for share, area in zip(self._passes.values(), areas, strict=False)) / sum(areas)

    def stop(self) -> None:
        if self.runner and not self.stopped:
            self.stopped = self.skipping or self.runner.cancel()

    def skip(self) -> None:
        """Give up the batch that is being made, and go on with those after it."""
        if self.runner and not self.stopped and not self.skipping:
            self.skipping = self.runner.cancel()

    async def result(self) -> list[EncodedPicture]:
        """Wait for the job's pictures. A job that was stopped has those that were finished by then."""
        await self.ended.wait()
        if self.failure:
            raise self.failure
        return [self.pictures[seed] for seed in sorted(self.pictures)]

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
                    self.preview = report
            case EncodedPicture():
                self.pictures[report.seed] = report
                if report.unsaved:
                    self.notes["A picture could not be saved, so it is only sent. The server's log says why."] = None
            case BuildReport():
                self.built = report
        self.changed.set()


class JobRegistry:
    def __init__(self, pool: DevicePool, capacity: int, metrics: Metrics) -> None:
        self._pool, self._capacity, self._metrics = pool, capacity, metrics
        self.all: list[ServerJob] = []  # the oldest first
        self._arriving, self._closed = 0, False
        metrics.running.set_function(lambda: len(self.running))
        metrics.waiting.set_function(lambda: len(self.all) - len(self.running))

    @property
    def running(self) -> list[ServerJob]:
        return [job for job in self.all if job.began]

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Hold a place in the queue while a request is checked, so that a full server refuses before decoding."""
        if len(self.all) + self._arriving >= self._capacity:
            text = f"The queue is full, with {self._capacity} requests. Try again shortly."
            raise RefusedError(429, text, headers={"Retry-After": "1"})
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def start(self, task: Task, client: Request, notes: tuple[str, ...] = ()) -> ServerJob:
        """Start a job, which stops if its client disconnects."""
        if self._closed:
            raise _stopping()
        job = ServerJob(task, notes)

        async def watch() -> None:
            while (await client.receive())["type"] != "http.disconnect":
                pass
            job.stop()

        self.all.append(job)
        self._run(job, task, asyncio.ensure_future(watch()))
        return job

    def close(self) -> None:
        """Stop all jobs. Clients get their finished pictures, and those with none are told to try again."""
        self._closed = True
        for job in self.all:
            job.stop()

    def _run(self, job: ServerJob, task: Task, watcher: asyncio.Future[None]) -> None:
        """Run `task`, which is the job's own or the part of it that follows a skipped batch."""
        tries = itertools.count()

        def on_report(report: Report) -> None:
            if isinstance(report, TaskStarted):
                self._metrics.retries.inc(next(tries) > 0)
                if not job.began:
                    self._metrics.wait.observe(time.monotonic() - job.accepted)
                    self._metrics.batch_requests.observe(report.batch_requests)
            job.record(report)

        def on_end(runner: asyncio.Future[None]) -> None:
            skipped, job.skipping = job.skipping and runner.cancelled() and not job.stopped, False
            if skipped and isinstance(task, GenerateTask) and (rest := task.after_batch(job.pictures)):
                self._run(job, rest, watcher)
            else:
                watcher.cancel()
                self._end(job, None if runner.cancelled() else runner.exception())

        job.runner = asyncio.ensure_future(self._pool.run(task, on_report))
        job.runner.add_done_callback(on_end)

    def _end(self, job: ServerJob, error: BaseException | None) -> None:
        job.runner = None
        self.all.remove(job)
        self._metrics.jobs.labels("failed" if error else "stopped" if job.stopped else "done").inc()
        self._metrics.images.inc(len(job.pictures))
        if job.began:
            self._metrics.run.observe(time.monotonic() - job.began)
        if error:
            job.failure = as_refusal(error)
        elif self._closed and job.stopped and not job.pictures:
            job.failure = _stopping()
        job.ended.set()
        job.changed.set()


def _stopping() -> RefusedError:
    return RefusedError(503, "The server is stopping. Send the request again once it is back.")
