"""The jobs that are kept: their records in SQLite, and their pictures as files beside it."""

import itertools
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout

from impasto._staging import publish, staging_folder
from impasto._units import format_bytes
from impasto.errors import RequestError
from impasto.server.http_errors import RefusedError
from impasto.server.request_log import log

VERSION = 1
EMPTY_JOB_SECONDS = 7 * 24 * 3600  # how long a job that ended without a picture is kept
_RECORD_BYTES = 1024  # what a job's row counts for, beside its texts

Status = Literal["queued", "running", "done", "failed", "cancelled"]

# Every query goes by an index, and the triggers keep each owner's total, so none slows down as the store grows.
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    created INTEGER PRIMARY KEY,  -- microseconds since 1970
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    idempotency_key TEXT,
    digest TEXT,  -- of the body that came with that key
    summary TEXT NOT NULL,  -- JSON
    status TEXT NOT NULL DEFAULT 'queued',
    tries INTEGER NOT NULL DEFAULT 0,
    outcome TEXT NOT NULL DEFAULT '{{}}',  -- JSON
    expires REAL,
    bytes INTEGER NOT NULL  -- until the job ends, with its request and the most that its pictures can take
);
CREATE TABLE requests (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body TEXT NOT NULL);
CREATE TABLE pictures (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    file TEXT NOT NULL,
    parameters TEXT NOT NULL,  -- JSON
    bytes INTEGER NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TABLE usage (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE INDEX by_owner ON jobs (owner);
CREATE INDEX by_status ON jobs (status, owner);
CREATE UNIQUE INDEX by_key ON jobs (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX by_expiry ON jobs (expires) WHERE expires IS NOT NULL;
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN
    INSERT INTO usage VALUES (new.owner, new.bytes) ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER resized AFTER UPDATE OF bytes ON jobs BEGIN
    UPDATE usage SET bytes = bytes + new.bytes - old.bytes WHERE owner = new.owner;
END;
CREATE TRIGGER removed AFTER DELETE ON jobs BEGIN
    UPDATE usage SET bytes = bytes - old.bytes WHERE owner = old.owner;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_COLUMNS = "created, id, owner, status, tries, summary, outcome"


class StoredPicture(NamedTuple):
    number: int  # among the job's, from 0
    file: str  # within the store's folder
    parameters: str


@dataclass(frozen=True)
class StoredJob:
    created: int
    id: str
    owner: str
    status: Status
    tries: int
    summary: Mapping[str, Any]  # the model, the prompts, the size, the first seeds and the count
    outcome: Mapping[str, Any]  # once it has ended: when, its notes and its error
    pictures: Sequence[StoredPicture] = ()

    def seed_of(self, number: int) -> int:
        """Variations share their seed, and their own seeds count up."""
        return int(self.summary["seed"]) + (number if self.summary.get("variation_seed") is None else 0)


class Idempotency(NamedTuple):
    key: str
    digest: str


class RepeatedJobError(Exception):
    """The idempotency key is that of a job which exists."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id


class JobStore:
    """Any thread may call its methods, which wait for the disk. Whatever a client asks for goes by its owner."""

    def __init__(self, folder: Path, quota: int) -> None:
        self.folder, self.quota, self._lock = folder, quota, threading.RLock()
        self._closing = ExitStack()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.path, file_lock = _claim(folder)
            self._closing.callback(file_lock.release)
            self._database = self._closing.enter_context(closing(_connect(self.path)))
            self._staging = self._closing.enter_context(staging_folder(folder))
            (self._latest,) = self._database.execute("SELECT coalesce(max(created), 0) FROM jobs").fetchone()
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise RequestError(f"Cannot keep jobs in {folder}: {cause}. Pass another folder with --outputs.") from error

    def close(self) -> None:
        with self._lock:
            self._closing.close()

    # What clients ask for.

    def find(self, owner: str, job_id: str) -> StoredJob:
        if not (found := self._select("id = ? AND owner = ?", job_id.encode(errors="replace").decode(), owner)):
            raise RefusedError(404, "You have no job with this id. GET /impasto/v1/jobs lists yours.")
        return found[0]

    def newest(self, owner: str, limit: int, before: int, status: Status | None = None) -> list[StoredJob]:
        condition, values = ("status = ? AND ", [status]) if status else ("", [])
        return self._select(
            f"{condition}owner = ? AND created < ? ORDER BY created DESC LIMIT ?", *values, owner, before, limit
        )

    def used_bytes(self, owner: str) -> int:
        with self._lock:
            return int(self._database.execute("SELECT total(bytes) FROM usage WHERE owner = ?", [owner]).fetchone()[0])

    def refuse_repeat(self, owner: str, idempotency: Idempotency) -> None:
        with self._lock:
            query = "SELECT id, digest FROM jobs WHERE owner = ? AND idempotency_key = ?"
            found = self._database.execute(query, [owner, idempotency.key]).fetchone()
        if found and found[1] != idempotency.digest:
            raise RefusedError(409, "This Idempotency-Key came with another body before. Give each job its own key.")
        if found:
            raise RepeatedJobError(found[0])

    def delete(self, owner: str, job_id: str, number: int | None = None) -> None:
        """Delete an ended job, or one of its pictures. The job goes with its last picture."""
        with self._writing(durably=True) as database:
            job = self.find(owner, job_id)
            doomed = [picture for picture in job.pictures if number in (None, picture.number)]
            for picture in doomed:
                (self.folder / picture.file).unlink(missing_ok=True)
                database.execute("DELETE FROM pictures WHERE job = ? AND number = ?", [job.created, picture.number])
            if len(doomed) == len(job.pictures):
                database.execute("DELETE FROM jobs WHERE created = ?", [job.created])
            else:
                self._measure(job)

    # A job's life.

    def add(
        self,
        job_id: str,
        owner: str,
        summary: Mapping[str, Any],
        picture_bytes: int,
        request: Mapping[str, Any] | None = None,
        idempotency: Idempotency | None = None,
    ) -> StoredJob:
        """Accept a job if the owner's quota has room for its pictures. With a `request`, it outlasts this process.

        It outlasts a power cut only after `flush`.
        """
        text, body = json.dumps(summary), json.dumps(request) if request is not None else ""
        nbytes = _RECORD_BYTES + len(text) + len(body) + picture_bytes
        with self._writing() as database:
            self._expire()
            if idempotency:
                self.refuse_repeat(owner, idempotency)
            if (used := self.used_bytes(owner)) + nbytes > self.quota:
                raise RefusedError(
                    507,
                    f"Your quota of {format_bytes(self.quota)} has no room for this job, which may take "
                    f"{format_bytes(nbytes)}: your jobs hold {format_bytes(used)}. Delete pictures, or ask for fewer.",
                )
            created = self._latest = max(self._latest + 1, time.time_ns() // 1000)
            database.execute(
                "INSERT INTO jobs (created, id, owner, idempotency_key, digest, summary, bytes) VALUES (?,?,?,?,?,?,?)",
                [created, job_id, owner, *(idempotency or (None, None)), text, nbytes],
            )
            if body:
                database.execute("INSERT INTO requests VALUES (?, ?)", [created, body])
        return StoredJob(created, job_id, owner, "queued", 0, summary, {})

    def flush(self) -> None:
        """Wait until all that was written is on the disk. Unlike a durable transaction, this holds up no other.

        A commit is complete once it is in the write-ahead log, and SQLite flushes by itself what it moves out of that.
        """
        with _as_refusal(), self.path.with_name(f"{self.path.name}-wal").open("rb+") as write_ahead_log:
            os.fsync(write_ahead_log.fileno())

    def unfinished(self) -> list[tuple[StoredJob, bool]]:
        """The jobs that the last process left, the oldest first, and whether each has a request to run again."""
        with self._writing() as database:
            self._expire()
            database.execute("UPDATE jobs SET status = 'queued' WHERE status = 'running'")
            repeatable = {job for (job,) in database.execute("SELECT job FROM requests")}
            return [(job, job.created in repeatable) for job in self._select("status = 'queued' ORDER BY created")]

    def request(self, job: StoredJob) -> Any:
        with self._lock:
            (body,) = self._database.execute("SELECT body FROM requests WHERE job = ?", [job.created]).fetchone()
        return json.loads(body)

    def begin_try(self, job: StoredJob) -> None:
        with self._writing() as database:
            query = "UPDATE jobs SET status = 'running', tries = tries + 1"
            database.execute(f"{query} WHERE created = ? AND status IN ('queued', 'running')", [job.created])

    def put_back(self, job: StoredJob) -> None:
        """Queue a job that the server stopped on purpose. That try is not held against it."""
        with self._writing() as database:
            query = "UPDATE jobs SET status = 'queued', tries = tries - 1 WHERE created = ? AND status = 'running'"
            database.execute(query, [job.created])

    def save(self, job: StoredJob, number: int, data: bytes, parameters: str) -> StoredPicture:
        """A picture's name follows from its job, so a second try replaces a file that the first left unrecorded."""
        moment = time.strftime("%Y-%m-%d/%H%M%S", time.localtime(job.created // 1_000_000))
        variation = "" if (first := job.summary.get("variation_seed")) is None else f"-{first + number}"
        picture = StoredPicture(number, f"{moment}-{job.id[:8]}-{job.seed_of(number)}{variation}.png", parameters)
        path, staged = self.folder / picture.file, self._staging / f"{job.id}-{number}"
        with _as_refusal():
            try:
                path.parent.mkdir(exist_ok=True)
                staged.write_bytes(data)
                publish(staged, path, overwrite=True)
            finally:
                staged.unlink(missing_ok=True)
        with self._writing() as database:
            row = [job.created, picture.number, picture.file, json.dumps(parameters), len(data)]
            database.execute("INSERT OR REPLACE INTO pictures VALUES (?, ?, ?, ?, ?)", row)
        return picture

    def finish(self, job: StoredJob, status: Status, outcome: Mapping[str, Any]) -> None:
        # If a power cut loses any other ending, the job runs again to the same one.
        with self._writing(durably=status == "cancelled") as database:
            database.execute("DELETE FROM requests WHERE job = ?", [job.created])
            database.execute(
                "UPDATE jobs SET status = ?, outcome = ?,"
                " expires = CASE WHEN NOT EXISTS (SELECT 1 FROM pictures WHERE job = created) THEN ? END"
                " WHERE created = ?",
                [status, json.dumps(outcome), time.time() + EMPTY_JOB_SECONDS, job.created],
            )
            self._measure(job)

    def _measure(self, job: StoredJob) -> None:
        pictures = "SELECT coalesce(sum(pictures.bytes), 0) FROM pictures WHERE job = created"
        query = f"UPDATE jobs SET bytes = ? + length(summary) + ({pictures}) WHERE created = ?"
        self._database.execute(query, [_RECORD_BYTES, job.created])

    def _expire(self) -> None:
        self._database.execute("DELETE FROM jobs WHERE expires < ?", [time.time()])

    def _select(self, condition: str, *values: object) -> list[StoredJob]:
        with self._lock:
            rows = self._database.execute(f"SELECT {_COLUMNS} FROM jobs WHERE {condition}", values).fetchall()
            return [
                StoredJob(
                    created, job_id, owner, status, tries, json.loads(summary), json.loads(end), self._pictures(created)
                )
                for created, job_id, owner, status, tries, summary, end in rows
            ]

    def _pictures(self, job: int) -> list[StoredPicture]:
        query = "SELECT number, file, parameters FROM pictures WHERE job = ? ORDER BY number"
        return [StoredPicture(n, file, json.loads(text)) for n, file, text in self._database.execute(query, [job])]

    @contextmanager
    def _writing(self, *, durably: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction. Each survives a kill, and a durable one also a power cut."""
        with self._lock, _as_refusal():
            self._database.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
            with self._database:
                yield self._database


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        log.warning("Cannot write to the folder of --outputs: %s", error)
        cause = getattr(error, "strerror", None) or error
        raise RefusedError(507, f"The server could not save this: {cause}. Tell its operator.") from error


def _claim(folder: Path) -> tuple[Path, FileLock]:
    """The first database in the folder that no running server has. Two servers must not both run a job."""
    for number in itertools.count(1):
        name = "jobs" if number == 1 else f"jobs-{number}"
        with suppress(Timeout):
            (lock := FileLock(folder / f".{name}.lock", thread_local=False)).acquire(blocking=False)
            return folder / f"{name}.sqlite", lock
    raise AssertionError


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(mode=0o600)
    database = sqlite3.connect(path, check_same_thread=False)
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        database.close()
        raise RequestError(
            f"{path} is a job store of version {version}, and this Impasto reads up to {VERSION}. "
            "Upgrade Impasto, or pass another folder with --outputs."
        )
    # The start pictures of ended jobs, and deleted jobs, leave neither their bytes nor their space behind.
    settings = ("auto_vacuum = FULL", "journal_mode = WAL", "journal_size_limit = 8388608", "secure_delete = ON")
    for setting in (*settings, "foreign_keys = ON"):
        database.execute(f"PRAGMA {setting}")
    if version == 0:
        database.executescript(_SCHEMA)
    return database
