"""A bound denoiser as the function that samplers call. Nothing in it waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from operator import is_
from typing import NamedTuple

import numpy as np

from impasto.backends.base import Array, Backend
from impasto.graph.values import Rate
from impasto.pipeline.stages import DenoiserStage
from impasto.runtime.executor import Bound
from impasto.runtime.part_runner import Conditioning, PartRunner
from impasto.runtime.stage import PartId
from impasto.sampling.prediction import scalings

Schedule = Sequence[Conditioning]  # one side's, at each evaluation; the last holds from there on


class Role(Enum):
    """What one side of the guidance is."""

    PROMPT = auto()
    NEGATIVE = auto()
    PERTURBED = auto()  # the prompt again, for perturbed-attention guidance


@dataclass(frozen=True)
class Prompts:
    """The sides of a run's guidance, in the order of their roles."""

    weights: Sequence[float]  # each side's share of the estimate
    schedules: Sequence[Sequence[Schedule]]  # for each image, or once for all: each side's
    roles: Sequence[Role] = ()  # each side's
    rescale: float = 0.0  # how far the guided prediction's spread is brought back to the prompt's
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

    def shortcut(self, call: int, latent: Array, made: int) -> Array | None:
        """The call's prediction, if the denoiser need not run."""
        return None

    def changes_at(self, made: int) -> bool:
        """Whether it acts otherwise in this evaluation than in the one before."""
        return False

    def conditioning_changed(self) -> None:
        """Take note that a prompt's schedule has moved on, or that a conditioner `changes_at` this evaluation."""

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
        self._thrice = backend.upload(np.ones((3, 1, 1, 1), np.float32)) if stage.calls[0].tripled else None
        self._latest: tuple[Array, Array, float, Sequence[Array]] | None = None  # what `pull` is made from
        self._written: dict[int, list[Conditioning]] = {}  # by call
        self._condition(Rate.JOB)

    def roles(self, call: int) -> Sequence[Role]:
        """The role of each of an image's rows in this call."""
        return self._prompts.roles if len(self.calls) == 1 else self._prompts.roles[call : call + 1]

    def runner(self, network: str, call: int, name: str = "main") -> PartRunner:
        """A runner for a network of the stage. It is given this call's prompts and timesteps."""
        runner = PartRunner(self.backend, self.bound, PartId(network, name, call), self.stage.images, self._timesteps)
        self._runners.append((call, runner))
        return runner

    def _condition(self, rate: Rate) -> None:
        """Give each call's networks the conditioning of this evaluation, unless they hold it already."""
        images = self._prompts.at(self._made)
        changed = any(steering.changes_at(self._made) for steering in self._steerings)
        for call in range(len(self.calls)):
            own = images if len(self.calls) == 1 else [[sides[call]] for sides in images]
            rows = [row for sides in own for row in sides]
            if call not in self._written or not all(map(is_, rows, self._written[call])):
                self._written[call] = rows
                for runner in (runner for its_call, runner in self._runners if its_call == call):
                    runner.condition(own, rate)
                changed = True
        for steering in self._steerings if changed else ():
            steering.conditioning_changed()

    def __call__(self, x: Array, sigma: float) -> Array:
        self._condition(Rate.PROMPT)
        c_in, c_skip, c_out = scalings(self._prediction, sigma)
        scaled = c_in * x if self._thrice is None else (c_in * x[:, None] * self._thrice).reshape(-1, *x.shape[1:])
        outputs = self._predictions(self.stage.architecture.pack(scaled))
        self._made += 1
        terms = self.stage.architecture.guided(list(zip(self._prompts.weights, outputs, strict=True)))
        estimate = start = x if c_skip == 1 else c_skip * x
        for weight, output in self._rescaled(terms, outputs) if self._prompts.rescale else terms:
            estimate = estimate + c_out * weight * output
        estimate = self._constrained(estimate)
        self._latest = estimate, start, c_out, outputs
        return estimate

    def pull(self) -> Array:
        """The latest estimate less the one that the negative alone would give."""
        assert self._latest is not None
        estimate, start, c_out, outputs = self._latest
        return estimate - self._constrained(start + c_out * outputs[self._prompts.roles.index(Role.NEGATIVE)])

    def _predictions(self, latent: Array) -> list[Array]:
        """The network's output for each side."""
        outputs: list[Array] = []
        for call, runner in enumerate(self.calls):
            for steering in self._steerings:
                steering.before(call, latent, self._made)
            shortcuts = (steering.shortcut(call, latent, self._made) for steering in self._steerings)
            if (output := next((each for each in shortcuts if each is not None), None)) is None:
                runner.run(latent, self._made)
                output = self.bound.program.read(runner.outputs["prediction"])
            output, rows = (
                self.stage.architecture.unpack(output, self.stage.height, self.stage.width),
                self.stage.calls[call].rows,
            )
            outputs += (output[row::rows] for row in range(rows))
        return outputs

    def _rescaled(self, terms: Sequence[tuple[float, Array]], outputs: Sequence[Array]) -> list[tuple[float, Array]]:
        """CFG rescale (Lin et al. 2023). Several parts of a prompt count as their weighted mean."""
        prompts = self._prompts
        sides = zip(prompts.weights, outputs, prompts.roles, strict=True)
        parts = [(weight, output) for weight, output, role in sides if role is Role.PROMPT]
        total = sum(weight for weight, _ in parts)
        own = sum(weight / total * output for weight, output in parts) if parts[1:] and total else outputs[0]
        guided = sum(weight * output for weight, output in terms)
        ratio = (_variance(own) / (_variance(guided) + 1e-30)) ** 0.5
        return [(1.0, guided * (prompts.rescale * ratio + (1 - prompts.rescale)))]

    def _constrained(self, estimate: Array) -> Array:
        for steering in self._steerings:
            estimate = steering.constrain(estimate)
        return estimate


def _variance(x: Array) -> Array:
    """Each image's variance, as [images, 1, 1, 1]."""
    centred = x - x.mean(axis=(1, 2, 3), keepdims=True)
    return (centred * centred).mean(axis=(1, 2, 3), keepdims=True)
