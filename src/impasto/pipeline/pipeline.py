"""The Python API."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from impasto._files import Location
from impasto._units import parse_bytes
from impasto.backends.base import ConvMode
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.engines.available import AvailableEngines
from impasto.errors import EngineError, ImpastoError, RequestError
from impasto.families.base import DENOISER
from impasto.families.training import Prediction
from impasto.graph.values import ByteType
from impasto.graph.weight import BlockType
from impasto.pipeline.checks import switch
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Event, Note, OnEvent, PassReport, Picture, Result
from impasto.pipeline.fitting import fit
from impasto.pipeline.job import ImageSpec, Job
from impasto.pipeline.layout import Layout, lay_out, refiner_setup
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.png_text.fields import Made, recorded_networks
from impasto.pipeline.png_text.write import parameters_text
from impasto.pipeline.prepare import PreparedRequest, prepare_request
from impasto.pipeline.prompting import Encodings
from impasto.pipeline.request import Request
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.pipeline.settings import Settings
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.user_files import Locations, UserFiles

PipelineT = TypeVar("PipelineT", bound="Pipeline")


class Pipeline:
    """One checkpoint on one device. Make it with `load`. Calls from several threads run one after another."""

    def __init__(self, setup: ModelOnDevice, max_memory: int | None, files: UserFiles | None = None) -> None:
        self._setup, self._max_memory = setup, max_memory
        self._executor = setup.executor()
        self._lock = threading.RLock()
        self._files, self._encodings = files or UserFiles(), Encodings()
        self._closed = self._busy = False

    @classmethod
    def load(
        cls: type[PipelineT],
        model: Location | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        attention: str = "auto",
        vae: Location | None = None,
        text_encoders: Locations = None,
        prediction: Prediction | None = None,
        variant: str | None = None,
        threads: int | None = None,
        conv: ConvMode = "auto",
        max_memory: int | str | None = None,
        type: BlockType | None = None,
        lora_dir: Locations = None,
        embedding_dir: Locations = None,
        models: Location | None = None,
    ) -> PipelineT:
        """`model` is a checkpoint file, a diffusers folder, a name in `models`, a hub id, or None for the demo.

        The files are checked now and read by the first job, so they have to stay where they are.
        """
        cap = None if max_memory is None else parse_bytes(str(max_memory))
        files = UserFiles(lora_dir, embedding_dir, models)
        checkpoint = files.open_checkpoint(
            model, vae=vae, text_encoders=text_encoders, prediction=prediction, variant=variant
        )
        options = DeviceOptions(device, precision, threads, conv, type, attention)
        return cls(ModelOnDevice.open(Model.of(checkpoint), options), cap, files)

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
        if not switch("keep_images", keep_images) and on_event is None:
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
            prepared = prepare_request(Request(prompt=prompt, **settings), self._checkpoint, self._files)
            return replace(result, passes=self._run([(prepared, report)], prepared.settings.batch_size))

    def switch(
        self,
        model: Location | None,
        *,
        vae: Location | None = None,
        text_encoders: Locations = None,
        prediction: Prediction | None = None,
        variant: str | None = None,
    ) -> None:
        """Use another checkpoint. Within an architecture its weights are copied over the old; nothing is rebuilt."""
        new = Model.of(
            self._files.open_checkpoint(
                model, vae=vae, text_encoders=text_encoders, prediction=prediction, variant=variant
            )
        )
        with self._using():
            if new.architecture == self._setup.model.architecture:
                self._executor.switch(new.tensors)
                self._setup = replace(self._setup, model=new)
            else:
                self._executor.release_all()
                self._setup = ModelOnDevice.open(new, self._setup.options, self._setup.backend)
                self._executor = self._setup.executor()
            self._encodings.clear()

    def close(self) -> None:
        """Free the weights, the arena and the captured graphs. Closing twice is harmless."""
        with self._lock:
            if not self._closed:
                with self._using():
                    self._executor.release_all()
                    self._setup.backend.close()
                self._files.clear()
                self._encodings.clear()
                self._closed = True

    def __enter__(self: PipelineT) -> PipelineT:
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
                with self._executor.active():
                    yield
            finally:
                self._busy = False

    @property
    def _checkpoint(self) -> Checkpoint:
        assert self._setup.model.checkpoint is not None
        return self._setup.model.checkpoint

    def _run(self, requests: Sequence[tuple[PreparedRequest, OnEvent]], batch_size: int) -> list[PassReport]:
        def report(event: Event) -> None:
            for _, on_event in requests:
                on_event(event)

        executor, checkpoint, first = self._executor, self._checkpoint, requests[0][0]
        setup = self._setup.with_attention(first.settings.request.attention)
        count = sum(prepared.settings.count for prepared, _ in requests)
        settings = replace(first.settings, count=count, batch_size=min(count, batch_size))
        passes = [SamplingPass(setup.model, settings, index) for index in settings.canvas.passes]
        patched = {each: self._files.tensors(checkpoint, first.loras_in(each.index)) for each in passes}
        lora_notes = dict.fromkeys(note for _, notes in patched.values() for note in notes)
        weights = {each: tensors for each, (tensors, _) in patched.items()}
        # Merging LoRAs takes room, so the job is fitted to the pass that has the most.
        executor.switch(weights[max(passes, key=lambda each: len(first.loras_in(each.index)))] | settings.aux_tensors)
        engines = AvailableEngines.read(setup.target)
        layouts = partial(lay_out, setup, settings, first.rows, engines, hires_rows=first.hires_rows)
        fitted = fit(executor, settings, layouts, self._max_memory)
        setup.backend.allow_pinned(fitted.usage.pinned_bytes)

        for prepared, on_event in requests:
            for text in (*checkpoint.notes, *prepared.notes):
                on_event(Note(text))
        for text in (*setup.notes, *lora_notes, *passes[-1].notes, *engines.notes, *fitted.notes):
            report(Note(text))
        rounding = setup.rounding_notes(map(executor.plan, fitted.layout.sampling))
        rounding += setup.lora_notes(weights[each][DENOISER] for each in passes if first.loras_in(each.index))
        for text in (*rounding, *_engine_notes(setup, settings, fitted.layout)):
            report(Note(text))
        hashes = self._files.hashes(recorded_networks(checkpoint, settings), first.loras)

        def parameters(spec: ImageSpec, stored_types: frozenset[ByteType]) -> str:
            return parameters_text(Made(setup, spec.request, spec.seed, hashes, spec.variation, stored_types))

        specs = [
            ImageSpec(prepared, *prepared.settings.seeds(i), own)
            for prepared, own in requests
            for i in range(prepared.settings.count)
        ]
        with closing(StageRunner(executor, fitted.room, report)) as runner:
            job = Job(setup, runner, self._encodings, settings, fitted.layout, weights, parameters, hashes.are_made)
            return job.run(specs)


def _engine_notes(setup: ModelOnDevice, settings: Settings, layout: Layout) -> Iterator[str]:
    found = [(f"Pass {n}", setup, choice) for n, each in enumerate(layout.passes, 1) for choice in each.choices]
    if refiner := refiner_setup(setup, settings):
        choices = {c.summary: c for group in layout.groups if group.refining for c in group.refining.choices}
        found += [("Refiner", refiner, choice) for choice in choices.values()]
    for name, owner, choice in found:
        cure = f"\nTo tune for it: {owner.build_command(choice.suggested_profile)}" if choice.suggested_profile else ""
        if setup.backend.runs_only_engines and choice.engine is None:
            raise EngineError(f"{name}, {choice.summary} {setup.backend.device} runs only engines.{cure}")
        if settings.request.strict and choice.engine is None:
            reason = choice.summary.replace(", so default kernels run", "")
            raise EngineError(f"{name}, {reason} --strict forbids default kernels.{cure}")
        yield f"{name}, {choice.summary}{cure * choice.just_missed}"
