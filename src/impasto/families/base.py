"""What a loader finds in a model, before the user's choices are applied."""

from collections.abc import Callable
from dataclasses import dataclass

from impasto.checkpoints.checkpoint import Training
from impasto.families.common.validate import Network
from impasto.models.config import ClipConfig, Family, UNetConfig, VaeConfig


@dataclass(frozen=True)
class Parts:
    layout: str
    family: Family
    unet: Network[UNetConfig]
    text_encoders: list[Network[ClipConfig]]
    open_vae: Callable[[], Network[VaeConfig] | None]  # not called if the user names another, so it may be broken
    training: Training
    notes: list[str]
