"""One bound UNet call, with views of its ports in the host's layout.

The views are made once, because a host may wait for the card at every step, and then each torch call before the launch
leaves the card idle. A plain step makes six: the latent, three for the time, the launch and the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from impasto.families.base import DENOISER
from impasto.graph.builder import Rewrite
from impasto.graph.values import Rate
from impasto.hosts.additions import UNetAddition
from impasto.hosts.tensors import UnsupportedError, as_torch
from impasto.models.controlnet import adding_residuals, gain_name, residual_name
from impasto.pipeline.stages import Wiring
from impasto.runtime.executor import Bound
from impasto.runtime.stage import PartId, RoutineId

_PROMPT, _STEP = (RoutineId(PartId(DENOISER), rate) for rate in (Rate.PROMPT, Rate.STEP))


@dataclass(frozen=True)
class HostResiduals(Wiring):
    """Takes the residuals of the ControlNets that the host runs itself."""

    title = "a ControlNet"

    def rewrite(self) -> Rewrite:
        return adding_residuals(0)


@dataclass(frozen=True)
class UNetInputs:
    """A UNet call's inputs as hosts hold them, channels first. Each has a row per row of `latent`, or one for all."""

    latent: Tensor
    timesteps: Tensor | float
    context: Tensor
    added: Tensor | None = None
    guidance: Tensor | None = None
    residuals: Sequence[Tensor | None] = ()  # one for each skip connection in order, then the middle block's
    # Whether the second half of the rows is known to repeat the first's latent, time and guidance.
    equal_halves: bool = False
    additions: Sequence[UNetAddition] = ()

    @property
    def wirings(self) -> tuple[Wiring, ...]:
        controlled = any(residual is not None for residual in self.residuals)
        return (*[HostResiduals()] * controlled, *(addition.wiring for addition in self.additions))


class UNetPorts:
    """Runs a bound UNet program. Each method takes a call's whole inputs, and uses the rows from `first` on."""

    def __init__(self, bound: Bound, paired: bool) -> None:
        planned, self._program = bound
        values = {**planned.inputs[_PROMPT], **planned.inputs[_STEP], **planned.graphs[_STEP].outputs}
        self._values = values
        self._additions: Sequence[UNetAddition] = ()
        self._common: list[tuple[Tensor, Tensor]] = []  # the additions' ports, and what is written to each
        self._by_row: dict[str, Tensor] = {}
        self._rows = values["prediction"].images
        self._views: dict[str, Tensor] = {}
        self._shapes: dict[str, tuple[int, torch.Size]] = {}  # the count of the host's rows, and the shape of each
        for name, value in values.items():
            view = as_torch(self._program.port(value))
            view = view.permute(0, 3, 1, 2) if view.ndim == 4 else view
            self._shapes[name] = len(view), view.shape[1:]
            if paired and len(view) == self._rows:  # a host has two halves; the graph has each pair together
                view = torch.unflatten(view, 0, (-1, 2)).transpose(0, 1)
            self._views[name] = view
        self._residuals = [name for index in range(len(values)) if (name := residual_name(0, index)) in values]
        self._cosines, self._sines = self._views["time"].chunk(2, 1)
        self._frequencies = frequencies(self._sines.shape[1], self._sines.device).expand(self._sines.shape)

    def project(self, context: Tensor, first: int) -> None:
        self._write("context", context, first)
        self._program.run(_PROMPT)

    def step(self, inputs: UNetInputs, first: int) -> Tensor:
        self._write("latent", inputs.latent, first)
        angles = self._frequencies * self._times(inputs.timesteps, first)
        torch.cos(angles, out=self._cosines)
        torch.sin(angles, out=self._sines)
        for name, values in (("added", inputs.added), ("guidance", inputs.guidance)):
            if (values is None) == (name in self._views):
                raise UnsupportedError(f"the {name} conditioning is {'absent' if values is None else 'not expected'}")
            if values is not None:
                self._write(name, values, first)
        if self._residuals:
            self._write_residuals(inputs.residuals, first)
        if inputs.additions:
            self._write_additions(inputs.additions, first)
        self._program.run(_STEP)
        result = self._views["prediction"].to(inputs.latent.dtype, copy=True, memory_format=torch.contiguous_format)
        return result.flatten(0, 1) if result.ndim == 5 else result

    def _times(self, timesteps: Tensor | float, first: int) -> Tensor | float:
        if not isinstance(timesteps, Tensor) or timesteps.ndim == 0:
            return timesteps
        if len(timesteps) > 1:
            timesteps = timesteps[first : first + len(self._sines)]
        return timesteps.to(self._sines.device, torch.float32, non_blocking=True)[:, None]

    def _write_residuals(self, residuals: Sequence[Tensor | None], first: int) -> None:
        if len(residuals) != len(self._residuals):
            raise UnsupportedError(f"there are {len(residuals)} control residuals for {len(self._residuals)} places")
        self._views[gain_name(0)].fill_(1)
        for name, residual in zip(self._residuals, residuals, strict=True):
            if residual is None:
                self._views[name].zero_()
            else:
                self._write(name, residual, first)

    def _write_additions(self, additions: Sequence[UNetAddition], first: int) -> None:
        if additions != self._additions:
            device = self._sines.device
            common = {name: t for each in additions for name, t in each.common_inputs(self._values).items()}
            self._common = [(as_torch(self._program.port(self._values[n])), t.to(device)) for n, t in common.items()]
            self._by_row = {n: t.to(device) for each in additions for n, t in each.row_inputs(self._values).items()}
            self._additions = additions
        for port, values in self._common:
            port.copy_(values)
        for name, values in self._by_row.items():
            self._write(name, values, first)

    def _write(self, name: str, values: Tensor, first: int) -> None:
        view, (count, each), shape = self._views[name], self._shapes[name], values.shape
        if shape[1:] != each or 1 != shape[0] < first + count:
            raise UnsupportedError(f"the input {name} has the shape {list(shape)}")
        if shape[0] > count:
            values = values[first : first + count]
        if shape[0] > 1 and view.ndim > len(shape):
            values = values.reshape(view.shape)
        view.copy_(values, non_blocking=True)


def sinusoids(values: Tensor, width: int, device: torch.device) -> Tensor:
    """`timestep_embedding` in torch, as [count, width] in float32, for values that a host keeps on the device."""
    angles = values.to(device, non_blocking=True).reshape(-1, 1) * frequencies(width // 2, device)
    return torch.cat([angles.cos(), angles.sin()], 1)


@lru_cache(16)
def frequencies(count: int, device: torch.device) -> Tensor:
    return torch.exp(-math.log(10000) * torch.arange(count, dtype=torch.float32) / count)[None].to(device)
