"""The tasks that a device is given, and its reports. All can be pickled, so that Ray can send them."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from impasto._files import Location
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.model_folder import ModelFolder
from impasto.families.training import Prediction
from impasto.pipeline.builds import queue
from impasto.pipeline.events import Note, Picture, Preview, Progress
from impasto.pipeline.request import Request
from impasto.server.colours import ColourCorrection

Format = Literal["png", "jpeg", "webp"]
_PICTURES = ("image", "mask", "reference", "control", "ip_adapter")  # the settings that hold some


@dataclass(frozen=True)
class ModelRef:
    """The files of a checkpoint and its parts. Two references are equal only while the files are unchanged."""

    model: Path | None  # None for the demo
    vae: Location | None = None
    version: int = 0  # a hash of the stamps of the files, and of the config and the VAE beside the model
    prediction: Prediction | None = None
    text_encoders: tuple[Path, ...] = ()
    variant: str | None = None
    models: Path | None = None  # the folder in which the parts that it lacks are found

    @property
    def parts(self) -> dict[str, Any]:
        """The keywords with which the model is opened."""
        return {name: getattr(self, name) for name in ("vae", "text_encoders", "prediction", "variant")}

    def open(self, *, whole: bool = True) -> Checkpoint:
        """Unless it has to be `whole`, a checkpoint opens without the parts that it lacks."""
        models = ModelFolder(self.models)
        return open_checkpoint(self.model, **self.parts, models=models, need_vae=whole, need_text=whole)


class PromptFolders(NamedTuple):
    """The folders in which the LoRAs and embeddings of a prompt are looked up."""

    loras: tuple[Path, ...] = ()
    embeddings: tuple[Path, ...] = ()


@dataclass(frozen=True)
class OutputOptions:
    """What happens to a picture between the device and the client."""

    format: Format = "png"
    quality: int = 100  # for JPEG and WebP
    recorded: Mapping[str, object] = field(default_factory=dict)  # further fields for the picture's parameters
    colours: ColourCorrection | None = None
    size: tuple[int, int] | None = None  # what the picture is scaled and cropped to


@dataclass(frozen=True)
class GenerateTask:
    model_ref: ModelRef
    request: Request  # its seeds and count are settled, so that a retry gives the same pictures
    output: OutputOptions
    count: int
    sizes: tuple[tuple[int, int], ...]  # the width and height of each pass that is sampled
    rows: tuple[int, ...]  # the rows of context of each part of the prompt and, if it runs, of the negative prompt
    key: Hashable  # tasks with the same model and key can share a batch; None if this one cannot
    folders: PromptFolders = field(default_factory=PromptFolders)
    model: str = ""  # the checkpoint's name for clients
    output_size: tuple[int, int] = (0, 0)
    channels: int = 3  # of its pictures
    first_number: int = 0  # of its pictures among the job's, if batches before it were skipped

    @property
    def holds_pictures(self) -> bool:
        return any(getattr(self.request, name) for name in _PICTURES)

    def without_pictures(self) -> "GenerateTask":
        """The task as it is known while it waits. It cannot be run."""
        request = replace(self.request, **{name: getattr(Request, name) for name in _PICTURES})
        return replace(self, request=request, output=replace(self.output, colours=None), key=None)

    def after_batch(self, finished: Collection[int]) -> "GenerateTask | None":
        """The rest of this task after its current batch, given the numbers of the pictures that are finished."""
        size, counting = self.request.batch_size, "seed" if self.request.variation_seed is None else "variation_seed"
        passed = (sum(number >= self.first_number for number in finished) // size + 1) * size
        if (count := self.count - passed) <= 0:
            return None
        request = replace(self.request, count=count, **{counting: getattr(self.request, counting) + passed})
        return replace(self, request=request, count=count, first_number=self.first_number + passed)


@dataclass(frozen=True)
class BuildTask:
    requests: tuple[queue.BuildRequest, ...]
    force: bool


@dataclass(frozen=True)
class UpscaleTask:
    upscaler: Path
    image: str  # in base64, as it was sent, which is far smaller than its pixels
    scale: float
    output: OutputOptions


@dataclass(frozen=True)
class WarmTask:
    """Brings a checkpoint's weights onto a device."""

    model_ref: ModelRef
    folders: PromptFolders


@dataclass(frozen=True)
class EstimateRequest:
    """A request for a task's engines or memory. It is answered from plans alone, without waiting for the device."""

    topic: Literal["explain", "memory"]
    task: GenerateTask


@dataclass(frozen=True)
class TaskStarted:
    device: str
    batch_requests: int  # the requests in the task's batch, itself included


@dataclass(frozen=True)
class DrawnPicture:
    picture: Picture
    number: int = 0  # among its job's, since variations all have one seed


@dataclass(frozen=True)
class EncodedPicture:
    data: bytes
    number: int
    seed: int
    parameters: str
    size: tuple[int, int]


Task = GenerateTask | BuildTask | UpscaleTask | WarmTask
Report = TaskStarted | Note | Progress | Preview | EncodedPicture | queue.BuildReport
OnReport = Callable[[Report], None]


class DevicePool(Protocol):
    """The devices that run tasks: this process's, or a Ray cluster's."""

    devices: int  # the most batches that can run at once
    max_batch: int

    async def run(self, task: Task, on_report: OnReport, on_try: Callable[[], None] | None = None) -> None:
        """Run a task to its end. Cancelling the call stops the task within a step.

        `on_try` is called, on any thread, before each try can end this process.
        """

    async def unload(self) -> None: ...

    async def estimate(self, request: EstimateRequest) -> dict[str, Any]: ...

    def close(self) -> None: ...
