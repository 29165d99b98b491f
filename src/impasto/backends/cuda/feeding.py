"""Fills the slots of streamed weights on a stream of its own, behind the arithmetic.

Events order the two streams, and a routine's graph is cut wherever it has to wait or signal. So no kernel starts
before its slot is whole, not even one that fetches its weights while the kernel before it still runs. The host queues a
step while the one before is running, so the first slots of a step are filled during the end of the last.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch

from impasto.backends.cuda.pinning import runtime_of


class Load(NamedTuple):
    """One op's weights in a segment."""

    slot: torch.Tensor  # its bytes in the arena
    pinned: torch.Tensor | None  # the same bytes on the host, unless they are packed from the file each time


class Segment(NamedTuple):
    start: int  # in the arena
    end: int
    loads: Sequence[Load]


class Feeder:
    """It serves all the programs of one arena, and knows what their work may still be using there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_use: float = math.inf  # all that is not a slot, and that queued work touches, lies below this
        self._released: dict[tuple[int, int], Any] = {}  # for the bytes of each spent segment, the event of its end

    def touch(self, end: float) -> None:
        """Take note of work on the current stream in the arena's bytes up to `end`."""
        self._in_use = max(self._in_use, end)

    @contextmanager
    def feeding(
        self, segments: Sequence[Segment], packer: Callable[[], Generator[None, None, None]]
    ) -> Iterator["Feed"]:
        """A context for one run of a routine. Each `next` of `packer()` packs the next load that is not pinned."""
        runtime = runtime_of(self._device)
        arithmetic = runtime.current_stream()
        if segments[0].start < self._in_use:
            self._copies.wait_stream(arithmetic)
            self._in_use = 0
            self._released.clear()
        try:
            with closing(packer()) as packing:
                yield Feed(segments, packing, self._copies, self._released, runtime)
        except BaseException:  # fills that nothing has waited for must not land in another program's values
            arithmetic.wait_stream(self._copies)
            self._in_use = math.inf
            raise

    @cached_property
    def _copies(self) -> Any:
        return runtime_of(self._device).Stream(priority=-1)  # packing must not wait for room behind long kernels


class Feed:
    """The three things that a run of a routine does to its segments."""

    def __init__(
        self,
        segments: Sequence[Segment],
        packing: Iterator[None],
        copies: Any,
        released: dict[tuple[int, int], Any],
        runtime: Any,
    ) -> None:
        self._segments, self._packing, self._released = segments, packing, released
        self._copies, self._runtime = copies, runtime
        self._filled: dict[int, Any] = {}

    def fill(self, number: int) -> None:
        start, end, loads = self._segments[number]
        with self._runtime.stream(self._copies):
            for spent in [spent for spent in self._released if spent[0] < end and start < spent[1]]:
                self._released.pop(spent).wait()
            for slot, pinned in loads:
                if pinned is None:
                    next(self._packing)
                else:
                    slot.copy_(pinned, non_blocking=True)
            self._filled[number] = self._event()

    def wait(self, number: int) -> None:
        self._filled.pop(number).wait()

    def release(self, number: int) -> None:
        self._released[self._segments[number][:2]] = self._event()

    def _event(self) -> Any:
        event = self._runtime.Event()
        event.record()
        return event
