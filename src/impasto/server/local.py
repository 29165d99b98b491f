"""The pool of this process's devices. It connects the event loop to the workers' threads."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from impasto.pipeline.events import Note, Preview, Progress
from impasto.server import pictures
from impasto.server.batch_queue import BatchQueue, Ticket
from impasto.server.config import WorkerOptions
from impasto.server.estimates import Estimator
from impasto.server.tasks import DrawnPicture, EstimateRequest, GenerateTask, OnReport, Task, TaskStarted, UpscaleTask
from impasto.server.worker import Worker

_MOST_ENCODERS = 8
# Progress is polled this often. If every step woke the event loop, it would take the GIL from the worker each time.
_PROGRESS_SECONDS = 0.1


class LocalPool:
    def __init__(self, options: WorkerOptions) -> None:
        self._queue, self._estimator = BatchQueue(options.max_batch), Estimator(options)
        self.devices, self.max_batch = len(options.devices), options.max_batch
        self._workers = [Worker(device, options, self._queue) for device in options.devices]
        # Pillow compresses without the GIL, so the encoders overlap each other and the device's next batch.
        self._encoders = ThreadPoolExecutor(min(_MOST_ENCODERS, os.cpu_count() or 1), "impasto-encoder")
        self._estimating = ThreadPoolExecutor(1, "impasto-estimator")

    async def run(self, task: Task, on_report: OnReport, on_try: Callable[[], None] | None = None) -> None:
        loop, inbox, arrived = asyncio.get_running_loop(), deque[Any](), asyncio.Event()

        def send(item: object) -> None:
            nonlocal on_try
            if isinstance(item, TaskStarted) and on_try:
                on_try()
                on_try = None  # to run it again after its batch has failed is no new try
            if isinstance(item, DrawnPicture):
                if not isinstance(task, GenerateTask | UpscaleTask):
                    return
                item = self._encoders.submit(pictures.encode, item.picture, task.output, item.number)
            inbox.append(item)
            if not isinstance(item, Progress | Preview | Note):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(arrived.set)

        self._queue.put(ticket := Ticket(task, send))
        try:
            await arrived.wait()
            while True:
                arrived.clear()
                while inbox:
                    if (item := inbox[0]) is None:
                        return
                    if isinstance(item, Exception):
                        raise item
                    on_report(await asyncio.shield(asyncio.wrap_future(item)) if isinstance(item, Future) else item)
                    inbox.popleft()
                timer = loop.call_later(_PROGRESS_SECONDS, arrived.set)
                await arrived.wait()
                timer.cancel()
        except asyncio.CancelledError:
            self._queue.withdraw(ticket)
            for late in inbox.copy():
                if isinstance(late, Future):  # a finished picture is not thrown away
                    on_report(await asyncio.wrap_future(late))
            raise
        finally:
            self._queue.withdraw(ticket)

    async def unload(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(worker.unload) for worker in self._workers))

    async def estimate(self, request: EstimateRequest) -> dict[str, Any]:
        return await asyncio.wrap_future(self._estimating.submit(self._estimator.estimate, request))

    def close(self) -> None:
        self._queue.close()
        for worker in self._workers:
            worker.thread.join()
        self._encoders.shutdown()
        self._estimating.shutdown(cancel_futures=True)
