"""The thread that owns one device."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from impasto.engines.store import EngineStore
from impasto.errors import DeviceError, ImpastoError
from impasto.pipeline.builds.queue import build_all
from impasto.pipeline.events import Event, Picture
from impasto.pipeline.model import DeviceOptions
from impasto.pipeline.pipeline import Pipeline
from impasto.server.batch_queue import Backlog, Ticket
from impasto.server.config import WorkOptions
from impasto.server.tasks import Building, Drawing, Folders, Started, Weights


class _AbandonedError(Exception):
    """Nobody waits for the running job any more."""


class Worker:
    def __init__(self, device: DeviceOptions, options: WorkOptions, backlog: Backlog) -> None:
        self._device, self._options, self._backlog = device, options, backlog
        backend = device.open()  # a device that is not there stops the start, and not every job
        self._name = backend.device
        backend.close()
        self._pipeline: Pipeline | None = None
        self._held: Weights | None = None
        self._folders = Folders()
        self.thread = threading.Thread(target=self._serve, name=f"impasto-{self._name}", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while batch := self._backlog.take(self._held):
            self._attempt(batch)
            del batch  # its pictures are not kept while the worker idles
        self._unload()

    def _attempt(self, batch: Sequence[Ticket]) -> None:
        failure = None
        for ticket in batch:
            ticket.send(Started(self._name, len(batch)))
        try:
            if isinstance(task := batch[0].task, Building):
                report = partial(self._relay, batch, batch[0])
                batch[0].send(build_all(task.orders, self._device, EngineStore(), report, force=task.force))
            else:
                self._draw(batch)
        except _AbandonedError:
            pass
        except Exception as error:
            failure = error
            if isinstance(error, DeviceError) or not isinstance(error, ImpastoError):  # what state it left is unknown
                self._unload()
        for ticket in batch:
            if failure and len(batch) > 1 and not ticket.closed:
                self._attempt([ticket])  # one request's fault must not fail those that it happened to run with
            ticket.close(failure)

    def _draw(self, batch: Sequence[Ticket]) -> None:
        tasks = [ticket.task for ticket in batch if isinstance(ticket.task, Drawing)]
        pipeline = self._load(tasks[0].weights, tasks[0].folders)
        orders = [
            (pipeline._prepare(task.request), partial(self._relay, batch, ticket))
            for task, ticket in zip(tasks, batch, strict=True)
        ]
        pipeline._run_batch(orders, tasks[0].request.batch_size if len(tasks) == 1 else None)

    def _relay(self, batch: Sequence[Ticket], ticket: Ticket, event: Event) -> None:
        if not ticket.closed:
            ticket.send(event)
            if isinstance(event, Picture) and isinstance(ticket.task, Drawing):
                ticket.seeds.add(event.seed)
                if len(ticket.seeds) == ticket.task.count:
                    ticket.close()  # it need not wait while the others' pictures are decoded
        if self._backlog.closed or all(each.closed for each in batch):
            raise _AbandonedError

    def _load(self, weights: Weights, folders: Folders) -> Pipeline:
        device, options = self._device, self._options
        if folders != self._folders:  # a pipeline keeps those that it was loaded with
            self._unload()
            self._folders = folders
        if self._pipeline is None:
            self._pipeline = Pipeline.load(
                weights.model,
                vae=weights.vae,
                device=device.device,
                precision=device.precision,
                threads=device.threads,
                conv=device.conv,
                type=device.type,
                max_memory=options.max_memory,
                lora_dir=folders.loras,
                embedding_dir=folders.embeddings,
            )
        elif weights != self._held:
            self._held = None
            self._pipeline.switch(weights.model, vae=weights.vae)
        self._held = weights
        return self._pipeline

    def _unload(self) -> None:
        pipeline, self._pipeline, self._held = self._pipeline, None, None
        with suppress(Exception):
            if pipeline:
                pipeline.close()
