"""Takes each accepted job through the queue, the pool and the store, to its end."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from impasto.server.config import ServerConfig
from impasto.server.fair_queue import FairQueue
from impasto.server.http_errors import RefusedError, as_refusal
from impasto.server.job import ServerJob
from impasto.server.job_store import JobStore
from impasto.server.metrics import Metrics
from impasto.server.request_log import log_line, without_prompts
from impasto.server.tasks import DevicePool, EncodedPicture, GenerateTask, Report, Task, TaskStarted
from impasto.server.users import Client, User
from impasto.server.validation import PROMPTS

_MOST_RECENT = 1024


class JobRegistry:
    def __init__(
        self,
        config: ServerConfig,
        pool: DevicePool,
        store: JobStore,
        metrics: Metrics,
        for_client: Callable[[str], str],
    ) -> None:
        self._pool, self._store, self._metrics, self._for_client = pool, store, metrics, for_client
        self._queue = FairQueue(config.max_queue, pool.devices, pool.max_batch, is_shared=len(config.access.names) > 1)
        self._background: set[asyncio.Future[Any]] = set()  # the loop holds its tasks only weakly
        self.recent: deque[tuple[str, str]] = deque(maxlen=_MOST_RECENT)  # the owners and labels of ended jobs
        self.is_closed = self.has_drawn = False
        metrics.running.set_function(lambda: len(self.running))
        metrics.waiting.set_function(lambda: len(self.all) - len(self.running))

    @property
    def all(self) -> list[ServerJob]:
        """Every user's jobs that wait or run, the oldest first. Routes ask `of` instead."""
        return self._queue.jobs

    @property
    def running(self) -> list[ServerJob]:
        return [job for job in self.all if job.began]

    def of(self, user: User) -> list[ServerJob]:
        """The user's jobs: those that run, and then those that wait, the oldest first."""
        return sorted((job for job in self.all if job.owner == user.id), key=lambda job: not job.began)

    def reserve(self, client: Client) -> AbstractContextManager[None]:
        if self.is_closed:
            raise stopping()
        return self._queue.reserve(client.user.id, client.body_bytes)

    def start(self, job: ServerJob, client: Client | None = None) -> ServerJob:
        """Start a job. One that has a client stops if that disconnects."""
        if client:
            job.has_client, job.body_bytes = True, client.body_bytes
        if self.is_closed:
            job.stop(suspend=True)
        turn, task = self._queue.enter(job), job.task
        if isinstance(task, GenerateTask) and task.holds_pictures:
            job.task, task = task.without_pictures(), task if turn.is_set() else None
        self._spawn(self._run(job, task, turn, client))
        return job

    def close(self, *, spare_running: bool = False) -> None:
        """Stop the jobs. Clients get their finished pictures, and jobs that have no client run after a restart."""
        self.is_closed = True
        for job in self.all:
            if not (spare_running and job.began):
                job.stop(suspend=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        self._background.add(future := asyncio.ensure_future(work))
        future.add_done_callback(self._background.discard)
        return future

    async def _run(self, job: ServerJob, task: Task | None, turn: asyncio.Event, client: Client | None) -> None:
        watcher, saves = self._spawn(_stop_when_gone(job, client)) if client else None, list[asyncio.Future[None]]()
        try:
            if not turn.is_set():
                await job.stoppable(turn.wait())
            if task is None and job.rebuild and (whole := await job.stoppable(job.rebuild())):
                job.task, task = whole.without_pictures(), replace(whole, key=None)  # so a crash fails no other job
            on_try = partial(self._count_try, job) if job.stored else None
            while task and not job.stopped:
                await job.stoppable(self._pool.run(task, self._reporter(job, saves), on_try))
                task = task.after_batch(job.pictures) if job.skipping and isinstance(task, GenerateTask) else None
                job.skipping = False
        except Exception as error:
            job.failure = as_refusal(error)
        if watcher:
            watcher.cancel()
        await asyncio.gather(*saves)
        await self._end(job)

    def _reporter(self, job: ServerJob, saves: list[asyncio.Future[None]]) -> Callable[[Report], None]:
        is_retry = bool(job.stored and job.stored.tries)

        def on_report(report: Report) -> None:
            nonlocal is_retry
            if isinstance(report, TaskStarted):
                self._metrics.retries.inc(is_retry)
                is_retry = True
                if not job.began:
                    self._metrics.wait.labels(_model(job)).observe(time.monotonic() - job.accepted)
                    self._metrics.batch_requests.observe(report.batch_requests)
                    self._queue.started(job)
            if isinstance(report, EncodedPicture) and job.stored:
                if report.number not in job.pictures and report.number not in job.saved:
                    saves.append(self._spawn(self._save(job, report, after=saves[-1:])))
                report = report if job.has_client else replace(report, data=b"")
            job.record(report)

        return on_report

    def _count_try(self, job: ServerJob) -> None:
        assert job.stored
        with suppress(RefusedError):  # saving its pictures will fail too, and say why
            self._store.begin_try(job.stored)

    async def _save(self, job: ServerJob, picture: EncodedPicture, after: list[asyncio.Future[None]]) -> None:
        assert job.stored
        await asyncio.gather(*after)
        try:
            saving = partial(self._store.save, job.stored, picture.number, picture.data, picture.parameters)
            job.saved[picture.number] = await asyncio.to_thread(saving)
        except Exception as error:
            if job.has_client:
                job.notes[f"A picture could not be saved, so it is only sent. {as_refusal(error).detail}"] = None
            else:
                job.failure = as_refusal(error)
                job.stop()
        job.announce()

    async def _end(self, job: ServerJob) -> None:
        if isinstance(job.task, GenerateTask) and job.pictures:
            self.has_drawn = True
            job.stopped &= len(job.pictures) < job.task.count  # the stop came too late
        is_left = job.stopped and job.suspended and not job.failure
        if is_left and job.stored and not job.has_client:
            with suppress(RefusedError):
                await asyncio.to_thread(self._store.put_back, job.stored)
            job.failure = RefusedError(503, "The server is stopping. The job goes on once it is back.")
        else:
            job.failure = stopping() if is_left and not job.pictures else job.failure
            if job.stored and not await self._record_end(job):
                self._spawn(self._record_end_later(job))
            self._count_end(job)
        self._queue.leave(job)
        self.recent.append((job.owner, job.label or job.id))
        job.rebuild = None
        job.ended.set()
        job.announce()

    async def _record_end(self, job: ServerJob) -> bool:
        assert job.stored
        error = job.failure and {"status": job.failure.status_code, "text": self._for_client(job.failure.detail)}
        outcome = {"ended": time.time(), "notes": list(map(self._for_client, job.notes)), "error": error}
        with suppress(RefusedError):
            await asyncio.to_thread(self._store.finish, job.stored, job.status, outcome)
            return True
        return False

    async def _record_end_later(self, job: ServerJob) -> None:
        """Wait for a full disk to have room again."""
        while not self.is_closed and not await self._record_end(job):
            await asyncio.sleep(5)

    def _count_end(self, job: ServerJob) -> None:
        model, seconds = _model(job), time.monotonic() - job.began if job.began else None
        self._metrics.jobs.labels(job.status.replace("cancelled", "stopped"), model).inc()
        self._metrics.images.labels(model).inc(len(job.pictures))
        if seconds is not None:
            self._metrics.run.labels(model).observe(seconds)
        cause = job.failure and without_prompts(job.failure.detail, _prompts(job))
        log_line(
            request=job.request_id, job=job.id, model=model, status=job.status, pictures=len(job.pictures), cause=cause
        )


async def _stop_when_gone(job: ServerJob, client: Client) -> None:
    await client.until_gone()
    job.stop()


def _model(job: ServerJob) -> str:
    name = job.task.model if isinstance(job.task, GenerateTask) else job.stored.summary["model"] if job.stored else ""
    return name.encode(errors="backslashreplace").decode()


def _prompts(job: ServerJob) -> list[str]:
    if isinstance(job.task, GenerateTask):
        return [getattr(job.task.request, name) or "" for name in PROMPTS]
    return [job.stored.summary["prompt"], job.stored.summary["negative_prompt"]] if job.stored else []


def stopping() -> RefusedError:
    return RefusedError(503, "The server is stopping. Send the request again once it is back.")
