"""The tasks that wait for a device, and which of them run together."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from impasto.pipeline.builds.queue import BuildReport
from impasto.pipeline.events import Event
from impasto.server.tasks import DrawnPicture, GenerateTask, ModelRef, Task, TaskStarted

MOST_SHARED_PIXELS = 4 * 1024 * 1024  # a larger batch is no faster, and the arena would keep its size


@dataclass(eq=False)
class Ticket:
    """A task in the queue, with the means to report back to whoever waits for it."""

    task: Task
    # The last item sent is None or an error.
    send: Callable[[Event | DrawnPicture | TaskStarted | BuildReport | Exception | None], None]
    closed: bool = False  # whether the task has ended, or its client has left
    pictures: int = 0  # those that the present attempt has sent

    def close(self, error: Exception | None = None) -> None:
        if not self.closed:
            self.closed = True
            self.send(error)


class BatchQueue:
    """A first-come, first-served queue. Only a task that can join the oldest one's batch goes ahead of its turn."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._tickets: list[Ticket] = []
        self._idle: list[ModelRef | None] = []  # the model that each waiting worker has loaded
        self._changed = threading.Condition()
        self.closed = False

    def put(self, ticket: Ticket) -> None:
        with self._changed:
            self._tickets.append(ticket)
            self._changed.notify_all()

    def withdraw(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.closed = True
            if ticket in self._tickets:
                self._tickets.remove(ticket)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def take(self, loaded: ModelRef | None) -> list[Ticket]:
        """Wait for the next batch for a worker that has `loaded` this model. It is empty once the queue closes."""
        with self._changed:
            self._idle.append(loaded)
            self._changed.wait_for(lambda: self.closed or self._may_take(loaded))
            self._idle.remove(loaded)
            if self.closed:
                return []
            batch = self._batch()
            self._tickets = [ticket for ticket in self._tickets if ticket not in batch]
            self._changed.notify_all()
            return batch

    def _may_take(self, loaded: ModelRef | None) -> bool:
        """Whether this worker may take the oldest task. An idle worker that has its model loaded goes first."""
        if not self._tickets:
            return False
        task = self._tickets[0].task
        return not isinstance(task, GenerateTask) or task.model_ref == loaded or task.model_ref not in self._idle

    def _batch(self) -> list[Ticket]:
        """The oldest task, and the later ones that can run with it."""
        first = self._tickets[0].task
        if not isinstance(first, GenerateTask) or first.key is None:
            return self._tickets[:1]
        room = min(self._max_batch, MOST_SHARED_PIXELS // math.prod(first.sizes[-1]))
        gathered, best, images = [], self._tickets[:1], 0
        for ticket in self._tickets:
            task = ticket.task
            if isinstance(task, GenerateTask) and (task.model_ref, task.key) == (first.model_ref, first.key):
                if (images := images + task.count) > room:
                    break
                gathered.append(ticket)
                # Few batch sizes are used, because planning and capturing a new one takes longer than a job.
                if images.bit_count() == 1 or images == room:
                    best = gathered.copy()
        return best
