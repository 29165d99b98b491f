"""Feeds one part of a bound stage: each input is written, and each routine run, only as often as its rate demands."""

from collections.abc import Mapping, Sequence

import numpy as np

from impasto.backends.base import Array, Backend
from impasto.graph.values import Rate, Value
from impasto.runtime.executor import Bound
from impasto.runtime.planner import TIME_BLOCK
from impasto.runtime.stage import PartId
from impasto.tensors.stored import Floats

Conditioning = Mapping[str, Floats]  # one row of each input that changes with the job or the prompt


class PartRunner:
    def __init__(
        self, backend: Backend, bound: Bound, part: PartId, images: int, timesteps: Mapping[str, Floats]
    ) -> None:
        """`timesteps` holds each input that changes with the timestep, with a row for each call that will be made."""
        self._backend, (self._planned, self._program) = backend, bound
        self._images, self._timesteps = images, timesteps
        self._routines, self._handed = self._planned.routines_of(part), self._planned.handed[part]
        self._step, self._block = self._routines[Rate.STEP], -1
        self.inputs, self.outputs = self._planned.inputs[self._step], self._planned.graphs[self._step].outputs

    def write(self, name: str, array: Array) -> None:
        """Fill an input in every routine that reads it. Routines that are hoisted take it at the next `condition`."""
        for routine in self._routines.values():
            if value := self._planned.inputs[routine].get(name):
                self._program.write(value, array)

    def condition(self, prompts: Sequence[Sequence[Conditioning]], rate: Rate = Rate.JOB) -> None:
        """Write the inputs of this rate or faster, and redo the hoisted work that depends on them.

        `prompts` has an entry for each image, or one for all: the conditioning of each of the image's rows.
        """
        for own_rate, routine in self._routines.items():
            copies = TIME_BLOCK if own_rate == Rate.TIMESTEP else 1
            for name, value in self._planned.inputs[routine].items():
                if name in prompts[0][0] and value.rate >= rate:
                    self._fill(value, _rows(prompts, name, value.images // copies, self._images), whole=True)
            if rate <= own_rate <= Rate.PROMPT:
                self._program.run(routine)
        self._block = -1

    def run(self, latent: Array, call: int) -> None:
        """The latent fills the first channels of its input; any others keep what was written to them."""
        self._set_timestep(call)
        port = self.inputs["latent"]
        if port.channels == latent.shape[-1]:
            self._program.write(port, latent)
        else:
            self._program.port(port)[..., : latent.shape[-1]] = latent
        self._program.run(self._step)

    def _set_timestep(self, call: int) -> None:
        for name in self._timesteps.keys() & self.inputs.keys():
            self._fill(self.inputs[name], self._timesteps[name][call : call + 1], whole=True)
        if not self._handed:
            return
        table, (block, place) = self._routines[Rate.TIMESTEP], divmod(call, TIME_BLOCK)
        if block != self._block:
            self._block, inputs = block, self._planned.inputs[table]
            for name in self._timesteps.keys() & inputs.keys():
                rows = self._timesteps[name][call - place :][:TIME_BLOCK]
                self._fill(inputs[name], np.resize(rows, (TIME_BLOCK, *rows.shape[1:])))
            self._program.run(table)
        outputs = self._planned.graphs[table].outputs
        results = {value: self._program.port(outputs[name]) for name, value in self._handed.items()}
        self._program.write_parts({v: own[place * v.images : (place + 1) * v.images] for v, own in results.items()})

    def _fill(self, value: Value, rows: Floats, *, whole: bool = False) -> None:
        """Fill an input with copies of `rows`: of each one in turn, or of the whole run."""
        copies = value.images // len(rows)
        lead, given = ((copies, len(rows)), rows[None]) if whole else ((len(rows), copies), rows[:, None])
        self._program.port(value).reshape(*lead, *rows.shape[1:])[...] = self._backend.upload(given)


def _rows(prompts: Sequence[Sequence[Conditioning]], name: str, count: int, images: int) -> Floats:
    """An input's rows. Their `count` shows whether it has one for each row of the call, for each image, or for all."""
    per_image = max(1, count // images)
    found = [row[name] for rows in prompts[:count] for row in rows[:per_image]]
    return np.stack(found) if found[1:] else found[0][None]
