"""How a family asks for the networks that may lie in other files than its denoiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from impasto.errors import ModelError
from impasto.families.training import Prediction
from impasto.tensors.files.tensor_file import TensorFile

PartT = TypeVar("PartT")


class MissingPartError(ModelError):
    """A model's text encoder or VAE was found nowhere."""


@dataclass(frozen=True)
class Wanted(Generic[PartT]):
    """A text encoder or VAE that a model needs. Both readers give None for a network that is not the wanted one."""

    kind: Literal["text encoder", "VAE"]
    name: str  # for messages, such as "Qwen3-4B"
    published: str  # where it can be had
    subfolder: str  # in the model's diffusers folder
    from_file: Callable[[TensorFile], PartT | None]
    from_folder: Callable[[Path], PartT | None]
    usual_names: str  # a pattern for its files' names: in lower case, without punctuation and words for precisions
    other_names: str = "$^"  # and one for those of other networks with the same shapes


class PartFinder(ABC):
    @abstractmethod
    def given(self, wanted: Wanted[PartT]) -> PartT | None:
        """The part, if it is among those that the user named."""

    @abstractmethod
    def find(self, wanted: Wanted[PartT]) -> PartT | None:
        """The part that the user named, or else the model's own, or else one from the usual folders.

        One that is found nowhere is a MissingPartError, or None for a command that can do without it.
        """


@dataclass(frozen=True)
class Reading:
    """What the user has said about a model, which replaces what its files say."""

    parts: PartFinder
    prediction: Prediction | None = None
    variant: str | None = None
