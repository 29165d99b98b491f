"""What is asked of a device, and what it reports. All of it can be pickled, and so can travel through Ray."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from impasto.pipeline.builds import queue
from impasto.pipeline.events import Note, Preview, Progress
from impasto.pipeline.request import Request
from impasto.server.resize import Patch

Format = Literal["png", "jpeg", "webp"]


@dataclass(frozen=True)
class Weights:
    model: Path | None  # None for the demo
    vae: Path | None = None
    version: int = 0  # differs once a file has changed


class Folders(NamedTuple):
    """Where a prompt's names are looked up."""

    loras: tuple[Path, ...] = ()
    embeddings: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Finish:
    """What happens to a picture between the device and the client."""

    format: Format = "png"
    quality: int = 100  # for JPEG and WebP
    patch: Patch | None = None
    recorded: Mapping[str, object] = field(default_factory=dict)  # further fields for its parameters
    folder: Path | None = None  # where it is also saved


@dataclass(frozen=True)
class Drawing:
    weights: Weights
    request: Request  # with its seed and count settled, so that a second try gives the same pictures
    finish: Finish
    count: int
    sizes: tuple[tuple[int, int], ...]  # each pass's
    chunks: tuple[int, ...]  # of the prompt and, if guided, the negative
    key: Hashable  # drawings with the same weights and key can share a batch; None if this one cannot
    folders: Folders = field(default_factory=Folders)

    def after_batch(self, finished: Collection[int]) -> "Drawing | None":
        """What follows the batch that is being made, once the pictures with these seeds are finished."""
        first, size = self.request.seed, self.request.batch_size
        assert first is not None
        passed = (sum(seed >= first for seed in finished) // size + 1) * size
        if (count := self.count - passed) <= 0:
            return None
        return replace(self, request=replace(self.request, seed=first + passed, count=count), count=count)


@dataclass(frozen=True)
class Building:
    orders: tuple[queue.BuildRequest, ...]
    force: bool


@dataclass(frozen=True)
class Question:
    """Answered from plans alone, without waiting for the device."""

    topic: Literal["explain", "memory"]
    drawing: Drawing


@dataclass(frozen=True)
class Started:
    device: str
    company: int  # requests in its batch, itself included


@dataclass(frozen=True)
class Encoded:
    data: bytes
    seed: int
    parameters: str
    unsaved: bool = False  # it was to be saved, and could not be


Task = Drawing | Building
Report = Started | Note | Progress | Preview | Encoded | queue.BuildReport
OnReport = Callable[[Report], None]


class Pool(Protocol):
    """The devices: this process's, or a Ray cluster's."""

    async def run(self, task: Task, on_report: OnReport) -> None:
        """Cancelling it stops the task within a step."""

    async def answer(self, question: Question) -> dict[str, Any]: ...

    def close(self) -> None: ...
