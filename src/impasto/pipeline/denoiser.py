"""The UNet and its ControlNets as the function that samplers call. Nothing in it waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, Backend
from impasto.models.unet import gain_name
from impasto.pipeline.stages import TIME_BLOCK
from impasto.runtime.executor import Bound
from impasto.sampling.prediction import scalings

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Conditioning:
    """One row of the UNet's inputs other than latent and time, by name."""

    inputs: dict[str, Floats]


class Steering(NamedTuple):
    """What one ControlNet is given in one pass."""

    picture: Array  # [1, height, width, 3] in 0..1
    gains: Sequence[float]  # at each call; at 0 it is not run


class Denoiser:
    """For one run of a sampler. `times` holds the time embedding of each call that it will make, in order."""

    def __init__(
        self,
        backend: Backend,
        bound: Bound,
        prompts: Sequence[Sequence[Conditioning]],
        times: Floats,
        prediction: str,
        cfg_scale: float,
        steering: Sequence[Steering] = (),
        canvas: Array | None = None,
    ) -> None:
        """`prompts` has an entry for each image, or one for all: the prompt's conditioning and, if guided, the
        negative's. `canvas` holds the channels that an inpainting model takes after the latent's."""
        self._backend, (self._planned, self._program) = backend, bound
        self._prediction, self._cfg_scale, self._guided, self._made = prediction, cfg_scale, len(prompts[0]) == 2, 0
        self._steering, self._gains = steering, [math.nan] * len(steering)
        in_turn = "step 1" in self._planned.graphs
        self._calls = []
        for index in range(1 + in_turn):
            own = [[sides[index]] for sides in prompts] if in_turn else prompts
            labels = [str(index), *(f"{index} control {number}" for number in range(len(steering)))]
            unet, *controls = (_Network(backend, bound, label, own, times) for label in labels)
            self._calls.append((unet, controls))
            if canvas is not None:
                self._program.port(unet.inputs["latent"])[..., -canvas.shape[-1] :] = canvas
        for number in range(len(steering)):
            self._start_control(number)

    def __call__(self, x: Array, sigma: float) -> Array:
        c_in, c_skip, c_out = scalings(self._prediction, sigma)
        scaled, outputs = c_in * x, []
        self._set_gains()
        for unet, controls in self._calls:
            for control, gain in zip(controls, self._gains, strict=True):
                if gain:
                    control.run(scaled, self._made)
            unet.run(scaled, self._made)
            outputs.append(self._program.read(unet.outputs["prediction"]))
        self._made += 1
        base = x if c_skip == 1 else c_skip * x
        if not self._guided:
            return base + c_out * outputs[0]
        prompt, negative = outputs if len(outputs) == 2 else (outputs[0][0::2], outputs[0][1::2])
        return base + c_out * self._cfg_scale * prompt + c_out * (1 - self._cfg_scale) * negative

    def _start_control(self, number: int) -> None:
        routine, (picture, gains) = f"hint {number}", self._steering[number]
        self._program.write(self._planned.inputs[routine]["pixels"], picture)
        self._program.run(routine)
        hint = self._program.read(self._planned.graphs[routine].outputs["hint"])
        for _, controls in self._calls:
            self._program.write(controls[number].inputs["hint"], hint)
        if not gains[0]:  # the UNet multiplies by 0 whatever the arena holds there, which may be NaN
            zero = self._backend.upload(np.zeros(1, np.float32))
            for residual in self._calls[0][1][number].outputs.values():
                self._program.write(residual, zero)

    def _set_gains(self) -> None:
        for number, (_, gains) in enumerate(self._steering):
            if self._gains[number] != gains[self._made]:
                self._gains[number] = gains[self._made]
                gain = self._backend.upload(np.full((1, 1), self._gains[number], np.float32))
                self._program.write(self._calls[0][0].inputs[gain_name(number)], gain)


class _Network:
    """The routines of one network in one call: "step LABEL" and, if it is hoisted, "prompt LABEL" and "time LABEL"."""

    def __init__(
        self, backend: Backend, bound: Bound, label: str, prompts: Sequence[Sequence[Conditioning]], times: Floats
    ) -> None:
        self._backend, (self._planned, self._program), self._times = backend, bound, times
        self._step, self._table, self._block = f"step {label}", f"time {label}", -1
        self.inputs, self.outputs = self._planned.inputs[self._step], self._planned.graphs[self._step].outputs
        hoisted = self._step in self._planned.handed
        for routine in (f"prompt {label}", self._table, self._step) if hoisted else (self._step,):
            for name in self._planned.inputs[routine].keys() & prompts[0][0].inputs.keys():
                count = 1 if name == "guidance" else None  # it is per image; the others are per row
                rows = np.stack([side.inputs[name] for sides in prompts for side in sides[:count]])
                self._write(routine, name, rows, whole=True)
        if hoisted:
            self._program.run(f"prompt {label}")

    def run(self, latent: Array, call: int) -> None:
        self._set_time(call)
        port = self.inputs["latent"]
        if port.channels == latent.shape[-1]:
            self._program.write(port, latent)
        else:
            self._program.port(port)[..., : latent.shape[-1]] = latent
        self._program.run(self._step)

    def _set_time(self, call: int) -> None:
        if self._step not in self._planned.handed:
            self._write(self._step, "time", self._times[call : call + 1], whole=True)
            return
        block, place = divmod(call, TIME_BLOCK)
        if block != self._block:
            self._block, times = block, self._times[call - place :][:TIME_BLOCK]
            self._write(self._table, "time", np.resize(times, (TIME_BLOCK, times.shape[1])))
            self._program.run(self._table)
        for name, value in self._planned.handed[self._step].items():
            rows = self._program.port(self._planned.graphs[self._table].outputs[name])
            self._program.write(value, rows[place * value.images : (place + 1) * value.images])

    def _write(self, routine: str, name: str, rows: Floats, *, whole: bool = False) -> None:
        """Fill an input with copies of `rows`: of each one in turn, or of the whole run."""
        value = self._planned.inputs[routine][name]
        copies = value.images // len(rows)
        lead, given = ((copies, len(rows)), rows[None]) if whole else ((len(rows), copies), rows[:, None])
        self._program.port(value).reshape(*lead, *rows.shape[1:])[...] = self._backend.upload(given)
