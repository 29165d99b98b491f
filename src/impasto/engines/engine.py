"""What building a profile yields, and what it is valid for."""

from dataclasses import dataclass, field
from pathlib import Path

from impasto.backends.compiled import Compiled
from impasto.engines.profile import Profile, Range
from impasto.engines.tuned_kernels import KernelChoices


@dataclass(frozen=True, order=True)
class Target:
    architecture: str  # the architecture's key
    device: str  # the back end's fingerprint
    precision: str

    def __str__(self) -> str:
        return f"{self.architecture} in {self.precision} on {self.device}"


@dataclass(frozen=True)
class Engine:
    """Holds no weights and no working memory: any checkpoint of the target's architecture can use it.

    For TensorRT it names `compiled` files in place of kernels, and only these may be tied to a checkpoint.
    """

    profile: Profile
    target: Target
    context_width: int
    scale: int  # pixels per latent cell, along one side
    choices: KernelChoices
    memory: Range  # bytes of working memory at the profile's min, opt and max
    compiled: tuple[Compiled, ...] = ()
    path: Path | None = field(default=None, compare=False)  # set by the store
    gain: float | None = None  # a step's time on default kernels over its time on these, at opt; None if not measured

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def memory_bytes(self) -> int:
        return self.memory.max
