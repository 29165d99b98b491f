"""Saves a command's pictures. Each is encoded on another thread while the next is being made."""

from __future__ import annotations

import os
import re
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL.Image import Image

from impasto._files import user_path
from impasto.cli import console
from impasto.cli.progress import Display
from impasto.errors import RequestError
from impasto.pipeline.events import Event, Note, Picture
from impasto.pipeline.images.save import check_writable, save_png

_MOST_WAITING = 8  # unsaved pictures; if the disk is slower than the device, the job waits
_NAME_LENGTH = 40  # characters of the prompt, which at four bytes each stay within any file system's limit


class Outputs:
    """An event handler that saves pictures and passes events on. Its `with` block ends once all are written."""

    def __init__(self, output: str | None, prompt: str, display: Display, *, announce: bool) -> None:
        """Check that pictures can be saved at `output`. With `announce`, each one's path is printed."""
        self.paths: list[Path] = []
        self._display, self._announce = display, announce
        self._target = user_path(output or "")
        self.name_after(prompt)
        self._is_folder = (
            "." not in self._target.name or (output or "").endswith(("/", os.sep)) or os.path.isdir(self._target)  # noqa: PTH112 (pathlib's fails on a name that is too long)
        )
        if not self._is_folder and self._target.suffix.lower() != ".png":
            raise RequestError(
                f"Cannot write {output}: pictures are saved as PNG. Name a .png file, or a folder with a / at its end."
            )
        check_writable(self._path(f"{self._stem}-0"))
        self._worker = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Path, Future[Path]]] = deque()
        self._asked_for: set[Path] = set()

    def name_after(self, prompt: str) -> None:
        """Name the pictures that follow after this prompt."""
        self._stem = re.sub(r"[\W_]+", "-", prompt.lower()).strip("-")[:_NAME_LENGTH].strip("-") or "image"

    def __enter__(self) -> Outputs:
        return self

    def __exit__(self, *_: object) -> None:
        with self._worker:
            self._collect(most_waiting=0)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Picture):
            self.save(event.image, event.parameters, f"{self._stem}-{event.seed}")
        self._collect(_MOST_WAITING)
        # Every job of a prompt list gives the same notes, so each is shown once.
        if not (isinstance(event, Note) and event.text in self._display.notes):
            self._display(event)

    def save(self, image: Image, parameters: str, stem: str) -> None:
        """Start saving a picture. If the output is a folder, `stem` is the file's name."""
        path = self._path(stem)
        self._waiting.append((path, self._worker.submit(save_png, image, parameters, path)))

    def _path(self, stem: str) -> Path:
        return self._target / f"{stem}.png" if self._is_folder else self._target

    def _collect(self, most_waiting: int) -> None:
        """Report the pictures that have been written, and wait until at most `most_waiting` have not."""
        while self._waiting and (len(self._waiting) > most_waiting or self._waiting[0][1].done()):
            wanted, saving = self._waiting[0]
            saved = saving.result()
            self._waiting.popleft()
            self.paths.append(saved)
            # When a job's pictures share one name, the later ones are numbered, which needs no note.
            if saved != wanted and wanted not in self._asked_for:
                self._display(Note(f"{wanted} exists and is kept, so the picture is saved as {saved.name}."))
            self._asked_for.add(wanted)
            if self._announce:
                self._display.clear()
                console.say(str(saved))
