"""The Python API."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from types import TracebackType
from typing import Any

from impasto._units import parse_bytes
from impasto.backends.devices import ConvMode
from impasto.engines.store import EngineStore
from impasto.errors import EngineError, ImpastoError, OutOfMemoryError, RequestError
from impasto.pipeline.events import Event, Note, OnEvent, PassReport, Picture, Result
from impasto.pipeline.executor import Executor
from impasto.pipeline.fitting import fit
from impasto.pipeline.job import Job
from impasto.pipeline.layout import Catalogue, Layout, lay_out
from impasto.pipeline.parameters import parameters_text
from impasto.pipeline.request import Request, settle
from impasto.pipeline.setup import DeviceOptions, Location, Model, Setup
from impasto.text.prompts import parse_prompt, unsupported_syntax
from impasto.weights.checkpoint import Checkpoint, Prediction
from impasto.weights.hashing import model_hash
from impasto.weights.loading import open_checkpoint


class Pipeline:
    """One checkpoint on one device. Make it with `load`. Calls from several threads run one after another."""

    def __init__(self, setup: Setup, max_memory: int | None) -> None:
        self._setup, self._max_memory = setup, max_memory
        self._executor = Executor(setup.planner, setup.model.tensors)
        self._lock = threading.RLock()
        self._hash: Future[str | None] | None = None
        self._closed = self._busy = False

    @classmethod
    def load(
        cls,
        model: Location | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        vae: Location | None = None,
        prediction: Prediction | None = None,
        threads: int | None = None,
        conv: ConvMode = "auto",
        max_memory: int | str | None = None,
    ) -> Pipeline:
        """`model` is a checkpoint file, a diffusers folder, a hub id, or None for the demo model.

        The files are checked now and read by the first job, so they have to stay where they are.
        """
        cap = None if max_memory is None else parse_bytes(str(max_memory))
        checkpoint = open_checkpoint(model, vae=vae, prediction=prediction)
        return cls(Setup.open(Model.of(checkpoint), DeviceOptions(device, precision, threads, conv)), cap)

    @property
    def device(self) -> str:
        return self._setup.backend.device

    @property
    def precision(self) -> str:
        return self._setup.precision

    def generate(
        self, prompt: str, *, on_event: OnEvent | None = None, keep_images: bool = True, **settings: Any
    ) -> Result:
        """Make pictures. docs/python.md lists the settings. An exception raised by `on_event` stops the job.

        Without `keep_images` only `on_event` gets the images, so a long job's memory does not grow.
        """
        known = [field.name for field in fields(Request)]
        if unknown := sorted(settings.keys() - set(known)):
            raise RequestError(f"Unknown setting {unknown[0]!r}. The settings are: {', '.join(known[1:])}.")
        if not keep_images and on_event is None:
            raise RequestError("With keep_images=False the images would be lost. Pass an on_event that takes them.")
        result = Result([], [], [], [], [])

        def report(event: Event) -> None:
            if isinstance(event, Picture):
                if keep_images:
                    result.images.append(event.image)
                result.seeds.append(event.seed)
                result.parameters.append(event.parameters)
            elif isinstance(event, Note):
                result.notes.append(event.text)
            if on_event:
                on_event(event)

        with self._using():
            return replace(result, passes=self._run(Request(prompt=prompt, **settings), report))

    def switch(
        self, model: Location | None, *, vae: Location | None = None, prediction: Prediction | None = None
    ) -> None:
        """Use another checkpoint. Within an architecture its weights are copied over the old; nothing is rebuilt."""
        new = Model.of(open_checkpoint(model, vae=vae, prediction=prediction))
        assert new.tensors is not None
        with self._using():
            if new.architecture == self._setup.model.architecture:
                self._executor.switch(new.tensors)
                self._setup = replace(self._setup, model=new)
            else:
                self._executor.release_all()
                self._setup = Setup.open(new, self._setup.options, self._setup.backend)
                self._executor = Executor(self._setup.planner, new.tensors)
            self._hash = None

    def close(self) -> None:
        """Free the weights, the arena and the captured graphs. Closing twice is harmless."""
        with self._lock:
            if not self._closed:
                with self._using():
                    self._executor.release_all()
                    self._setup.backend.close()
                self._closed = True

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise ImpastoError("This pipeline is closed. Make another with Pipeline.load.")
            if self._busy:  # the lock lets the same thread in, but a second job would overwrite the first one's arena
                raise ImpastoError("A pipeline cannot be used from its own on_event. Raise there to stop the job.")
            try:
                self._busy = True
                with self._setup.backend.active():
                    yield
            except MemoryError as error:
                _drop_locals(error)
                self._executor.release_all()
                raise OutOfMemoryError(
                    f"{self.device} ran out of memory. Pass --max-memory with what is really free, "
                    "and Impasto will fit the job into that, or ask for a smaller size."
                ) from error
            finally:
                self._busy = False

    def _run(self, request: Request, report: OnEvent) -> list[PassReport]:
        setup, checkpoint = self._setup, self._setup.model.checkpoint
        assert checkpoint is not None
        settings = settle(request, checkpoint.architecture, checkpoint.training)
        texts = [request.prompt, request.negative_prompt][: 1 + settings.guided]
        prompts = [parse_prompt(text) for text in texts]
        store = EngineStore()
        engines, skipped = store.usable(setup.target)
        layouts = partial(
            lay_out, setup, settings, [len(p) for p in prompts], Catalogue(engines, store.pinned(setup.target))
        )
        fitted = fit(setup, self._executor, settings, layouts, self._max_memory)
        job = Job(setup, self._executor, settings, fitted, report)

        syntax = dict.fromkeys(note for text in texts for note in unsupported_syntax(text))
        if setup.precision == "fp8":
            report(Note("The UNet's large linear layers run in FP8, which changes the picture slightly."))
        for text in (*checkpoint.notes, *settings.notes, *syntax, *skipped, *fitted.notes):
            report(Note(text))
        for text in _engine_notes(setup, fitted.layout, strict=request.strict):
            report(Note(text))
        hashing = self._hash = self._hash or _hash_meanwhile(checkpoint)
        return job.run(prompts, lambda seed: parameters_text(settings, seed, checkpoint.name, hashing.result()))


def _drop_locals(error: BaseException | None) -> None:
    """The frames of a stopped job hold its weights and arena for as long as anyone keeps the exception."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _engine_notes(setup: Setup, layout: Layout, *, strict: bool) -> list[str]:
    notes = []
    for number, each in enumerate(layout.passes, 1):
        for choice in each.choices:
            cure = (
                f"\nTo tune for it: {setup.build_command(choice.suggested_profile)}" if choice.suggested_profile else ""
            )
            if strict and choice.engine is None:
                reason = choice.summary.replace(", so default kernels run", "")
                raise EngineError(f"Pass {number}, {reason} --strict forbids default kernels.{cure}")
            notes.append(f"Pass {number}, {choice.summary}{cure}")
    return notes


def _hash_meanwhile(checkpoint: Checkpoint) -> Future[str | None]:
    """A file's first hash takes seconds. The thread is a daemon so that Ctrl-C need not wait for it."""
    future: Future[str | None] = Future()

    def work() -> None:
        try:
            future.set_result(model_hash(checkpoint))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
