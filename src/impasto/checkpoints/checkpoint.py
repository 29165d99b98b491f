"""A model as the rest of Impasto sees it, whatever file or folder it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from impasto.families.base import Architecture
from impasto.families.training import Prediction, Training
from impasto.tensors.stored import Tensors

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads headers only, and checks every tensor's name and shape against the architecture."""

    name: str  # for people and for the PNG's parameters
    path: Path
    layout: str  # such as "single file" or "diffusers folder"
    architecture: Architecture
    training: Training
    tensors: Mapping[str, Tensors]  # by role; each network may come from a file of its own
    notes: tuple[str, ...] = ()  # what was assumed, for the user to read
    given_prediction: Prediction | None = None  # the user's, in place of the model's own
    part_notes: tuple[str, ...] = ()  # those of the notes that say which parts were borrowed or are missing
    borrowed: tuple[Path, ...] = ()  # the files of parts that the model lacks and the user did not name
    spare: Mapping[str, Tensors] = field(default_factory=dict)  # by role: layers that only other programs run

    def used_tensors(self, role: str) -> Tensors:
        """The network's tensors that a job can read. Only a fault in these may stop a command."""
        idle = self.architecture.idle_tensors(role)
        return {name: tensor for name, tensor in self.tensors[role].items() if name not in idle}


@dataclass(frozen=True)
class Addon(Generic[ConfigT]):
    """A network that works beside a checkpoint: such as a ControlNet or an upscaler. It is checked likewise."""

    name: str
    path: Path
    config: ConfigT
    tensors: Tensors
    patches_unet: bool = False  # whether the tensors are changes to the checkpoint's own
