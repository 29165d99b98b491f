"""Builds engines for many models and profiles. Each engine is built once, and a bad file fails only itself."""

import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from impasto._files import Location
from impasto.checkpoints.detect import CHECKPOINT, kind_of
from impasto.checkpoints.lookup import NO_MODELS, models_in
from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Profile, Range
from impasto.engines.store import EngineStore
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.pipeline.builds.profiles import profile_for
from impasto.pipeline.builds.tune import StoredFormats, build, eight_bit_formats
from impasto.pipeline.conditioning.reference import reference_tokens
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Event, Note, OnEvent, Progress
from impasto.pipeline.images.read import GivenPicture
from impasto.pipeline.model import NO_CHOICES, Model, ModelChoices, ModelOnDevice
from impasto.runtime.planner import Planner
from impasto.tensors.files.readers import open_file


@dataclass(frozen=True)
class BuildRequest:
    model: Location | None  # as for -m, or an architecture's name, or a folder of checkpoints
    profiles: tuple[Profile, ...] = ()  # if empty, the model's native size is built
    choices: ModelChoices = NO_CHOICES
    references: tuple[GivenPicture, ...] = ()  # pictures like those that the jobs will be given


class BuildResult(NamedTuple):
    engine: Engine
    built: bool  # False if it was there already
    seconds: float
    models: list[str]  # the names of the models that it was requested for


class BuildFailure(NamedTuple):
    subject: str  # a file, or a profile for an architecture
    message: str


@dataclass
class BuildReport:
    engines: list[BuildResult] = field(default_factory=list)
    failures: list[BuildFailure] = field(default_factory=list)


class EngineBuilder(Protocol):
    """Makes engines of one kind. `make` gets models without their weights, so that their files need not stay open."""

    def batch(self, model: Model, location: Location | None, profile: Profile) -> Hashable:
        """A key that is equal for profiles that are built together, once for all their models."""

    def make(
        self, model: Model, location: Location | None, profiles: Sequence[Profile], on_event: OnEvent
    ) -> list[tuple[Engine, bool]]:
        """Each profile's engine, and whether it had to be built."""

    def close(self) -> None: ...


def build_all(
    requests: Sequence[BuildRequest],
    options: DeviceOptions,
    store: EngineStore,
    on_event: OnEvent,
    *,
    force: bool = False,
    refit: bool = True,
) -> BuildReport:
    """Build every request's engines.

    A fault that would stop them all is raised before any work. Other failures go into the report, and into a note.
    """
    for request in requests:
        _check_names(request.profiles)
    store.check_writable()
    for text in options.notes:
        on_event(Note(text))
    builder: EngineBuilder
    if options.device == "tensorrt":
        from impasto.pipeline.builds.tensorrt import TensorRTMaker

        builder = TensorRTMaker(options, store, on_event, force=force, refit=refit)
    elif refit:
        builder = _KernelTuner(options, store, force)
    else:
        raise RequestError("--no-refit is for --device tensorrt; other engines hold no weights. Drop it.")
    with closing(builder):
        queue = _BuildQueue(builder, on_event)
        for request in requests:
            queue.add(request)
        return queue.run()


class _KernelTuner:
    def __init__(self, options: DeviceOptions, store: EngineStore, force: bool) -> None:
        self._options, self._backend, self._store, self._force = options, options.open(), store, force
        self._planner = Planner(self._backend)
        self._stored: dict[Target, set[StoredFormats]] = {}  # of the files that multiply in 8 bits

    def batch(self, model: Model, location: Location | None, profile: Profile) -> Hashable:
        setup = self._setup(model)
        self._stored.setdefault(setup.target, set()).update(eight_bit_formats(setup))
        return setup.target, profile

    def make(
        self, model: Model, location: Location | None, profiles: Sequence[Profile], on_event: OnEvent
    ) -> list[tuple[Engine, bool]]:
        setup = self._setup(model)
        stored = self._stored[setup.target]
        return [build(setup, profile, self._store, on_event, force=self._force, stored=stored) for profile in profiles]

    def close(self) -> None:
        self._backend.close()

    def _setup(self, model: Model) -> ModelOnDevice:
        """Models share the planner, so what two of them have in common is planned once."""
        return ModelOnDevice(model, self._options, self._planner)


class _BuildBatch(NamedTuple):
    model: Model
    location: Location | None
    wanted: dict[Profile, list[str]]  # each profile, with the names of the models that it was requested for


class _BuildQueue:
    def __init__(self, builder: EngineBuilder, on_event: OnEvent) -> None:
        self._builder, self._on_event = builder, on_event
        self._report = BuildReport()
        self._batches: dict[Hashable, _BuildBatch] = {}

    def add(self, request: BuildRequest) -> None:
        for location, model in self._models(request.model, request.choices):
            bare = Model(model.architecture, model.training)
            name = model.checkpoint.name if model.checkpoint else model.architecture.key
            native = Range.static(model.training.native_size)
            for written in dict.fromkeys(request.profiles or [Profile("", native, native)]):
                try:
                    profile = profile_for(model, written, reference_tokens(request.references, model))
                    key = self._builder.batch(model, location, profile)
                except RequestError as error:
                    self._fail(f"{written.name} for {name}", error)
                    continue
                batch = self._batches.setdefault(key, _BuildBatch(bare, location, {}))
                batch.wanted.setdefault(profile, []).append(name)

    def run(self) -> BuildReport:
        for number, (model, location, wanted) in enumerate(self._batches.values(), 1):
            names = " and ".join(profile.name for profile in wanted)
            subject = f"{names} for {model.architecture.key}"
            report = partial(self._relay, f"Engine {number} of {len(self._batches)}, {subject}")
            report(Progress("", 0, 1))
            began = time.perf_counter()
            try:
                made = self._builder.make(model, location, list(wanted), report)
            except ImpastoError as error:
                self._fail(subject, error)
            else:
                seconds = time.perf_counter() - began
                self._report.engines += (BuildResult(*pair, seconds, wanted[pair[0].profile]) for pair in made)
        return self._report

    def _relay(self, task: str, event: Event) -> None:
        self._on_event(replace(event, task=task) if isinstance(event, Progress) else event)

    def _models(self, named: Location | None, choices: ModelChoices) -> Iterator[tuple[Location | None, Model]]:
        """Open the model or folder of models at `named`. Those that cannot be opened are reported and skipped."""
        try:
            collection = models_in(named)
        except ModelError as error:
            self._fail(str(named), error)
            return
        locations: Sequence[Location | None] = collection or [named]
        passed_over = 0
        for done, location in enumerate(locations):
            if collection:
                self._on_event(Progress(f"Reading {named}", done, len(collection)))
            try:
                yield location, Model.named(location, choices)
            except ImpastoError as error:
                if collection and (kind := _other_kind(collection[done])):
                    self._on_event(Note(f"Passed over {location}, which is {kind}."))
                    passed_over += 1
                else:
                    self._fail("the demo model" if location is None else os.fspath(location) or '""', error)
        if passed_over == len(locations):
            self._fail(str(named), ModelError(NO_MODELS))

    def _fail(self, subject: str, error: ImpastoError) -> None:
        self._report.failures.append(BuildFailure(subject, str(error)))
        self._on_event(Note(f"Cannot build {subject}: {error}"))


def _check_names(profiles: Sequence[Profile]) -> None:
    first: dict[str, Profile] = {}
    for profile in profiles:
        if first.setdefault(profile.name, profile) != profile:
            raise RequestError(
                f"Two different profiles are named {profile.name}, and one would replace the other. Rename one:\n"
                f"  {first[profile.name].spec()}\n  {profile.spec()}"
            )


def _other_kind(path: Path) -> str | None:
    """What a valid file is, if it is no checkpoint. People keep VAEs and LoRAs beside theirs, which is no failure."""
    try:
        kind = kind_of(open_file(path))
    except (ImpastoError, OSError):
        return None
    return None if kind is CHECKPOINT else kind.phrase
