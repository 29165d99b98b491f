"""Kernel timings, shared by all engines of one device and precision so that no op is timed twice."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from impasto._files import home
from impasto.engines.records import Positive, UnreadableRecordError, digest, read_record, structure, write_record
from impasto.errors import EngineError
from impasto.graph.signature import Signature

SAVE_INTERVAL = 1.0  # seconds between saves, which is about all that a killed build loses
MAX_SIGNATURES = 4000  # the oldest are forgotten; a profile adds about a hundred
_LOCK_TIMEOUT = 10.0

_Timings = dict[Signature, dict[str, float | None]]  # None marks a kernel that was tried and cannot run


@dataclass(frozen=True)
class _TimingsRecord:
    device: str
    precision: str
    timings: list[tuple[str, tuple[Positive, ...], dict[str, float | None]]]  # an op's family, size and seconds


class TimingCache:
    """The timings of one device and precision. With `fresh`, those on disk are ignored, and new ones replace them."""

    def __init__(self, device: str, precision: str, root: Path | None = None, *, fresh: bool = False) -> None:
        self.path = (root or home() / "timings") / f"{digest([device, precision])[:16]}.timings.json"
        self._device, self._precision = device, precision
        self._fresh = fresh
        self._known = {} if fresh else self._read()
        self._unsaved: _Timings = {}
        self._saved_at = time.monotonic()

    def get(self, signature: Signature, kernels: Sequence[str]) -> dict[str, float] | None:
        """The seconds of each of `kernels` that can run, or None unless all of them have been tried."""
        known = self._known.get(signature, {})
        if not known.keys() >= set(kernels):
            return None
        return {kernel: seconds for kernel in kernels if (seconds := known[kernel]) is not None}

    def put(self, signature: Signature, kernels: Sequence[str], seconds: Mapping[str, float]) -> None:
        """Replace all of a signature's timings, because only those that were taken together can be compared."""
        entry = {kernel: float(seconds[kernel]) if kernel in seconds else None for kernel in kernels}
        self._known[signature] = self._unsaved[signature] = entry
        if time.monotonic() - self._saved_at >= SAVE_INTERVAL:
            self.save()

    def save(self) -> None:
        """Merge with what other builds have saved. A failure is no error: it only costs the next build some time."""
        from filelock import FileLock

        if not self._unsaved:
            return
        with suppress(OSError, EngineError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT):
                others = {key: entry for key, entry in self._read().items() if key not in self._unsaved}
                entries = [[*key, entry] for key, entry in (others | self._unsaved).items()][-MAX_SIGNATURES:]
                body = {"device": self._device, "precision": self._precision, "timings": entries}
                write_record(self.path, "timings", body)
            self._unsaved = {}
            if not self._fresh:
                self._known = others | self._known
        self._saved_at = time.monotonic()

    def _read(self) -> _Timings:
        try:
            return read_record(self.path, "timings", self._decode)
        except (FileNotFoundError, UnreadableRecordError):
            return {}

    def _decode(self, body: object) -> _Timings:
        record = structure(body, _TimingsRecord)
        if (record.device, record.precision) != (self._device, self._precision):
            raise ValueError("timings of another device")
        return {Signature(family, size): seconds for family, size, seconds in record.timings}
