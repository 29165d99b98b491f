"""Where commands put their pictures. They are encoded on another thread while the next is being made."""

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

_MOST_WAITING = 8  # pictures; with a disk slower than the device, the job waits
_NAME_LENGTH = 40  # characters of the prompt, which at four bytes each stay within any file system's limit


class Outputs:
    """An event handler that saves pictures and passes the rest on. Leaving it waits for those not yet written."""

    def __init__(self, output: str | None, prompt: str, display: Display, *, announce: bool) -> None:
        """Raises if nothing could be saved there."""
        self.paths: list[Path] = []
        self._display, self._announce = display, announce
        self._place = user_path(output or "")
        self.name_after(prompt)
        self._is_folder = (
            "." not in self._place.name or (output or "").endswith(("/", os.sep)) or os.path.isdir(self._place)  # noqa: PTH112 (pathlib's fails on a name that is too long)
        )
        if not self._is_folder and self._place.suffix.lower() != ".png":
            raise RequestError(
                f"Cannot write {output}: pictures are saved as PNG. Name a .png file, or a folder with a / at its end."
            )
        check_writable(self._path(f"{self._stem}-0"))
        self._worker = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Path, Future[Path]]] = deque()
        self._asked_for: set[Path] = set()

    def name_after(self, prompt: str) -> None:
        """For the pictures that follow."""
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
        if not (isinstance(event, Note) and event.text in self._display.notes):  # each job of a list has the same
            self._display(event)

    def save(self, image: Image, parameters: str, stem: str) -> None:
        """`stem` names it, if the output is a folder."""
        path = self._path(stem)
        self._waiting.append((path, self._worker.submit(save_png, image, parameters, path)))

    def _path(self, stem: str) -> Path:
        return self._place / f"{stem}.png" if self._is_folder else self._place

    def _collect(self, most_waiting: int) -> None:
        while self._waiting and (len(self._waiting) > most_waiting or self._waiting[0][1].done()):
            wanted, saving = self._waiting[0]
            saved = saving.result()
            self._waiting.popleft()
            self.paths.append(saved)
            # A job's later pictures are numbered because its first has the name, which is no news.
            if saved != wanted and wanted not in self._asked_for:
                self._display(Note(f"{wanted} exists and is kept, so the picture is saved as {saved.name}."))
            self._asked_for.add(wanted)
            if self._announce:
                self._display.clear()
                console.say(str(saved))
