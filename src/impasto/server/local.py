"""This process's devices, as the event loop sees them."""

import asyncio
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from impasto.pipeline.events import Note, Picture, Preview, Progress
from impasto.server import pictures
from impasto.server.batch_queue import Backlog, Ticket
from impasto.server.config import WorkOptions
from impasto.server.estimates import Advisor
from impasto.server.tasks import Drawing, OnReport, Question, Task
from impasto.server.worker import Worker

_MOST_ENCODERS = 8
# Progress is fetched this often. Woken at every step, the loop would take the GIL from the worker each time.
_PROGRESS_SECONDS = 0.1


class LocalPool:
    def __init__(self, options: WorkOptions) -> None:
        self._backlog, self._advisor = Backlog(options.max_batch), Advisor(options)
        self._workers = [Worker(device, options, self._backlog) for device in options.devices]
        # Pillow compresses without the GIL, so these run beside each other and beside the device's next batch.
        self._encoders = ThreadPoolExecutor(min(_MOST_ENCODERS, os.cpu_count() or 1), "impasto-encoder")
        self._advising = ThreadPoolExecutor(1, "impasto-advisor")

    async def run(self, task: Task, on_report: OnReport) -> None:
        loop, inbox, arrived = asyncio.get_running_loop(), deque[Any](), asyncio.Event()

        def send(item: object) -> None:
            if isinstance(item, Picture) and isinstance(task, Drawing):
                item = self._encoders.submit(pictures.encode, item, task.finish)
            inbox.append(item)
            if not isinstance(item, Progress | Preview | Note):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(arrived.set)

        self._backlog.put(ticket := Ticket(task, send))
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
            self._backlog.withdraw(ticket)
            for late in inbox.copy():
                if isinstance(late, Future):  # a finished picture is not thrown away
                    on_report(await asyncio.wrap_future(late))
            raise
        finally:
            self._backlog.withdraw(ticket)

    async def answer(self, question: Question) -> dict[str, Any]:
        return await asyncio.wrap_future(self._advising.submit(self._advisor.answer, question))

    def close(self) -> None:
        self._backlog.close()
        for worker in self._workers:
            worker.thread.join()
        self._encoders.shutdown()
        self._advising.shutdown(cancel_futures=True)
