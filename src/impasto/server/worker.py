"""The thread that owns one device."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from impasto.engines.store import EngineStore
from impasto.errors import DeviceError, EngineError, ImpastoError, OutOfMemoryError, RequestError
from impasto.pipeline.builds.queue import build_all
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Event, OnEvent, Picture
from impasto.pipeline.resident import ResidentPipeline
from impasto.pipeline.upscaler import Upscaler
from impasto.server import pictures
from impasto.server.batch_queue import BatchQueue, Ticket
from impasto.server.config import WorkerOptions
from impasto.server.tasks import (
    BuildTask,
    DrawnPicture,
    GenerateTask,
    ModelRef,
    PromptFolders,
    TaskStarted,
    UpscaleTask,
    WarmTask,
)

_WARMING_SIDE = 64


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
        self._working = threading.RLock()
        self.thread = threading.Thread(target=self._serve, name=f"impasto-{self._name}", daemon=True)
        self.thread.start()

    def unload(self) -> None:
        """Free the device, once the running batch has ended. Any thread may call this."""
        with self._working, suppress(Exception):
            pipeline, self._pipeline, self._loaded = self._pipeline, None, None
            if pipeline:
                pipeline.close()

    def _serve(self) -> None:
        while batch := self._queue.take(self._loaded):
            with self._working:
                self._run(batch)
            del batch  # or its pictures would stay in memory while the worker idles
        self.unload()

    def _run(self, batch: Sequence[Ticket]) -> None:
        failure = None
        for ticket in batch:
            ticket.send(TaskStarted(self._name, len(batch)))
        report = partial(self._relay, batch, batch[0])
        try:
            match task := batch[0].task:
                case BuildTask():
                    if self._pipeline:  # tuning needs room of its own
                        self._pipeline.release_spare()
                    batch[0].send(build_all(task.requests, self._device, EngineStore(), report, force=task.force))
                case UpscaleTask():
                    self._upscale(task, report)
                case WarmTask():
                    self._warm(task, report)
                case GenerateTask():
                    self._generate(batch)
        except _AbandonedError:
            pass
        except Exception as error:
            failure = error
            if isinstance(error, DeviceError) or not isinstance(error, ImpastoError):  # the state is now unknown
                self.unload()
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

        def run() -> None:
            for ticket in batch:
                ticket.pictures = 0
            pipeline.run_batch(prepared, tasks[0].request.batch_size if len(tasks) == 1 else None)

        if pipeline.has_spare:  # what is free is an estimate, and no job may fail for the sake of idle checkpoints
            with suppress(OutOfMemoryError):
                run()
                return
            pipeline.release_spare()
        run()

    def _warm(self, task: WarmTask, report: OnEvent) -> None:
        """Run one step. A card prepares kernels for each size, so it gets the usual one; elsewhere any will do."""
        pipeline = self._load(task.model_ref, task.folders)
        side = None if self._name.startswith(("cuda", "tensorrt")) else _WARMING_SIDE
        with suppress(EngineError, RequestError):  # the model needs more than a prompt, or an engine
            pipeline.generate("", width=side, height=side, steps=1, seed=0, on_event=report)

    def _upscale(self, task: UpscaleTask, report: OnEvent) -> None:
        """The upscaler runs beside the checkpoints if there is room, and otherwise in their place."""
        cap, device = self._options.max_memory, self._device
        room = cap and max(1, cap - (self._pipeline.held_bytes if self._pipeline else 0))
        options: dict[str, Any] = {name: getattr(device, name) for name in ("device", "precision", "threads", "conv")}
        try:
            with Upscaler.load(task.upscaler, max_memory=room, **options) as upscaler:
                image = upscaler.upscale(pictures.decode(task.image, "image"), task.scale, on_event=report)
        except OutOfMemoryError:
            if self._pipeline is None:
                raise
            self.unload()
            return self._upscale(task, report)
        report(Picture(image, 0, image.info.get("parameters", "")))

    def _relay(self, batch: Sequence[Ticket], ticket: Ticket, event: Event) -> None:
        """Send an event to one ticket, and stop the batch if nobody waits for any of it."""
        task = ticket.task
        if not ticket.closed and isinstance(event, Picture) and isinstance(task, GenerateTask):
            ticket.send(DrawnPicture(event, task.first_number + ticket.pictures))
            ticket.pictures += 1
            if ticket.pictures == task.count:
                ticket.close()  # this client need not wait while the others' pictures are decoded
        elif not ticket.closed:
            ticket.send(DrawnPicture(event) if isinstance(event, Picture) else event)
        if self._queue.closed or all(each.closed for each in batch):
            raise _AbandonedError

    def _load(self, model_ref: ModelRef, folders: PromptFolders) -> ResidentPipeline:
        device, options = self._device, self._options
        if folders != self._folders:  # a pipeline keeps the folders that it was loaded with
            self.unload()
            self._folders = folders
        if self._pipeline is None:
            self._pipeline = ResidentPipeline.load(
                model_ref.model,
                **model_ref.parts,
                device=device.device,
                precision=device.precision,
                attention=device.attention,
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
