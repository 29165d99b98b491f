"""How strongly a ControlNet or an adapter acts at each step. That is an input, so changing it rebuilds nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from impasto.backends.base import Array
from impasto.errors import RequestError
from impasto.pipeline.checks import real
from impasto.pipeline.denoiser import Denoiser, Steering
from impasto.pipeline.request import Control, IPAdapter

MAX_WEIGHT = 10


@dataclass(frozen=True)
class Influence:
    weight: float
    start: float  # as a share of each pass's steps
    end: float

    @staticmethod
    def of(given: Control | IPAdapter, setting: str, owner: str) -> "Influence":
        """`setting` and `owner` are what messages call it, such as "control" and "A ControlNet"."""
        weight = real(f"{setting} weight", given.weight, 0, MAX_WEIGHT, default=1)
        start = real(f"{setting} start", given.start, 0, 1, default=0)
        end = real(f"{setting} end", given.end, 0, 1, default=1)
        if start >= end:
            raise RequestError(f"{owner}'s start, {start:g}, must be below its end, {end:g}.")
        return Influence(weight, start, end)

    def gains(self, steps: int) -> list[float]:
        """It acts in the steps that lie wholly inside its range, as in diffusers."""
        return [self.weight * (step / steps >= self.start and (step + 1) / steps <= self.end) for step in range(steps)]

    def notes(self, name: str, steps: Sequence[int]) -> list[str]:
        if self.weight and not any(any(self.gains(count)) for count in steps):
            return [f"{name} has no effect: no whole step lies between {self.start:g} and {self.end:g}."]
        return []


class GainSteering(Steering):
    """Keeps one of the denoiser's gain inputs at each step's value."""

    def __init__(self, port: str, gains: Sequence[float], denoiser: Denoiser) -> None:
        self._backend, self._program, self._port = (
            denoiser.backend,
            denoiser.bound.program,
            denoiser.calls[0].inputs[port],
        )
        self._gains, self._written = [gains[each.step] for each in denoiser.evaluations], math.nan

    def gain(self, call: int, made: int) -> float:
        return self._gains[made]

    def changes_at(self, made: int) -> bool:
        return made > 0 and self._gains[made] != self._gains[made - 1]

    def before(self, call: int, latent: Array, made: int) -> None:
        if (gain := self.gain(call, made)) != self._written:
            self._written = gain
            self._program.write(self._port, self._backend.upload(np.full((1, 1), gain, np.float32)))
