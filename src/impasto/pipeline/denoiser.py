"""A bound denoiser as the function that samplers call. Nothing in it waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import NamedTuple

from impasto.backends.base import Array, Backend
from impasto.graph.values import Rate
from impasto.pipeline.stages import DenoiserStage
from impasto.runtime.executor import Bound
from impasto.runtime.part_runner import Conditioning, PartRunner
from impasto.runtime.stage import PartId
from impasto.sampling.prediction import scalings

Schedule = Sequence[Conditioning]  # one side's, at each evaluation; the last holds from there on


@dataclass(frozen=True)
class Prompts:
    """The sides of a run's guidance: the prompt, or its parts, and then the negative if it runs."""

    weights: Sequence[float]  # each side's share of the estimate
    schedules: Sequence[Sequence[Schedule]]  # for each image, or once for all: each side's
    has_negative: bool = False  # whether the last side is the negative
    skipped: int = 0  # the evaluations that another denoiser has made

    def at(self, made: int) -> list[list[Conditioning]]:
        return [[side[min(self.skipped + made, len(side) - 1)] for side in sides] for sides in self.schedules]

    def after(self, evaluations: int) -> Prompts:
        return replace(self, skipped=self.skipped + evaluations)


class Evaluation(NamedTuple):
    """One call that a sampler makes."""

    step: int
    timestep: float
    target: float = 0.0  # the timestep at which the step ends


class Steering:
    """A conditioner's hooks in one run of a sampler. By default they do nothing.

    It must not keep the denoiser: that cycle would hold the weights until the next garbage collection.
    """

    def before(self, call: int, latent: Array, made: int) -> None:
        """Act before one of the stage's calls. `made` counts the denoiser's evaluations so far."""

    def constrain(self, estimate: Array) -> Array:
        """Correct an estimate of the finished latent. Any sampler then follows the correction."""
        return estimate


Steer = Callable[["Denoiser"], Steering]  # writes the inputs that hold for a whole run, and gives the hooks


class Denoiser:
    """For one run of a sampler, which will make these `evaluations` in order."""

    def __init__(
        self,
        backend: Backend,
        stage: DenoiserStage,
        bound: Bound,
        prompts: Prompts,
        evaluations: Sequence[Evaluation],
        prediction: str,
        steers: Sequence[Steer] = (),
    ) -> None:
        self.backend, self.stage, self.bound, self.evaluations = backend, stage, bound, evaluations
        self._prompts, self._prediction, self._made = prompts, prediction, 0
        self._timesteps = {
            **stage.architecture.timestep_inputs([each.timestep for each in evaluations]),
            **stage.architecture.target_inputs([each.target for each in evaluations]),
        }
        self._runners: list[tuple[int, PartRunner]] = []
        self.calls = [self.runner(stage.network, call) for call in range(len(stage.calls))]
        self._steerings = [steer(self) for steer in steers]
        self._written: dict[int, list[Conditioning]] = {}  # by call
        self._condition(Rate.JOB)

    def is_negative(self, call: int) -> bool:
        """Whether this call runs the negative alone. In a paired call it has the odd rows."""
        return self._prompts.has_negative and call == len(self.calls) - 1 and not self.stage.calls[call].paired

    def runner(self, network: str, call: int) -> PartRunner:
        """A runner for a network of the stage. It is given this call's prompts and timesteps."""
        runner = PartRunner(self.backend, self.bound, PartId(network, call=call), self.stage.images, self._timesteps)
        self._runners.append((call, runner))
        return runner

    def _condition(self, rate: Rate) -> None:
        """Give each call's networks the conditioning of this evaluation, unless they hold it already."""
        images = self._prompts.at(self._made)
        for call in range(len(self.calls)):
            own = images if len(self.calls) == 1 else [[sides[call]] for sides in images]
            rows = [row for sides in own for row in sides]
            if call not in self._written or not all(map(is_, rows, self._written[call])):
                self._written[call] = rows
                for runner in (runner for its_call, runner in self._runners if its_call == call):
                    runner.condition(own, rate)

    def __call__(self, x: Array, sigma: float) -> Array:
        self._condition(Rate.PROMPT)
        c_in, c_skip, c_out = scalings(self._prediction, sigma)
        architecture, outputs = self.stage.architecture, []
        scaled = architecture.pack(c_in * x)
        for call, runner in enumerate(self.calls):
            for steering in self._steerings:
                steering.before(call, scaled, self._made)
            runner.run(scaled, self._made)
            output = self.bound.program.read(runner.outputs["prediction"])
            output = architecture.unpack(output, self.stage.height, self.stage.width)
            outputs += [output[0::2], output[1::2]] if self.stage.calls[call].paired else [output]
        self._made += 1
        estimate = x if c_skip == 1 else c_skip * x
        for weight, output in architecture.guided(list(zip(self._prompts.weights, outputs, strict=True))):
            estimate = estimate + c_out * weight * output
        for steering in self._steerings:
            estimate = steering.constrain(estimate)
        return estimate
