"""T2I-Adapters. One runs once, before sampling, so a step only adds its features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from impasto.backends.base import Array
from impasto.graph.builder import Rewrite
from impasto.graph.values import ceil_div
from impasto.models.controlnet import gain_name, residual_name
from impasto.models.t2i_adapter import FeaturePlace, adding_features, t2i_adapter
from impasto.pipeline.conditioning.base import PassContext
from impasto.pipeline.conditioning.controlnet import ControlNetwork
from impasto.pipeline.conditioning.gains import GainSteering
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.stages import Prelude, Wiring


@dataclass(frozen=True)
class T2IAdapterWiring(Wiring):
    number: int  # among the job's controls, from 0
    places: tuple[FeaturePlace, ...]

    title = "a T2I-Adapter"

    def rewrite(self) -> Rewrite:
        return adding_features(self.number, self.places)


class T2IAdapter(ControlNetwork):
    @property
    def network(self) -> str:
        return f"t2i-adapter {self.unit.number + 1}"

    @property
    def wiring(self) -> Wiring:
        return T2IAdapterWiring(self.unit.number, self.addon.config.places)

    @property
    def suspect(self) -> str:
        return f"the T2I-Adapter {self.addon.name}"

    def preludes(self, size: tuple[int, int]) -> Sequence[Prelude]:
        width, height = (ceil_div(side, self.addon.config.unshuffle) for side in size)
        return [Prelude(self.network, t2i_adapter, (self.addon.config, height, width))]

    def prepare(self, context: PassContext) -> Steer:
        side, pixels = self.addon.config.unshuffle, context.cut(self.unit.pixels(context.whole)) / np.float32(255)
        pixels = pixels.mean(axis=-1, keepdims=True) if self.addon.config.colours == 1 else pixels
        pixels = np.pad(pixels, [*((0, -own % side) for own in pixels.shape[:2]), (0, 0)], "edge")
        height, width = (own // side for own in pixels.shape[:2])
        squares = pixels.reshape(height, side, width, side, -1).transpose(0, 2, 4, 1, 3).reshape(1, height, width, -1)
        features = context.run(self.preludes(context.size)[0], {"squares": squares.astype(np.float32)})
        uploaded = [context.backend.upload(feature) for feature in features.values()]
        return partial(self._start, uploaded, self.unit.influence.gains(context.steps))

    def _start(self, features: Sequence[Array], gains: Sequence[float], denoiser: Denoiser) -> Steering:
        for runner in denoiser.calls:
            for index, feature in enumerate(features):
                runner.write(residual_name(self.unit.number, index), feature)
        return GainSteering(gain_name(self.unit.number), gains, denoiser)
