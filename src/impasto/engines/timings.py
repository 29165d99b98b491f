"""Kernel timings, shared by all engines of one device and precision so that no op is timed twice."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto._files import home
from impasto.engines.records import UnreadableRecordError, decode_signature, digest, read_record, typed, write_record
from impasto.errors import EngineError
from impasto.graph.signature import Signature

SAVE_INTERVAL = 1.0  # seconds: about as much measuring as a killed build loses
MAX_SIGNATURES = 4000  # the oldest are forgotten; a profile adds about a hundred
_LOCK_TIMEOUT = 10.0

_Timings = dict[Signature, dict[str, float | None]]  # None: the kernel was tried and cannot run


class TimingCache:
    """With `fresh`, only what this object is given is returned, and it replaces what is on disk."""

    def __init__(self, device: str, precision: str, root: Path | None = None, *, fresh: bool = False) -> None:
        self.path = (root or home() / "timings") / f"{digest([device, precision])[:16]}.timings.json"
        self._owner = {"device": device, "precision": precision}
        self._fresh = fresh
        self._known = {} if fresh else self._read()
        self._unsaved: _Timings = {}
        self._saved_at = time.monotonic()

    def get(self, signature: Signature, kernels: Sequence[str]) -> dict[str, float] | None:
        """Seconds for those of `kernels` that can run, or None unless all of them have been tried."""
        known = self._known.get(signature, {})
        if not known.keys() >= set(kernels):
            return None
        return {kernel: seconds for kernel in kernels if (seconds := known[kernel]) is not None}

    def put(self, signature: Signature, kernels: Sequence[str], seconds: Mapping[str, float]) -> None:
        """Replaces the signature's timings whole: only those taken together can be compared."""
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
                write_record(self.path, "timings", {**self._owner, "timings": entries})
            self._unsaved = {}
            if not self._fresh:
                self._known = others | self._known
        self._saved_at = time.monotonic()

    def _read(self) -> _Timings:
        try:
            return read_record(self.path, "timings", self._decode)
        except (FileNotFoundError, UnreadableRecordError):
            return {}

    def _decode(self, body: Any) -> _Timings:
        if any(body[key] != value for key, value in self._owner.items()):
            raise ValueError("timings of another device")
        return {
            decode_signature(family, size): {
                kernel: None if seconds is None else typed(seconds, float)
                for kernel, seconds in typed(entry, dict).items()
            }
            for family, size, entry in body["timings"]
        }
