"""The host's part in a routine's moves: a thread that reads streamed weights ahead, and the spill file."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import IO, Generic, TypeVar

from impasto._files import home
from impasto._units import format_need
from impasto.errors import OutOfMemoryError
from impasto.graph.plan import Routine, Streamed

ReadT = TypeVar("ReadT")


class Mover(Generic[ReadT]):
    """It serves one run of a routine, as a context. Leaving that waits for the thread, so nothing writes afterwards."""

    def __init__(self, routine: Routine, read: Callable[[Sequence[Streamed]], ReadT]) -> None:
        """`read` is given a segment, in the thread, and either fills its slot or returns what to fill it with."""
        self._routine, self._read, self._open = routine, read, ExitStack()
        self._pending: dict[int, Future[ReadT]] = {}

    def __enter__(self) -> Mover[ReadT]:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing flushes again what a full disk has just refused
            self._open.close()

    def fill(self, segment: int) -> None:
        self._pending[segment] = self._thread.submit(self._read, self._routine.segments[segment])

    def wait(self, segment: int) -> ReadT:
        return self._pending.pop(segment).result()

    def spill(self, data: memoryview, position: int) -> None:
        with self._file_at(position) as file:
            file.write(data)

    def restore(self, data: memoryview, position: int) -> None:
        with self._file_at(position) as file:
            file.readinto(data)  # type: ignore[attr-defined]

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        thread = ThreadPoolExecutor(1, "impasto-weights")
        self._open.callback(thread.shutdown, cancel_futures=True)
        return thread

    @cached_property
    def _file(self) -> IO[bytes]:
        """It is not in the system's folder for temporary files, which often lies in memory."""
        home().mkdir(parents=True, exist_ok=True)
        return self._open.enter_context(tempfile.TemporaryFile(dir=home()))

    @contextmanager
    def _file_at(self, position: int) -> Iterator[IO[bytes]]:
        try:
            self._file.seek(position)
            yield self._file
        except OSError as error:
            raise OutOfMemoryError(
                f"The job needs a temporary file of {format_need(self._routine.spill_bytes)} in {home()}, and that "
                f"failed: {error.strerror}. Make room there, set IMPASTO_HOME to another folder, or allow more memory."
            ) from error
