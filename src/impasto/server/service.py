"""The state that all routes share, and the way in for every kind of job."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from impasto.server.a1111.bodies import JobBody
from impasto.server.a1111.options import A1111Options
from impasto.server.a1111.translate import translate_body
from impasto.server.client_text import ClientText
from impasto.server.config import MAX_TRIES, ServerConfig
from impasto.server.http_errors import RefusedError, as_refusal
from impasto.server.job import ServerJob
from impasto.server.job_store import Idempotency, JobStore, StoredJob
from impasto.server.jobs import JobRegistry
from impasto.server.metrics import Metrics
from impasto.server.model_index import ModelChoice, ModelIndex
from impasto.server.request_log import log
from impasto.server.tasks import DevicePool, GenerateTask, Task
from impasto.server.users import Client
from impasto.server.validation import ParsedRequest, RequestValidator

Parse = Callable[[], ParsedRequest]


class Keeping(NamedTuple):
    """How the store keeps a job. With no `request` it keeps only the pictures, and the client waits for them."""

    request: Callable[[], JobBody] | None = None  # gives a body that needs none of the user's options
    idempotency: Idempotency | None = None


class Service:
    def __init__(self, config: ServerConfig, model_index: ModelIndex, pool: DevicePool, store: JobStore) -> None:
        self.config, self.model_index, self.pool, self.store = config, model_index, pool, store
        self.metrics, self.validator = Metrics(), RequestValidator(model_index)
        self.for_client = ClientText(model_index)
        self.jobs = JobRegistry(config, pool, store, self.metrics, self.for_client)
        self.options = defaultdict[str, A1111Options](lambda: A1111Options(model_index.first))  # by user name
        self.estimating = asyncio.Lock()  # so that only one request for an estimate holds its decoded pictures
        self._warming: asyncio.Future[bool] | None = None

    async def start_job(self, parse: Parse, client: Client, keeping: Keeping | None = None) -> ServerJob:
        """Parse and validate a request on the validator's thread, and start its job. A kept one is then on disk."""
        job = ServerJob(client.user.id, None)

        def accept() -> dict[str, Any]:
            job.task, notes = self._check(parse)
            job.notes = dict.fromkeys(notes)
            job.stored = keeping and self._keep(job, job.task, keeping)
            return _seeds(job.task)

        with self.jobs.reserve(client):
            seeds = await self.validator.run(accept)
            job.accepted = time.monotonic()
            if not (keeping and keeping.request):
                job.rebuild = partial(self._rebuild, parse, seeds)
                return self.jobs.start(job, client)
            job.rebuild = partial(self._rebuild_stored, job)
            self.jobs.start(job)
        try:
            await asyncio.to_thread(self.store.flush)  # the job runs meanwhile
        except RefusedError as refusal:
            job.failure = refusal
            job.stop()
            raise
        return job

    async def start_task(self, make: Callable[[], Task], client: Client) -> ServerJob:
        with self.jobs.reserve(client):
            return self.jobs.start(ServerJob(client.user.id, await self.validator.run(make)), client)

    def parse_job(self, body: JobBody) -> ParsedRequest:
        return translate_body(body, A1111Options(self.model_index.first), self.validator)

    def resume(self) -> None:
        """Queue the jobs that the last process left unfinished."""
        for stored, is_repeatable in self.store.unfinished():
            if len(stored.pictures) == stored.summary["count"]:
                self.store.finish(stored, "done", {"ended": time.time()})
            elif not is_repeatable:  # its client has gone
                self.store.finish(stored, "cancelled", {"ended": time.time()})
            elif stored.tries >= MAX_TRIES:
                text = f"The worker died each of the {stored.tries} times that it ran this job. Ask for less."
                self.store.finish(stored, "failed", {"ended": time.time(), "error": {"status": 500, "text": text}})
                log.warning("job=%s status=failed cause=%r", stored.id, text)
            else:
                job = ServerJob.of(stored)
                job.rebuild = partial(self._rebuild_stored, job)
                self.jobs.start(job)

    def warm_up(self) -> bool:
        """Start to load the first checkpoint on every device, if that has not begun. Says whether a model is warm."""
        self._warming = self._warming or asyncio.ensure_future(self._warm())
        return self._warming.done() and (self._warming.result() or self.jobs.has_drawn)

    def close(self) -> None:
        self.validator.close()
        self.pool.close()
        self.store.close()

    async def _warm(self) -> bool:
        try:
            task = await self.validator.run(partial(self.validator.warming, ModelChoice(self.model_index.first)))
            await asyncio.gather(*(self.pool.run(task, lambda _: None) for _ in range(self.pool.devices)))
        except Exception as error:
            log.warning("The first checkpoint did not load. %s", as_refusal(error).detail)
            return False
        return True

    def _check(self, parse: Parse) -> tuple[GenerateTask, tuple[str, ...]]:
        parsed = parse()
        return self.validator.validate(parsed), parsed.notes

    async def _rebuild(self, parse: Parse, seeds: Mapping[str, Any]) -> GenerateTask:
        def task() -> GenerateTask:
            parsed = parse()
            return self.validator.validate(replace(parsed, request=replace(parsed.request, **seeds)))

        return await self.validator.run(task)

    async def _rebuild_stored(self, job: ServerJob) -> GenerateTask:
        def parse(stored: StoredJob) -> ParsedRequest:
            return self.parse_job(JobBody.model_validate(self.store.request(stored)))

        assert job.stored
        task, notes = await self.validator.run(partial(self._check, partial(parse, job.stored)))
        job.notes.update(dict.fromkeys(notes))
        return task

    def _keep(self, job: ServerJob, task: GenerateTask, keeping: Keeping) -> StoredJob:
        request, (width, height) = task.request, task.output_size
        texts = {"prompt": request.prompt, "negative_prompt": request.negative_prompt}
        summary = {"model": task.model, **texts, "width": width, "height": height}
        summary |= {**_seeds(task), "count": task.count}
        # A PNG of noise is a little larger than its pixels, and it holds the prompts.
        most = task.count * (
            math.ceil(1.017 * task.channels * width * height) + 4 * sum(map(len, texts.values())) + 2048
        )
        settled = {**_seeds(task), "variant": task.model_ref.variant}
        body = keeping.request().model_dump(exclude_unset=True) | settled if keeping.request else None
        return self.store.add(job.id, job.owner, summary, most, body, keeping.idempotency)


def _seeds(task: GenerateTask) -> dict[str, Any]:
    """The seeds that were drawn for a task, with which another try gives the same pictures."""
    return {"seed": task.request.seed, "variation_seed": task.request.variation_seed}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
