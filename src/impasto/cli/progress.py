"""Shows a job's events on stderr: bars on a terminal, a few plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from impasto.cli import console
from impasto.pipeline.events import Event, Note, Progress

if TYPE_CHECKING:
    from rich.progress import TaskID

_QUIET_SECONDS = 5.0  # the least time between plain lines, other than a task's first and last


class Display:
    """An event handler that shows progress and notes. It also keeps the notes, for --json."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        live = sys.stderr and sys.stderr.isatty() and not console.terminal(stderr=True).is_dumb_terminal
        self._view = _ProgressBar() if live else _ProgressLines()

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._view.show(event)
        elif isinstance(event, Note):
            self.notes.append(event.text)
            self.clear()
            console.note(event.text)

    def clear(self) -> None:
        """Make way for other output. The next progress brings the bar back."""
        self._view.clear()


class _ProgressLines:
    """Shows progress as occasional plain lines, for a file or a pipe."""

    def __init__(self) -> None:
        self._begun: set[str] = set()
        self._ended: set[str] = set()
        self._last = time.monotonic()

    def show(self, event: Progress) -> None:
        new = event.task not in self._begun
        ends = event.done == event.total > 1 and event.task not in self._ended
        if new or ends or time.monotonic() - self._last >= _QUIET_SECONDS:
            console.note(f"{event.task}: {event.done}/{event.total}" if event.done else event.task)
            self._begun.add(event.task)
            if ends:
                self._ended.add(event.task)
            self._last = time.monotonic()

    def clear(self) -> None:
        pass


class _ProgressBar:
    """Shows one bar, for the current task. Hidden tasks keep their clocks, because later batches return to them."""

    def __init__(self) -> None:
        from rich import progress

        self._tasks: dict[str, TaskID] = {}
        self._current: TaskID | None = None
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[count]}", markup=False),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(compact=True),
            console=console.terminal(stderr=True),
            refresh_per_second=5,
            speed_estimate_period=600,  # a step on a slow CPU can outlast the default
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def show(self, event: Progress) -> None:
        if event.task not in self._tasks:
            self._tasks[event.task] = self._bars.add_task(console.printable(event.task), visible=False, count="")
        task = self._tasks[event.task]
        if self._current not in (None, task):
            self._bars.update(self._current, visible=False)
        self._current = task
        count = f"{event.done}/{event.total}" if event.total > 1 else ""
        if event.done == 0:
            self._bars.reset(task, total=event.total, count=count)
        self._bars.update(task, completed=event.done, total=event.total, count=count, visible=True)
        self._bars.start()

    def clear(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
