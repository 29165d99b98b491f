"""What the operator chooses, and the limits that hold for every client."""

from dataclasses import dataclass, field
from pathlib import Path

from impasto.pipeline.devices import DeviceOptions

MAX_BODY_BYTES = 64 << 20
MAX_BODY_ITEMS = 32_768  # items are counted by commas; parsing millions would hold the event loop for minutes
MAX_WAITING_BYTES = 256 << 20  # of the bodies of all requests that wait for their reply
MAX_PIXELS = 4096 * 4096  # in one picture that is made
MAX_INPUT_PIXELS = 8192 * 8192  # in one picture that a client sends
MAX_TOTAL_PIXELS = 128 * 1024 * 1024  # in all of a request's pictures, since its reply is held in memory
MAX_STEPS = 500
MAX_BATCH_SIZE = 64
MAX_IMAGES = 1024
MAX_TRIES = 3  # of a job whose worker dies, since it may be the job that kills it


@dataclass(frozen=True)
class WorkerOptions:
    """A worker's settings. They are pickled and sent to Ray's replicas."""

    devices: tuple[DeviceOptions, ...] = (DeviceOptions(),)
    max_memory: int | None = None
    max_batch: int = 8  # the most images that different requests put into one batch


@dataclass(frozen=True)
class Access:
    credentials: tuple[str, ...] = field(default=(), repr=False)  # each USER:PASSWORD
    hosts: tuple[str, ...] = ()  # names that the server goes by, beside localhost and addresses
    origins: tuple[str, ...] = ()  # other sites whose pages may call it

    @property
    def names(self) -> list[str]:
        """The users. One may have several passwords, as while a password is being changed."""
        return list(dict.fromkeys(pair.partition(":")[0] for pair in self.credentials))


@dataclass(frozen=True)
class ServerConfig:
    outputs: Path  # the folder of the jobs and pictures that are kept
    access: Access = Access()
    max_queue: int = 64  # the most requests that may wait or run
    quota: int = 10 << 30  # the bytes that each user may keep there
    grace: float = 25  # the seconds that running jobs get after SIGTERM
