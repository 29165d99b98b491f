"""Engines and pins on disk: one file each and no index, so that deleting or copying a file by hand is enough."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from impasto._files import home, write_atomically
from impasto._staging import patiently, staging_folder
from impasto.engines.engine import Engine, Target
from impasto.engines.engine_records import PinRecord, decode_engine, encode_engine
from impasto.engines.records import UnreadableRecordError, digest, read_record, structure, write_record
from impasto.errors import EngineError

_REMEDIES = {"engine": "Build it again, or delete the file.", "pin": "Pin the engine again, or delete the file."}
_ALL_PROFILES = "*"  # the lock on a target's compiled files; no profile can have this name

T = TypeVar("T")


class SkippedFile(NamedTuple):
    path: Path
    message: str  # names the file, and says what to do

    def __str__(self) -> str:
        return self.message


class EngineStore:
    """The folder of engines and pins.

    Where a method takes `architecture`, `device` and `precision`, they narrow down a name that several targets share.
    Any part of the device's description will do.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home() / "engines"

    def check_writable(self) -> None:
        """Raise if the store cannot be written to, so that a build fails before its tuning and not after."""
        with self._writing(), staging_folder(self.root) as folder:
            (folder / "probe").write_bytes(b"probe")

    @contextmanager
    def building(self, target: Target, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold one engine's lock, which is released if its process dies.

        Call `find` inside the block, since another process may have built the engine meanwhile.
        """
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
        """Hold the lock on a target's compiled files, and yield a scratch folder. Unused files are deleted after."""
        with self.building(target, _ALL_PROFILES, on_wait):
            try:
                with self._writing(), staging_folder(self.root) as scratch:
                    yield scratch
            finally:
                self._delete_unused_compiled(target)

    def save_compiled(self, target: Target, contents: bytes | memoryview) -> tuple[Path, str]:
        """Save a compiled file, and return its path and checksum.

        No file is replaced, so existing engines stay valid until they are saved with the new one.
        """
        checksum = hashlib.sha256(contents).hexdigest()
        with self._writing():
            write_atomically(path := self._compiled_path(target, checksum), cast(bytes, contents))
        return path, checksum

    def save(self, engine: Engine) -> Engine:
        """Save an engine, replacing its target's engine of that name, and return it with its path."""
        path = self._path("engine", engine.target, engine.name)
        with self._writing():
            write_record(path, "engine", encode_engine(engine))
        return replace(engine, path=path)

    def find(self, target: Target, name: str) -> Engine | None:
        """The target's engine of this name, or None if its file is absent or damaged."""
        with suppress(FileNotFoundError, UnreadableRecordError):
            return self._read_engine(self._path("engine", target, name))
        return None

    def scan(self) -> tuple[list[Engine], list[SkippedFile]]:
        """Every sound engine, by target and name, and every file that had to be skipped."""
        return self._scan("")

    def usable(self, target: Target) -> tuple[list[Engine], list[str]]:
        """The target's engines, and notes on those of its architecture that were skipped."""
        engines, problems = self._scan(f"{_slug(target.architecture)}_")
        usable = [engine for engine in engines if engine.target == target]
        names = {engine.name for engine in usable}
        skipped: dict[Target, list[str]] = {}
        for engine in engines:
            # An engine that has also been built for this target needs no note.
            if engine.target.architecture == target.architecture and engine.name not in names:
                skipped.setdefault(engine.target, []).append(engine.name)
        notes = [
            f"Skipped engine{'s' * (len(group) > 1)} {', '.join(group)}: built for {other.precision} on "
            f"{other.device}, and this is {target.precision} on {target.device}."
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
                _delete(self._path("pin", engine.target))
            _delete(self._path("engine", engine.target, name))
        return engine

    def pin(
        self, name: str, *, architecture: str | None = None, device: str | None = None, precision: str | None = None
    ) -> Engine:
        """Prefer this engine wherever it covers the request. Replaces its target's pin."""
        engine = self._resolve(name, architecture, device, precision)
        with self._writing():
            write_record(self._path("pin", engine.target), "pin", asdict(PinRecord(engine.target, name)))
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
                _delete(self._path("pin", target))
        return {target: pins[target] for target in targets}

    def pinned(self, target: Target) -> str | None:
        """The name of the pinned engine, unless its file has been deleted."""
        try:
            _, name = self._read_pin(self._path("pin", target))
        except (FileNotFoundError, UnreadableRecordError):
            return None
        return name if self._path("engine", target, name).exists() else None

    def _path(self, kind: str, target: Target, name: str = "pinned") -> Path:
        """The file of an engine or a pin. Its name has at most 78 characters.

        The words are for people, and the hash keeps apart names that a file system would confuse.
        """
        unique = digest([*astuple(target), name])[:16]
        return self.root / f"{_slug(target.architecture)}_{_slug(name)}_{unique}.{kind}.json"

    def _compiled_path(self, target: Target, checksum: str) -> Path:
        return self.root / f"{_stem(target)}_{checksum[:16]}.plan"

    def _delete_unused_compiled(self, target: Target) -> None:
        engines, problems = self._scan(f"{_slug(target.architecture)}_")
        if problems:  # an unreadable engine may yet be mended, and may need one of these files
            return
        used = {file.path.stem for engine in engines for file in engine.compiled}
        for path in self.root.glob(f"{_stem(target)}_*"):
            if path.suffix in (".plan", ".kernels") and path.stem not in used:
                with suppress(OSError):
                    path.unlink()

    def _scan(self, prefix: str) -> tuple[list[Engine], list[SkippedFile]]:
        engines, problems = self._read_all("engine", prefix, self._read_engine)
        engines.sort(key=lambda engine: (engine.target, engine.name))
        return engines, problems + self._read_all("pin", prefix, self._read_pin)[1]

    def _read_all(self, kind: str, prefix: str, read: Callable[[Path], T]) -> tuple[list[T], list[SkippedFile]]:
        try:
            paths = sorted(self.root.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return [], []
        except OSError as error:
            return [], [
                SkippedFile(self.root, f"{self.root} cannot be read ({error.strerror}). Check its permissions.")
            ]
        found, problems = [], []
        for path in paths:
            if path.name.startswith(prefix) and path.name.endswith(f".{kind}.json") and path.name[0] != ".":
                try:
                    found.append(read(path))
                except FileNotFoundError:
                    continue  # removed since it was listed
                except UnreadableRecordError as error:
                    problems.append(SkippedFile(path, f"Skipped {path}: it {error}. {error.remedy or _REMEDIES[kind]}"))
        return found, problems

    def _read_engine(self, path: Path) -> Engine:
        engine = read_record(path, "engine", lambda body: decode_engine(body, self._compiled_path))
        _check_file_name(path, self._path("engine", engine.target, engine.name))
        return replace(engine, path=path)

    def _read_pin(self, path: Path) -> tuple[Target, str]:
        pin = read_record(path, "pin", lambda body: structure(body, PinRecord))
        _check_file_name(path, self._path("pin", pin.target))
        return pin.target, pin.name

    def _resolve(self, name: str, architecture: str | None, device: str | None, precision: str | None) -> Engine:
        """The one engine that has this name and passes the filters. The error lists what there is."""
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


def _delete(path: Path) -> None:
    patiently(lambda: path.unlink(missing_ok=True))


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:24].strip("-") or "x"


def _stem(target: Target) -> str:
    return f"{_slug(target.architecture)}_{digest(astuple(target))[:16]}"


def _check_file_name(path: Path, expected: Path) -> None:
    # A copy under another name would outlive `remove` and shadow a rebuild.
    if path.name != expected.name:
        raise UnreadableRecordError("has been copied or renamed", f"Rename it to {expected.name}, or delete it.")


def _narrow(targets: list[Target], architecture: str | None, device: str | None, precision: str | None) -> list[Target]:
    targets = [t for t in targets if architecture in (None, t.architecture) and precision in (None, t.precision)]
    # An exact match takes precedence, or "RTX 4070" could never be told from "RTX 4070 Ti".
    exact = [target for target in targets if target.device == device]
    return exact or [target for target in targets if (device or "").lower() in target.device.lower()]
