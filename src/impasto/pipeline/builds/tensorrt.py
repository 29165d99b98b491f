"""Building for TensorRT. All of a target's profiles go into one plan, so that the card holds the weights once."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from impasto._files import Location
from impasto.backends.compiled import Compiled
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Profile, Range
from impasto.engines.store import EngineStore
from impasto.engines.tuned_kernels import KernelChoices
from impasto.errors import DeviceError, EngineError, OutOfMemoryError, RequestError
from impasto.export import require_onnx
from impasto.families.base import DENOISER
from impasto.families.sd.architecture import StableDiffusion, require_unet
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Note, OnEvent, Progress
from impasto.pipeline.model import Model
from impasto.tensorrt.compiler import Compiler, weights_digest
from impasto.tensorrt.library import open_library

MAX_PROFILES = 64  # each is compiled by itself, in minutes


class TensorRTMaker:
    def __init__(
        self, options: DeviceOptions, store: EngineStore, on_event: OnEvent, *, force: bool, refit: bool
    ) -> None:
        if options.conv != "auto":
            raise RequestError(f"--conv {options.conv} is not for tensorrt, which chooses for itself. Drop it.")
        if options.attention != "auto":
            raise RequestError("tensorrt has no 8-bit attention. Drop --attention.")
        self._compiler = compiler = Compiler(open_library())
        require_onnx()
        if options.precision not in ("auto", *compiler.precisions):
            raise DeviceError(f"tensorrt has no {options.precision}. Choose from: {', '.join(compiler.precisions)}.")
        self._precision = next(name for name in compiler.precisions if options.precision in ("auto", name))
        self._store, self._force, self._refit = store, force, refit and compiler.can_refit
        if refit and not compiler.can_refit:
            on_event(
                Note(
                    f"With no card here, {compiler.library.name} cannot build an engine that is refitted. "
                    "Each checkpoint gets its own, with its weights built in."
                )
            )

    def batch(self, model: Model, location: Location | None, profile: Profile) -> Hashable:
        return self._target(model), "" if self._refit else os.fspath(location or "")

    def make(
        self, model: Model, location: Location | None, profiles: Sequence[Profile], on_event: OnEvent
    ) -> list[tuple[Engine, bool]]:
        target, checkpoint = self._target(model), None if self._refit else _checkpoint(location)
        weights = weights_digest(checkpoint.tensors[DENOISER]) if checkpoint else None
        waiting = Note(f"Another process is building for {target.architecture}; waiting for it.")
        with self._store.compiling(target, lambda: on_event(waiting)) as scratch:
            engines = {engine.name: engine for engine in self._store.usable(target)[0]}
            lacking = [p for p in profiles if self._force or not _serves(engines.get(p.name), p, weights)]
            for profile in lacking:
                if (old := engines.get(profile.name)) and old.profile != profile:
                    on_event(Note(f"Replacing engine {profile.name}, which was {old.profile.spec()}"))
            if lacking:
                if kept := sorted(engines.keys() - {profile.name for profile in lacking}):
                    on_event(Note(f"One plan holds every profile, so it is built with {', '.join(kept)} too."))
                # By name, so that Runner, which breaks its last tie by number, chooses as `explain` does.
                every = {name: engine.profile for name, engine in engines.items()} | {p.name: p for p in lacking}
                ordered = [every[name] for name in sorted(every)]
                files = self._compile(model, checkpoint, weights, ordered, scratch, on_event)
                for profile, file in zip(ordered, files, strict=True):
                    engines[profile.name] = self._save(model, profile, file, engines.get(profile.name))
        return [(engines[profile.name], profile in lacking) for profile in profiles]

    def close(self) -> None: ...

    def _target(self, model: Model) -> Target:
        return Target(_unet_architecture(model).key, self._compiler.fingerprint, self._precision)

    def _compile(
        self,
        model: Model,
        checkpoint: Checkpoint | None,
        weights: str | None,
        profiles: Sequence[Profile],
        scratch: Path,
        on_event: OnEvent,
    ) -> list[Compiled]:
        if len(profiles) > MAX_PROFILES:
            raise EngineError(
                f"The plan would hold {len(profiles)} profiles, and the limit is {MAX_PROFILES}. "
                "Widen their ranges, or take some away with `impasto engines remove`."
            )
        try:
            built = self._compiler.compile(
                _unet_architecture(model),
                self._precision,
                profiles,
                checkpoint.tensors[DENOISER] if checkpoint else None,
                scratch,
                lambda *counts: on_event(Progress("Compiling", *counts)),
            )
        except MemoryError as error:
            raise OutOfMemoryError("TensorRT ran out of memory while building. Lower the profiles' max.") from error
        except EngineError as error:
            raise EngineError(f"{error}\nTry smaller profiles{', or --no-refit' * self._refit}.") from error
        path, checksum = self._store.save_compiled(self._target(model), built.plan)
        return [
            Compiled(path, checksum, number, nbytes, self._precision, weights, checkpoint.name if checkpoint else "")
            for number, nbytes in enumerate(built.workspaces)
        ]

    def _save(self, model: Model, profile: Profile, file: Compiled, old: Engine | None) -> Engine:
        """An engine's files for other weights stay, unless the profile has changed."""
        others = [other for other in old.compiled if other.weights != file.weights] if old else []
        files = (file, *others) if old and old.profile == profile else (file,)
        units = model.architecture.context_width, model.architecture.vae.scale
        memory = Range.static(max(file.memory_bytes for file in files))
        return self._store.save(Engine(profile, self._target(model), *units, KernelChoices(), memory, files))


def _unet_architecture(model: Model) -> StableDiffusion:
    return require_unet(model.architecture, "TensorRT")


def _checkpoint(location: Location | None) -> Checkpoint:
    if checkpoint := Model.named(location).checkpoint:
        return checkpoint
    raise RequestError(
        f"This engine has its weights built in, and {os.fspath(location or '')} is only an architecture. "
        "Name a checkpoint, or build with a card and without --no-refit."
    )


def _serves(engine: Engine | None, profile: Profile, weights: str | None) -> bool:
    files = engine.compiled if engine and engine.profile == profile else ()
    return any(file.weights == weights and file.path.exists() for file in files)
