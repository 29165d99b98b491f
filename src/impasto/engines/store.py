"""Engines and pins on disk: one file each and no index, so that deleting or copying a file by hand is enough."""

import hashlib
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from impasto._files import home, write_atomically
from impasto.backends.compiled import Compiled
from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Range, parse_profile
from impasto.engines.records import (
    UnreadableRecordError,
    decode_signature,
    digest,
    positive,
    read_record,
    typed,
    write_record,
)
from impasto.engines.tuned_kernels import KernelChoices
from impasto.errors import EngineError

_REMEDIES = {"engine": "Build it again, or delete the file.", "pin": "Pin the engine again, or delete the file."}
_COMPILED_KEYS = ("sha256", "profile", "memory_bytes", "weights", "model")
_ALL_PROFILES = "*"  # the lock on a target's compiled files; no profile can have this name
_STALE_SECONDS = 3600  # a temporary file this old was left by a killed process

T = TypeVar("T")


class Problem(NamedTuple):
    path: Path
    message: str  # names the file, and says what to do

    def __str__(self) -> str:
        return self.message


class EngineStore:
    """Where a method takes `architecture`, `device` and `precision`, they narrow down a name that several targets
    share. Any part of the device's description will do.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home() / "engines"

    def check_writable(self) -> None:
        """Fail now, and not after the tuning."""
        with self._writing():
            probe = self.root / f".{secrets.token_hex(6)}.tmp"
            write_atomically(probe, b"probe")
            probe.unlink()

    @contextmanager
    def building(self, target: Target, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold one engine's lock, which dies with its process. Inside, `find` tells whether the work is still to do."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.root / "locks" / f"{digest([*astuple(target), name])[:16]}.lock")
        with self._writing():
            (self.root / "locks").mkdir(exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                on_wait()
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def compiling(self, target: Target, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Hold the lock on a target's compiled files, with a folder for scratch. Files left unused go at the end."""
        with self.building(target, _ALL_PROFILES, on_wait):
            scratch = self.root / f".{_stem(target)}.scratch"
            shutil.rmtree(scratch, ignore_errors=True)  # a killed build's
            try:
                with self._writing():
                    scratch.mkdir(exist_ok=True)
                    yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                self._sweep(target)

    def save_compiled(self, target: Target, contents: bytes | memoryview) -> tuple[Path, str]:
        """Its path and checksum. It replaces no file, so engines stay sound until they are saved with the new one."""
        checksum = hashlib.sha256(contents).hexdigest()
        with self._writing():
            write_atomically(path := self._compiled_path(target, checksum), cast(bytes, contents))
        return path, checksum

    def save(self, engine: Engine) -> Engine:
        """Replaces the target's engine of that name. Returns the engine with its path."""
        path = self._path("engine", engine.target, engine.name)
        with self._writing():
            write_record(path, "engine", _encode_engine(engine))
        for leftover in self.root.glob(".*.tmp"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _STALE_SECONDS:
                    leftover.unlink()
        return replace(engine, path=path)

    def find(self, target: Target, name: str) -> Engine | None:
        """None if it is absent or damaged."""
        with suppress(FileNotFoundError, UnreadableRecordError):
            return self._read_engine(self._path("engine", target, name))
        return None

    def scan(self) -> tuple[list[Engine], list[Problem]]:
        """Every sound engine, by target and name, and every file that had to be skipped."""
        return self._scan("")

    def usable(self, target: Target) -> tuple[list[Engine], list[str]]:
        """The target's engines, and notes on those of its architecture that were skipped."""
        engines, problems = self._scan(f"{_slug(target.architecture)}_")
        usable = [engine for engine in engines if engine.target == target]
        names = {engine.name for engine in usable}
        skipped: dict[Target, list[str]] = {}
        for engine in engines:
            # One that has been built again for this target is not missed.
            if engine.target.architecture == target.architecture and engine.name not in names:
                skipped.setdefault(engine.target, []).append(engine.name)
        notes = [
            f"Skipped engine{'s' * (len(group) > 1)} {', '.join(group)}: built for {other.precision} on "
            f"{other.device}, and this is {target.precision} on {target.device}. Run `impasto build` to tune for it."
            for other, group in skipped.items()
        ]
        return usable, [*map(str, problems), *notes]

    def remove(
        self, name: str, *, architecture: str | None = None, device: str | None = None, precision: str | None = None
    ) -> Engine:
        engine = self._resolve(name, architecture, device, precision)
        with self.compiling(engine.target) if engine.compiled else self._writing():
            # The pin goes first: a kill between the two must not leave it to attach to a later engine of that name.
            if self.pinned(engine.target) == name:
                self._path("pin", engine.target).unlink(missing_ok=True)
            self._path("engine", engine.target, name).unlink(missing_ok=True)
        return engine

    def pin(
        self, name: str, *, architecture: str | None = None, device: str | None = None, precision: str | None = None
    ) -> Engine:
        """Prefer this engine wherever it covers the request. Replaces its target's pin."""
        engine = self._resolve(name, architecture, device, precision)
        with self._writing():
            write_record(self._path("pin", engine.target), "pin", {"target": asdict(engine.target), "name": name})
        return engine

    def unpin(
        self,
        name: str | None = None,
        *,
        architecture: str | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> dict[Target, str]:
        """Drop every pin that matches, and return them. Only a name that is not pinned is an error."""
        pins = dict(self._read_all("pin", "", self._read_pin)[0])
        targets = _narrow([target for target in pins if name in (None, pins[target])], architecture, device, precision)
        if name is not None and not targets:
            listing = "".join(f"\n  {pinned}: {target}" for target, pinned in pins.items()) or " none."
            raise EngineError(f"No pin matches {name!r}. The pins are:{listing}")
        for target in targets:
            with self._writing():
                self._path("pin", target).unlink(missing_ok=True)
        return {target: pins[target] for target in targets}

    def pinned(self, target: Target) -> str | None:
        """The name of the pinned engine, unless its file has been deleted."""
        try:
            _, name = self._read_pin(self._path("pin", target))
        except (FileNotFoundError, UnreadableRecordError):
            return None
        return name if self._path("engine", target, name).exists() else None

    def _path(self, kind: str, target: Target, name: str = "pinned") -> Path:
        """At most 78 characters. The words are for people; the hash keeps apart names that a file system confuses."""
        unique = digest([*astuple(target), name])[:16]
        return self.root / f"{_slug(target.architecture)}_{_slug(name)}_{unique}.{kind}.json"

    def _compiled_path(self, target: Target, checksum: str) -> Path:
        return self.root / f"{_stem(target)}_{checksum[:16]}.plan"

    def _sweep(self, target: Target) -> None:
        engines, problems = self._scan(f"{_slug(target.architecture)}_")
        if problems:  # a file that cannot be read now may yet be mended, and name one of them
            return
        used = {file.path.stem for engine in engines for file in engine.compiled}
        for path in self.root.glob(f"{_stem(target)}_*"):
            if path.suffix in (".plan", ".kernels") and path.stem not in used:
                with suppress(OSError):
                    path.unlink()

    def _scan(self, prefix: str) -> tuple[list[Engine], list[Problem]]:
        engines, problems = self._read_all("engine", prefix, self._read_engine)
        engines.sort(key=lambda engine: (engine.target, engine.name))
        return engines, problems + self._read_all("pin", prefix, self._read_pin)[1]

    def _read_all(self, kind: str, prefix: str, read: Callable[[Path], T]) -> tuple[list[T], list[Problem]]:
        try:
            paths = sorted(self.root.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return [], []
        except OSError as error:
            return [], [Problem(self.root, f"{self.root} cannot be read ({error.strerror}). Check its permissions.")]
        found, problems = [], []
        for path in paths:
            if path.name.startswith(prefix) and path.name.endswith(f".{kind}.json") and path.name[0] != ".":
                try:
                    found.append(read(path))
                except FileNotFoundError:
                    continue  # removed since it was listed
                except UnreadableRecordError as error:
                    problems.append(Problem(path, f"Skipped {path}: it {error}. {error.remedy or _REMEDIES[kind]}"))
        return found, problems

    def _read_engine(self, path: Path) -> Engine:
        engine = read_record(path, "engine", lambda body: _decode_engine(body, self._compiled_path))
        _check_place(path, self._path("engine", engine.target, engine.name))
        return replace(engine, path=path)

    def _read_pin(self, path: Path) -> tuple[Target, str]:
        target, name = read_record(path, "pin", lambda body: (_decode_target(body["target"]), typed(body["name"], str)))
        _check_place(path, self._path("pin", target))
        return target, name

    def _resolve(self, name: str, architecture: str | None, device: str | None, precision: str | None) -> Engine:
        engines, problems = self.scan()
        named = {engine.target: engine for engine in engines if engine.name == name}
        matches = _narrow(list(named), architecture, device, precision)
        if len(matches) == 1:
            return named[matches[0]]
        listing = "".join(f"\n  {target}" for target in matches or named)
        if matches:
            raise EngineError(
                f"{len(matches)} engines are named {name!r}; say which by architecture (-m), "
                f"--device or --precision:{listing}"
            )
        if named:
            raise EngineError(f"No engine named {name!r} has that architecture, device and precision. It has:{listing}")
        others = ", ".join(sorted({engine.name for engine in engines}))
        advice = f"The engines are {others}." if others else "There are none; `impasto build` makes them."
        raise EngineError("\n".join([f"No engine is named {name!r}. {advice}", *map(str, problems)]))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise EngineError(
                f"Cannot write to the engine store {self.root} ({error.strerror or error}). "
                "Set IMPASTO_HOME to a folder that you can write to."
            ) from None


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:24].strip("-") or "x"


def _stem(target: Target) -> str:
    return f"{_slug(target.architecture)}_{digest(astuple(target))[:16]}"


def _check_place(path: Path, expected: Path) -> None:
    # A copy under another name would outlive `remove` and shadow a rebuild.
    if path.name != expected.name:
        raise UnreadableRecordError("has been copied or renamed", f"Rename it to {expected.name}, or delete it.")


def _narrow(targets: list[Target], architecture: str | None, device: str | None, precision: str | None) -> list[Target]:
    targets = [t for t in targets if architecture in (None, t.architecture) and precision in (None, t.precision)]
    # The whole description wins, or "RTX 4070" could never be told from "RTX 4070 Ti".
    exact = [target for target in targets if target.device == device]
    return exact or [target for target in targets if (device or "").lower() in target.device.lower()]


def _encode_engine(engine: Engine) -> dict[str, object]:
    compiled = [{key: getattr(file, key) for key in _COMPILED_KEYS} for file in engine.compiled]
    return {
        "profile": engine.profile.spec(),
        "target": asdict(engine.target),
        "context_width": engine.context_width,
        "scale": engine.scale,
        "memory_bytes": [int(nbytes) for nbytes in engine.memory],
        "choices": [[*signature, kernel] for signature, kernel in sorted(engine.choices.items())],
        **({"compiled": compiled} if compiled else {}),
    }


def _decode_engine(body: Any, locate: Callable[[Target, str], Path]) -> Engine:
    target = _decode_target(body["target"])
    choices = {decode_signature(family, size): typed(kernel, str) for family, size, kernel in body["choices"]}
    return Engine(
        parse_profile(typed(body["profile"], str)),
        target,
        positive(body["context_width"]),
        positive(body["scale"]),
        KernelChoices(choices),
        Range(*(typed(nbytes, int) for nbytes in body["memory_bytes"])),
        tuple(_decode_compiled(file, target, locate) for file in typed(body.get("compiled", []), list)),
    )


def _decode_compiled(body: Any, target: Target, locate: Callable[[Target, str], Path]) -> Compiled:
    checksum, profile, nbytes, weights, model = (body[key] for key in _COMPILED_KEYS)
    if not re.fullmatch("[0-9a-f]{64}", checksum) or min(typed(profile, int), typed(nbytes, int)) < 0:
        raise ValueError("expected a checksum and two counts")
    weights = None if weights is None else typed(weights, str)
    return Compiled(locate(target, checksum), checksum, profile, nbytes, target.precision, weights, typed(model, str))


def _decode_target(body: Any) -> Target:
    return Target(*(typed(body[key], str) for key in ("architecture", "device", "precision")))
