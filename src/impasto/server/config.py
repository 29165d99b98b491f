"""What the operator chooses, and the limits that hold for every client."""

from dataclasses import dataclass, field
from pathlib import Path

from impasto.pipeline.model import DeviceOptions

MAX_BODY_BYTES = 64 << 20
MAX_BODY_ITEMS = 32_768  # counted by commas; millions would hold the event loop for minutes
MAX_PIXELS = 4096 * 4096  # of one picture that is made
MAX_INPUT_PIXELS = 8192 * 8192  # of one picture that is sent
MAX_TOTAL_PIXELS = 128 * 1024 * 1024  # of all that a request makes, since its reply is held in memory
MAX_STEPS = 500
MAX_BATCH_SIZE = 64
MAX_IMAGES = 1024


@dataclass(frozen=True)
class WorkOptions:
    """All that a worker needs. It travels to Ray's replicas."""

    devices: tuple[DeviceOptions, ...] = (DeviceOptions(),)
    max_memory: int | None = None
    max_batch: int = 8  # images of several requests that run together


@dataclass(frozen=True)
class Access:
    credentials: tuple[str, ...] = field(default=(), repr=False)  # each USER:PASSWORD
    hosts: tuple[str, ...] = ()  # names that the server goes by, beside localhost and addresses
    origins: tuple[str, ...] = ()  # other sites whose pages may call it


@dataclass(frozen=True)
class Config:
    access: Access = Access()
    max_queue: int = 64  # requests that wait or run
    outputs: Path | None = None  # for A1111's save_images
