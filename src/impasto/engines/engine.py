"""What building a profile yields, and what it is valid for."""

import hashlib
import json
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path

from impasto.backends.compiled import Compiled
from impasto.engines.profile import Profile, Range
from impasto.engines.tuned_kernels import KernelChoices
from impasto.models.config import ARCHITECTURES, UNetConfig


@dataclass(frozen=True, order=True)
class Target:
    architecture: str  # from `architecture_key`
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

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def memory_bytes(self) -> int:
        return self.memory.max


def architecture_key(config: UNetConfig) -> str:
    """The usual name of an architecture, or else a hash of its configuration."""
    for name, architecture in ARCHITECTURES.items():
        if architecture.unet == config:
            return name
    return "unet-" + hashlib.sha256(json.dumps(_settings(config), sort_keys=True).encode()).hexdigest()[:10]


def _settings(value: object) -> object:
    """Fields at their defaults are left out, so that adding one to a config orphans no engine."""
    if is_dataclass(value):
        return {f.name: _settings(setting) for f in fields(value) if (setting := getattr(value, f.name)) != f.default}
    return [_settings(item) for item in value] if isinstance(value, tuple) else value
