"""The UNet as the function that samplers call. Nothing in it waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, Backend
from impasto.pipeline.executor import Bound
from impasto.pipeline.stages import TIME_BLOCK
from impasto.sampling.prediction import scalings


@dataclass(frozen=True)
class Conditioning:
    """One row of the UNet's inputs other than latent and time, by name. Every image of a job shares it."""

    inputs: dict[str, NDArray[np.float32]]


class Denoiser:
    """For one run of a sampler. `times` holds the time embedding of each call that it will make, in order."""

    def __init__(
        self,
        backend: Backend,
        bound: Bound,
        sides: Sequence[Conditioning],
        times: NDArray[np.float32],
        prediction: str,
        cfg_scale: float,
    ) -> None:
        """`sides` are the prompt's conditioning and, if guided, the negative's."""
        self._backend, (self._planned, self._program) = backend, bound
        self._times, self._prediction, self._cfg_scale = times, prediction, cfg_scale
        self._steps = [name for name in self._planned.graphs if name.startswith("step")]
        self._guided, self._made = len(sides) == 2, 0
        for routine, inputs in self._planned.inputs.items():
            own = sides if len(self._steps) == 1 else [sides[int(routine.rpartition(" ")[2])]]
            for name in inputs.keys() & own[0].inputs.keys():
                rows = own[:1] if name == "guidance" else own  # it is per image; the others are per row
                self._write(routine, name, np.stack([side.inputs[name] for side in rows]), whole=True)
            if routine.startswith("prompt"):
                self._program.run(routine)

    def __call__(self, x: Array, sigma: float) -> Array:
        c_in, c_skip, c_out = scalings(self._prediction, sigma)
        scaled, outputs = c_in * x, []
        for step in self._steps:
            self._set_time(step)
            self._program.write(self._planned.inputs[step]["latent"], scaled)
            self._program.run(step)
            outputs.append(self._program.read(self._planned.graphs[step].outputs["prediction"]))
        self._made += 1
        base = x if c_skip == 1 else c_skip * x
        if not self._guided:
            return base + c_out * outputs[0]
        prompt, negative = outputs if len(outputs) == 2 else (outputs[0][0::2], outputs[0][1::2])
        return base + c_out * self._cfg_scale * prompt + c_out * (1 - self._cfg_scale) * negative

    def _set_time(self, step: str) -> None:
        if step not in self._planned.handed:
            self._write(step, "time", self._times[self._made : self._made + 1], whole=True)
            return
        table, place = step.replace("step", "time"), self._made % TIME_BLOCK
        if place == 0:
            block = np.resize(self._times[self._made : self._made + TIME_BLOCK], (TIME_BLOCK, self._times.shape[1]))
            self._write(table, "time", block)
            self._program.run(table)
        for name, value in self._planned.handed[step].items():
            rows = self._program.port(self._planned.graphs[table].outputs[name])
            self._program.write(value, rows[place * value.images : (place + 1) * value.images])

    def _write(self, routine: str, name: str, rows: NDArray[np.float32], *, whole: bool = False) -> None:
        """Fill an input with copies of `rows`: of each one in turn, or of the whole run."""
        value = self._planned.inputs[routine][name]
        copies = value.images // len(rows)
        lead, given = ((copies, len(rows)), rows[None]) if whole else ((len(rows), copies), rows[:, None])
        self._program.port(value).reshape(*lead, *rows.shape[1:])[...] = self._backend.upload(given)
