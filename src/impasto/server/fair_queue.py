"""Which requests get a place in the queue, and whose turn it is."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachetools import LRUCache

from impasto._units import format_bytes
from impasto.server.config import MAX_WAITING_BYTES
from impasto.server.http_errors import RefusedError
from impasto.server.job import ServerJob

_MOST_REMEMBERED = 4096  # users, for when each last had a turn


@dataclass(eq=False)
class _NextBatch:
    """Jobs that can run together, which the pool has and no device has started yet."""

    key: Hashable
    jobs: list[ServerJob] = field(default_factory=list)
    has_begun: bool = False  # whether a device has taken some of them


class FairQueue:
    """Users take turns, and each one's jobs keep their order.

    The pool gets only the next batch for each device, so that no device idles. All other jobs wait here, where a newly
    arrived user can pass them, and where they hold no decoded pictures.
    """

    def __init__(self, capacity: int, devices: int, max_batch: int, *, is_shared: bool) -> None:
        """In a queue that `is_shared`, a user gets no more places than stay free, so there is room for the next."""
        self._capacity, self._devices, self._max_batch, self._is_shared = capacity, devices, max_batch, is_shared
        self.jobs: list[ServerJob] = []  # all that wait or run, the oldest first
        self._arriving: list[tuple[str, int]] = []  # the owners and sizes of requests that are being checked
        self._waiting: dict[ServerJob, asyncio.Event] = {}
        self._next: list[_NextBatch] = []
        self._last_turn: LRUCache[str, int] = LRUCache(_MOST_REMEMBERED)
        self._turns = itertools.count(1)

    @contextmanager
    def reserve(self, owner: str, body_bytes: int) -> Iterator[None]:
        """Hold a place while a request is checked, so that a full server refuses before decoding."""
        places = [*self._arriving, *((job.owner, job.body_bytes) for job in self.jobs)]
        sizes, own = [size for _, size in places], [size for name, size in places if name == owner]
        self._require_room(1, len(own), len(sizes), self._capacity, f"{self._capacity} requests")
        self._require_room(body_bytes, sum(own), sum(sizes), MAX_WAITING_BYTES, format_bytes(MAX_WAITING_BYTES))
        self._arriving.append((owner, body_bytes))
        try:
            yield
        finally:
            self._arriving.remove((owner, body_bytes))

    def enter(self, job: ServerJob) -> asyncio.Event:
        """The event is set when the job may go to the pool."""
        self.jobs.append(job)
        turn = self._waiting[job] = asyncio.Event()
        self._dispatch()
        return turn

    def started(self, job: ServerJob) -> None:
        for batch in self._next:
            batch.has_begun |= job in batch.jobs
        self._withdraw(job)

    def leave(self, job: ServerJob) -> None:
        self.jobs.remove(job)
        self._withdraw(job)

    def _require_room(self, wanted: int, own: int, taken: int, limit: int, size: str) -> None:
        if taken + wanted > limit:
            text = f"The queue is full: it holds {size}. Try again shortly."
        elif self._is_shared and own and own + wanted > limit - taken:
            text = "Your share of the queue is full. Try again when one of your requests has ended."
        else:
            return
        raise RefusedError(429, text, headers={"Retry-After": "1"})

    def _withdraw(self, job: ServerJob) -> None:
        self._waiting.pop(job, None)
        for batch in self._next:
            batch.jobs = [each for each in batch.jobs if each is not job]
        self._next = [batch for batch in self._next if batch.jobs]
        self._dispatch()

    def _dispatch(self) -> None:
        is_first = True
        for job in self._in_turn():
            # A batch that has begun takes only the first in line, or a stream of its kind would starve the others.
            open_batches = (each for each in self._next if is_first or not each.has_begun)
            batch = next((each for each in open_batches if self._fits(job, each)), None)
            if batch is None and len(self._next) < self._devices:
                self._next.append(batch := _NextBatch(job.batch))
            if batch is None:
                is_first = False
                continue
            if is_first:
                self._last_turn[job.owner] = next(self._turns)
            batch.jobs.append(job)
            self._waiting.pop(job).set()

    def _fits(self, job: ServerJob, batch: _NextBatch) -> bool:
        return job.batch == batch.key and sum(each.images for each in (job, *batch.jobs)) <= self._max_batch

    def _in_turn(self) -> list[ServerJob]:
        """Each user's first job, then each one's second. The user whose last turn is longest ago goes first."""
        seen, ranks = Counter[str](), {}
        for job in self._waiting:
            seen[job.owner] += 1
            ranks[job] = seen[job.owner], self._last_turn.get(job.owner, 0)
        return sorted(ranks, key=ranks.__getitem__)
