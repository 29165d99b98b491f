"""The cuda back end, but that a UNet's steps run in a TensorRT engine.

A step keeps its cuda plan. That gives it its ports, and a second opinion on every engine that is loaded; the engine's
workspace lies where the plan's temporaries would.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from impasto._units import format_bytes
from impasto.backends.base import Array, Program, Weights
from impasto.backends.compiled import Compiled, CompiledRoutines
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.compiled_plans import mark_compiled
from impasto.backends.cuda.kernel import tensors_at
from impasto.errors import DeviceError, EngineError, NumericError
from impasto.graph.graph import Graph
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import Precision, Value, aligned
from impasto.tensorrt.compiler import Compiler, weights_digest
from impasto.tensorrt.library import UNTRIED
from impasto.tensorrt.runner import Runner
from impasto.tensors.stored import Tensors

# Twice what either side may differ from float32.
AGREEMENT = {"f32": 2e-4, "f16": 1e-2, "bf16": 4e-2}
_REBUILD = "`impasto build MODEL --device tensorrt"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Adopted(Plan):
    steps: CompiledRoutines
    workspace_offset: int


class _Weights(Weights):
    """A network's tensors, and what is made of them: cuda's packed weights, or for a UNet the loaded engines."""

    def __init__(self, tensors: Tensors, packed: Weights) -> None:
        self.tensors, self.packed = tensors, packed
        self.runners: dict[Path, Runner] = {}
        self.engine_bytes = 0

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + len(self.runners) * self.engine_bytes

    @cached_property
    def digest(self) -> str:
        return weights_digest(self.tensors)

    def replace(self, tensors: Tensors) -> bool:
        """An engine is dropped and refitted anew, so that cuda's copy, for the comparison, is never beside it."""
        if self.runners:
            return all(tensors[name] == tensor for name, tensor in self.tensors.items())
        if not self.packed.replace(tensors):
            return False
        self.tensors = tensors
        vars(self).pop("digest", None)
        return True


class _Arrays(Mapping[str, Any]):
    """Read as they are asked for."""

    def __init__(self, tensors: Tensors, graph: Graph) -> None:
        self._tensors, self._names = tensors, [name for weight in graph.weights for name in weight.names]

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Program(Program):
    def __init__(self, plan: _Adopted, arena: torch.Tensor) -> None:
        self.plan, self._arena, self._workspace = plan, arena, arena[plan.workspace_offset :]
        self._ports = {name: (graph.inputs, graph.outputs["prediction"]) for name, (graph, _) in plan.steps.items()}
        self.engines: dict[RoutineKey, tuple[Runner, int]] = {}

    def port(self, value: Value) -> torch.Tensor:
        return tensors_at(self._arena, self.plan.offset(value.root), value, self.plan.precision)[""]

    def read(self, value: Value) -> Array:
        return self.port(value).to(torch.float32, copy=True)

    def run(self, routine: RoutineKey) -> None:
        (runner, profile), (inputs, output) = self.engines[routine], self._ports[routine]
        given = {}
        for value in inputs:
            x = self.port(value)
            if value.images < output.images:  # an image's two rows share their latent and their time
                x = x.repeat_interleave(output.images // value.images, dim=0)
            given[value.name] = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
        fits = runner.profiles[profile].memory_bytes <= self._workspace.nbytes
        result = runner(given, profile=profile, workspace=self._workspace if fits else None)
        self.port(output).copy_(result["prediction"].permute(0, 2, 3, 1))


class TensorRTBackend(CudaBackend):
    runs_only_engines = True
    weight_formats = ()  # an engine is refitted with floats
    streams = streams_over_a_bus = False  # an engine holds its own weights

    def __init__(self, compiler: Compiler, card: Card) -> None:
        CudaBackend.__init__(self, card)
        self.device, self.fingerprint, self.precisions = "tensorrt", compiler.fingerprint, compiler.precisions
        self.byte_types = ()
        self.description = f"{compiler.library.name} on {self.description}"
        self._notes.append(f"{UNTRIED}, so each is compared with cuda before it is used.")

    def adopt(self, plan: Plan, compiled: CompiledRoutines) -> Plan:
        files = [file for _, own in compiled.values() for file in own]
        for file in files:
            if file.precision != plan.precision:
                raise EngineError(
                    f"A TensorRT engine that was built in {file.precision} cannot run in {plan.precision}."
                )
        offset = max(plan.offset(port) + aligned(port.nbytes(plan.precision)) for port in plan.ports)
        needed = offset + aligned(max((file.memory_bytes for file in files), default=0))
        settings = {field.name: getattr(plan, field.name) for field in fields(plan)}
        settings["arena_bytes"] = max(plan.arena_bytes, needed)
        return _Adopted(**settings, steps=compiled, workspace_offset=offset)

    def load(self, tensors: Tensors, precision: Precision) -> Weights:
        return _Weights(tensors, super().load(tensors, precision))

    def bind(self, plan: Plan, weights: Weights) -> Program:
        assert isinstance(weights, _Weights)
        if not isinstance(plan, _Adopted) or plan.steps.keys().isdisjoint(plan.routines):
            return super().bind(plan, weights.packed)
        program = _Program(plan, self._arena)
        for routine, (_, files) in plan.steps.items():
            file = _file_for(files, weights)
            if file.path in weights.runners:
                program.engines[routine] = weights.runners[file.path], file.profile
            else:
                self._start(program, plan, routine, file, weights)
            if (needed := program.engines[routine][0].profiles[file.profile].memory_bytes) > file.memory_bytes:
                self._notes.append(
                    f"On this card the TensorRT engine needs {format_bytes(needed)}, and "
                    f"{format_bytes(file.memory_bytes)} was planned. Build it again here, with --force."
                )
        mark_compiled(plan, self.card)
        return program

    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        raise DeviceError(
            "TensorRT runs the UNet whole, so its ops cannot be timed. Drop --ops, or pass --device cuda."
        )

    def _start(self, program: _Program, plan: _Adopted, routine: RoutineKey, file: Compiled, weights: _Weights) -> None:
        """Load and refit an engine, and keep it only if it agrees with cuda."""
        weights.runners = {path: runner for path, runner in weights.runners.items() if path.exists()}  # not rebuilt
        graph, contents = plan.steps[routine][0], _contents(file)
        own = replace(plan, routines={routine: plan.routines[routine]})
        expected = self._try(super().bind(own, super().load(weights.tensors, plan.precision)), routine, graph)
        if not np.isfinite(expected).all():
            raise NumericError(
                f"This UNet overflows {plan.precision}. Build and generate with --precision bf16 or f32."
            )
        torch.cuda.empty_cache()  # TensorRT cannot use what torch has kept of cuda's weights

        runner = Runner(contents, select_by=("latent", "context"), cache=file.path.with_suffix(".kernels"))
        way_out = "Pass --device cuda."
        if file.weights is None:
            way_out = f"Build the weights in, with {_REBUILD} --no-refit`, or pass --device cuda."
            try:
                runner.refit(_Arrays(weights.tensors, graph))
            except EngineError as error:
                raise EngineError(f"{error}\n{way_out}") from error
        program.engines[routine] = runner, file.profile
        difference = np.linalg.norm(self._try(program, routine, graph) - expected) / np.linalg.norm(expected)
        if not difference <= (limit := AGREEMENT[plan.precision]):
            raise EngineError(
                f"The TensorRT engine disagrees with cuda, so it is not used: one call differs by {difference:.2g} "
                f"(relative L2), and the limit in {plan.precision} is {limit:g}.\n{way_out}"
            )
        weights.runners[file.path] = runner
        weights.engine_bytes = self.weights_bytes(graph.ops, plan.precision, weights.tensors)

    def _try(self, program: Program, routine: RoutineKey, graph: Graph) -> Any:
        random = np.random.default_rng(0)
        for value in graph.inputs:
            program.write(value, self.upload(random.standard_normal(value.shape, np.float32)))
        program.run(routine)
        return self.download(program.read(graph.outputs["prediction"])).astype(np.float64)


def _file_for(files: tuple[Compiled, ...], weights: _Weights) -> Compiled:
    """One with these very weights in it was built on purpose, so it comes before one that is refitted."""
    if not files:
        raise EngineError(
            f"No TensorRT engine covers this shape. Run {_REBUILD} --profile ...`, or pass --device cuda."
        )
    for file in sorted(files, key=lambda file: file.weights is None):
        if file.weights is None or file.weights == weights.digest:
            return file
    raise EngineError(
        f"The TensorRT engine has the weights of {', '.join(file.model for file in files)} built in, so it takes no "
        f"other checkpoint and no LoRA. Run {_REBUILD}` on this machine, without --no-refit, for one that does."
    )


def _contents(file: Compiled) -> bytes:
    try:
        contents = file.path.read_bytes()
    except OSError as error:
        raise EngineError(f"Cannot read {file.path} ({error.strerror}). Run {_REBUILD} --force`.") from None
    if hashlib.sha256(contents).hexdigest() != file.sha256:
        raise EngineError(f"{file.path} is damaged (its checksum does not match). Run {_REBUILD} --force`.")
    return contents
