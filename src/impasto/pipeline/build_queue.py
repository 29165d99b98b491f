"""Many models and profiles in one go: each engine is built once, and a bad file stops nothing but itself."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from impasto.backends.base import Backend
from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Profile, Range
from impasto.engines.store import EngineStore
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.pipeline.building import build
from impasto.pipeline.events import Event, Note, OnEvent, Progress
from impasto.pipeline.setup import DeviceOptions, Location, Model, Setup
from impasto.weights.formats import SUFFIXES, open_file
from impasto.weights.kinds import CHECKPOINT, kind_of

MAX_FOLDER_ENTRIES = 100_000  # far above any collection of models, far below a whole disk
_NO_MODELS = "It holds no checkpoint file and no diffusers folder. Name a folder that does."


@dataclass(frozen=True)
class Order:
    model: Location | None  # as for -m, or an architecture's name, or a folder of checkpoints
    profiles: tuple[Profile, ...] = ()  # none: the model's native size


class Finished(NamedTuple):
    engine: Engine
    built: bool  # False if it was there already
    seconds: float
    models: list[str]  # those that asked for it


class Failure(NamedTuple):
    subject: str  # a file, or a profile for an architecture
    message: str


@dataclass
class BuildReport:
    engines: list[Finished] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def build_all(
    orders: Sequence[Order], options: DeviceOptions, store: EngineStore, on_event: OnEvent, *, force: bool = False
) -> BuildReport:
    """Raises, before any work, for what would spoil all of it. Other failures are in the report, and in a note."""
    for order in orders:
        _check_names(order.profiles)
    store.check_writable()
    backend = options.open()
    try:
        queue = _Queue(options, backend, on_event)
        for order in orders:
            queue.add(order)
        return queue.run(store, force)
    finally:
        backend.close()


class _Queue:
    def __init__(self, options: DeviceOptions, backend: Backend, on_event: OnEvent) -> None:
        self._options, self._backend, self._on_event = options, backend, on_event
        self._report = BuildReport()
        self._setups: dict[Target, Setup] = {}
        self._wanted: dict[tuple[Target, Profile], list[str]] = {}

    def add(self, order: Order) -> None:
        for model in self._models(order.model):
            # Only the architecture matters from here on, so a collection's files need not all stay open.
            setup = Setup.open(Model(model.architecture, model.training), self._options, self._backend)
            self._setups.setdefault(setup.target, setup)
            name = model.checkpoint.name if model.checkpoint else setup.target.architecture
            native = Range.static(model.training.native_size)
            for profile in dict.fromkeys(order.profiles or [Profile("", native, native)]):
                self._wanted.setdefault((setup.target, profile), []).append(name)

    def run(self, store: EngineStore, force: bool) -> BuildReport:
        for number, ((target, profile), models) in enumerate(self._wanted.items(), 1):
            subject = f"{profile.name} for {target.architecture}"
            report = partial(self._relay, f"Engine {number} of {len(self._wanted)}, {subject}")
            report(Progress("", 0, 1))
            began = time.perf_counter()
            try:
                engine, built = build(self._setups[target], profile, store, report, force=force)
            except ImpastoError as error:
                self._fail(subject, error)
            else:
                self._report.engines.append(Finished(engine, built, time.perf_counter() - began, models))
        return self._report

    def _relay(self, task: str, event: Event) -> None:
        self._on_event(replace(event, task=task) if isinstance(event, Progress) else event)

    def _models(self, named: Location | None) -> Iterator[Model]:
        try:
            collection = _collection(named)
        except ModelError as error:
            self._fail(str(named), error)
            return
        locations: Sequence[Location | None] = collection or [named]
        passed_over = 0
        for done, location in enumerate(locations):
            if collection:
                self._on_event(Progress(f"Reading {named}", done, len(collection)))
            try:
                yield Model.named(location)
            except ImpastoError as error:
                if collection and (kind := _other_kind(collection[done])):
                    self._on_event(Note(f"Passed over {location}, which is {kind}."))
                    passed_over += 1
                else:
                    self._fail("the demo model" if location is None else os.fspath(location) or '""', error)
        if passed_over == len(locations):
            self._fail(str(named), ModelError(_NO_MODELS))

    def _fail(self, subject: str, error: ImpastoError) -> None:
        self._report.failures.append(Failure(subject, str(error)))
        self._on_event(Note(f"Cannot build {subject}: {error}"))


def _check_names(profiles: Sequence[Profile]) -> None:
    first: dict[str, Profile] = {}
    for profile in profiles:
        if first.setdefault(profile.name, profile) != profile:
            raise RequestError(
                f"Two different profiles are named {profile.name}, and one would replace the other. Rename one:\n"
                f"  {first[profile.name].spec()}\n  {profile.spec()}"
            )


def _collection(named: Location | None) -> list[Path]:
    """The models in and below a folder of models. Empty if `named` is anything else."""
    root = Path(os.path.expanduser(named or ""))  # noqa: PTH111 (pathlib's fails on an unknown user)
    if not named or not os.path.isdir(root):  # noqa: PTH112 (pathlib's fails on a name that is too long)
        return []
    found, entries, visited = [], 0, set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (entries := entries + len(subfolders) + len(files)) > MAX_FOLDER_ENTRIES:
            raise ModelError(f"It holds over {MAX_FOLDER_ENTRIES:,} files and folders. Name the folder of the models.")
        if (real := os.path.realpath(folder)) in visited:  # links can form a loop
            subfolders.clear()
        elif "model_index.json" in files or Path(folder, "unet", "config.json").is_file():
            found.append(Path(folder))
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if name[0] != ".")
            found += [
                Path(folder, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(SUFFIXES)
            ]
        visited.add(real)
    if not found:
        raise ModelError(_NO_MODELS)
    return [] if found == [root] else found


def _other_kind(path: Path) -> str | None:
    """People keep VAEs and LoRAs beside their checkpoints, and a sound one there is no failure."""
    try:
        kind = kind_of(open_file(path))
    except (ImpastoError, OSError):
        return None
    return None if kind is CHECKPOINT else kind.phrase
