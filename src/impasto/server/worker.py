"""The thread that owns one device."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from impasto.engines.store import EngineStore
from impasto.errors import DeviceError, ImpastoError
from impasto.pipeline.builds.queue import build_all
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Event, Picture
from impasto.pipeline.resident import ResidentPipeline
from impasto.server.batch_queue import BatchQueue, Ticket
from impasto.server.config import WorkerOptions
from impasto.server.tasks import BuildTask, GenerateTask, ModelRef, PromptFolders, TaskStarted


class _AbandonedError(Exception):
    """Nobody waits for the running job any more."""


class Worker:
    def __init__(self, device: DeviceOptions, options: WorkerOptions, queue: BatchQueue) -> None:
        self._device, self._options, self._queue = device, options, queue
        backend = device.open()  # a missing device then fails at start-up, and not in every job
        self._name = backend.device
        backend.close()
        self._pipeline: ResidentPipeline | None = None
        self._loaded: ModelRef | None = None
        self._folders = PromptFolders()
        self.thread = threading.Thread(target=self._serve, name=f"impasto-{self._name}", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while batch := self._queue.take(self._loaded):
            self._run(batch)
            del batch  # or its pictures would stay in memory while the worker idles
        self._unload()

    def _run(self, batch: Sequence[Ticket]) -> None:
        failure = None
        for ticket in batch:
            ticket.send(TaskStarted(self._name, len(batch)))
        try:
            if isinstance(task := batch[0].task, BuildTask):
                report = partial(self._relay, batch, batch[0])
                batch[0].send(build_all(task.requests, self._device, EngineStore(), report, force=task.force))
            else:
                self._generate(batch)
        except _AbandonedError:
            pass
        except Exception as error:
            failure = error
            if isinstance(error, DeviceError) or not isinstance(error, ImpastoError):  # the state is now unknown
                self._unload()
        for ticket in batch:
            if failure and len(batch) > 1 and not ticket.closed:
                self._run([ticket])  # one request's fault must not fail those that it happened to run with
            ticket.close(failure)

    def _generate(self, batch: Sequence[Ticket]) -> None:
        tasks = [ticket.task for ticket in batch if isinstance(ticket.task, GenerateTask)]
        pipeline = self._load(tasks[0].model_ref, tasks[0].folders)
        prepared = [
            (pipeline.prepare(task.request), partial(self._relay, batch, ticket))
            for task, ticket in zip(tasks, batch, strict=True)
        ]
        pipeline.run_batch(prepared, tasks[0].request.batch_size if len(tasks) == 1 else None)

    def _relay(self, batch: Sequence[Ticket], ticket: Ticket, event: Event) -> None:
        """Send an event to one ticket, and stop the batch if nobody waits for any of it."""
        if not ticket.closed:
            ticket.send(event)
            if isinstance(event, Picture) and isinstance(ticket.task, GenerateTask):
                ticket.seeds.add(event.seed)
                if len(ticket.seeds) == ticket.task.count:
                    ticket.close()  # this client need not wait while the others' pictures are decoded
        if self._queue.closed or all(each.closed for each in batch):
            raise _AbandonedError

    def _load(self, model_ref: ModelRef, folders: PromptFolders) -> ResidentPipeline:
        device, options = self._device, self._options
        if folders != self._folders:  # a pipeline keeps the folders that it was loaded with
            self._unload()
            self._folders = folders
        if self._pipeline is None:
            self._pipeline = ResidentPipeline.load(
                model_ref.model,
                **model_ref.parts,
                device=device.device,
                precision=device.precision,
                threads=device.threads,
                conv=device.conv,
                type=device.type,
                max_memory=options.max_memory,
                lora_dir=folders.loras,
                embedding_dir=folders.embeddings,
                models=model_ref.models,
            )
        elif model_ref != self._loaded:
            self._loaded = None
            self._pipeline.switch(model_ref.model, **model_ref.parts)
        self._loaded = model_ref
        return self._pipeline

    def _unload(self) -> None:
        pipeline, self._pipeline, self._loaded = self._pipeline, None, None
        with suppress(Exception):
            if pipeline:
                pipeline.close()
