"""The tasks that wait for a device, and which of them run together."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from impasto.pipeline.builds.queue import BuildReport
from impasto.pipeline.events import Event
from impasto.server.tasks import Drawing, Started, Task, Weights

MOST_SHARED_PIXELS = 4 * 1024 * 1024  # a larger batch is no faster, and the arena would keep its size


@dataclass(eq=False)
class Ticket:
    task: Task
    send: Callable[[Event | Started | BuildReport | Exception | None], None]  # None or an error comes last
    closed: bool = False  # it has ended, or its client has left
    seeds: set[int] = field(default_factory=set)  # of the pictures that have been sent

    def close(self, error: Exception | None = None) -> None:
        if not self.closed:
            self.closed = True
            self.send(error)


class Backlog:
    """First come, first served: only a task that can join the oldest one's batch goes ahead of its turn."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._tickets: list[Ticket] = []
        self._idle: list[Weights | None] = []  # what each waiting worker holds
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

    def take(self, held: Weights | None) -> list[Ticket]:
        """Waits for a batch. Empty once the backlog is closed."""
        with self._changed:
            self._idle.append(held)
            self._changed.wait_for(lambda: self.closed or self._is_for(held))
            self._idle.remove(held)
            if self.closed:
                return []
            batch = self._batch()
            self._tickets = [ticket for ticket in self._tickets if ticket not in batch]
            self._changed.notify_all()
            return batch

    def _is_for(self, held: Weights | None) -> bool:
        """A worker that holds the oldest task's weights has the first claim on it."""
        if not self._tickets:
            return False
        task = self._tickets[0].task
        return not isinstance(task, Drawing) or task.weights == held or task.weights not in self._idle

    def _batch(self) -> list[Ticket]:
        first = self._tickets[0].task
        if not isinstance(first, Drawing) or first.key is None:
            return self._tickets[:1]
        room = min(self._max_batch, MOST_SHARED_PIXELS // math.prod(first.sizes[-1]))
        gathered, best, images = [], self._tickets[:1], 0
        for ticket in self._tickets:
            task = ticket.task
            if isinstance(task, Drawing) and (task.weights, task.key) == (first.weights, first.key):
                if (images := images + task.count) > room:
                    break
                gathered.append(ticket)
                # Each size of batch is planned and captured once, which takes longer than a job. So there are few.
                if images.bit_count() == 1 or images == room:
                    best = gathered.copy()
        return best
