"""One bound call of a transformer, and its inputs. The family says what every input but the host's own tensors is.

A step reads its timesteps back from the card, which costs well under a hundredth of a transformer's step. In return
the prompt can be compared, so the work that depends only on it is done once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from impasto.engines.choose_engine import Shape
from impasto.engines.profile import Range
from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.base import DENOISER
from impasto.families.common.transformer import Grid, Transformer
from impasto.families.hosted import context_rows, fixed_inputs
from impasto.graph.values import Precision, Rate
from impasto.hosts.tensors import UnsupportedError, as_torch
from impasto.models.transformer import REFERENCE_TOKENS
from impasto.pipeline.conditioning.reference import ReferenceWiring
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, substituted
from impasto.runtime.executor import Bound
from impasto.runtime.stage import Part, PartId
from impasto.tensors.stored import Tensors


class _HostedStage(DenoiserStage):
    """A stage whose timesteps are not known ahead, so that their work is a part of each step."""

    def parts(self) -> list[Part]:
        (part,) = super().parts()
        timed = {value: replace(value, rate=Rate.STEP) for value in part.graph.inputs if value.rate == Rate.TIMESTEP}
        return [replace(part, graph=substituted(part.graph, timed))]


@dataclass(frozen=True)
class TransformerInputs:
    """A call's inputs. All but the first two have an entry for each row."""

    architecture: Transformer[Any]
    grids: tuple[Grid, ...]  # the picture's, and then each reference picture's
    tokens: Tensor  # the picture's, from `pack`
    timesteps: Sequence[float]
    contexts: Sequence[Tensor] | Tensor  # each [tokens, channels], without what is masked
    pooled: Tensor | None = None
    guidance: Sequence[float] | None = None
    references: Tensor | None = None  # all their tokens in a row
    targets: Sequence[float] | None = None

    def alike_runs(self) -> Iterator[TransformerInputs]:
        """The runs of rows that have one length of prompt and one guidance scale."""
        first, scales = 0, self.guidance or [0.0] * len(self.tokens)
        if not len(self.contexts) == len(scales) == len(self.timesteps) == len(self.tokens):
            raise UnsupportedError("its inputs have unequal counts of rows")
        for _, run in groupby(zip(map(len, self.contexts), scales, strict=True)):
            yield self._rows(first, first := first + len(list(run)))

    def split(self, most: int) -> list[TransformerInputs]:
        return [self._rows(first, first + most) for first in range(0, len(self.tokens), most)]

    def shape(self, usual_tokens: Range | None) -> Shape:
        """What an engine is chosen by."""
        architecture, per_image = self.architecture, 2 - len(self.tokens) % 2
        height, width = (side * architecture.patch * architecture.vae.scale for side in self.grids[0])
        tokens = context_rows(architecture, len(self.contexts[0])) + sum(map(math.prod, self.grids[1:]))
        return Shape(width, height, len(self.tokens) // per_image, per_image, tokens, usual_tokens)

    def stage(self, precision: Precision, choices: KernelChoices) -> DenoiserStage:
        height, width = (side * self.architecture.patch for side in self.grids[0])
        call = DenoiserCall(context_rows(self.architecture, len(self.contexts[0])), False, choices)
        counts = tuple(map(math.prod, self.grids[1:]))
        wirings = (ReferenceWiring(counts),) * bool(counts)
        return _HostedStage(self.architecture, precision, len(self.tokens), height, width, (call,), wirings=wirings)

    def _rows(self, first: int, stop: int) -> TransformerInputs:
        if not first and stop >= len(self.tokens):
            return self
        each_row: Any = {name: each for name, each in vars(self).items() if name not in ("architecture", "grids")}
        return replace(self, **{name: each[first:stop] for name, each in each_row.items() if each is not None})


class TransformerPorts:
    def __init__(self, bound: Bound, tensors: Tensors) -> None:
        planned, self._program = bound
        self._tensors, self._routines = tensors, planned.routines_of(PartId(DENOISER))
        inputs = {name: value for own in planned.inputs.values() for name, value in own.items()}
        self._views = {name: as_torch(self._program.port(value)) for name, value in inputs.items()}
        self._prediction = as_torch(self._program.port(planned.graphs[planned.main].outputs["prediction"]))
        self._sizes: object = None
        self._fixed: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}  # copies of the host's tensors that the hoisted work was done for

    def step(self, inputs: TransformerInputs, *, resumes: bool) -> Tensor:
        """`resumes` says that nothing else has used the arena since the last step."""
        architecture, given = inputs.architecture, self._given(inputs)
        sizes = (len(inputs.contexts[0]), inputs.grids, inputs.guidance[0] if inputs.guidance else 0.0)
        if sizes != self._sizes:
            fixed = fixed_inputs(architecture, self._tensors, *sizes)
            self._fixed = {name: torch.tensor(fixed[name])[None] for name in fixed.keys() & self._views - given.keys()}
            self._sizes, resumes = sizes, False
        if not resumes or not all(_equal(given[name], held) for name, held in self._held.items()):
            self._condition(given)
        timed = {**architecture.timestep_inputs(inputs.timesteps), **architecture.target_inputs(inputs.targets or ())}
        for name in timed.keys() & self._views:
            self._write(name, torch.from_numpy(timed[name]))
        self._write("latent", inputs.tokens)
        self._program.run(self._routines[Rate.STEP])
        return self._prediction.to(inputs.tokens.dtype, copy=True)

    def _given(self, inputs: TransformerInputs) -> dict[str, Tensor]:
        """The host's tensors that change with the prompt. Hosts pass some that the model has no use for."""
        for name, values in (("guidance", inputs.guidance), ("vector", inputs.pooled), ("target", inputs.targets)):
            if values is None and name in self._views:
                raise UnsupportedError(f"the {name} conditioning is absent")
        context = inputs.contexts if isinstance(inputs.contexts, Tensor) else torch.stack(list(inputs.contexts))
        given = {"context": context, "vector": inputs.pooled, REFERENCE_TOKENS: inputs.references}
        return {name: values for name, values in given.items() if values is not None and name in self._views}

    def _condition(self, given: Mapping[str, Tensor]) -> None:
        padding = self._views["context"].shape[1] - given["context"].shape[1]
        padded = {"context": torch.nn.functional.pad(given["context"], (0, 0, 0, padding))} if padding else {}
        for name, values in {**self._fixed, **given, **padded}.items():
            self._write(name, values)
        for rate in sorted(self._routines.keys() - {Rate.STEP}):
            self._program.run(self._routines[rate])
        self._held = {name: values.clone() for name, values in given.items()}

    def _write(self, name: str, values: Tensor) -> None:
        view = self._views[name]
        if values.shape[1:] != view.shape[1:] or len(values) not in (1, len(view)):
            raise UnsupportedError(f"the input {name} has the shape {list(values.shape)}")
        view.copy_(values if len(values) == len(view) else values.to(view.device))


def _equal(new: Tensor, held: Tensor) -> bool:
    return (new.dtype, new.device) == (held.dtype, held.device) and torch.equal(new, held)
