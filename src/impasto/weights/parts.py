"""What a loader finds in a model, before the user's choices are applied."""

from collections.abc import Callable
from dataclasses import dataclass

from impasto.models.config import ClipConfig, Family, UNetConfig, VaeConfig
from impasto.weights.checkpoint import Training
from impasto.weights.networks import Network


@dataclass(frozen=True)
class Parts:
    layout: str
    family: Family
    unet: Network[UNetConfig]
    text_encoders: list[Network[ClipConfig]]
    open_vae: Callable[[], Network[VaeConfig] | None]  # not called if the user names another, so it may be broken
    training: Training
    notes: list[str]
