"""The right profile on every call, and one workspace for them all."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from impasto._files import write_atomically
from impasto.engines.profile import span
from impasto.engines.selection import Candidate, select_profile
from impasto.errors import DeviceError, EngineError, RequestError
from impasto.graph.values import ALIGNMENT
from impasto.tensorrt import card
from impasto.tensorrt.library import ExecutionContext, open_library

if TYPE_CHECKING:
    import torch

# torch and NumPy (with ml_dtypes) agree on these names.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class Runner:
    """Runs a serialised TensorRT or TensorRT-RTX engine on torch's current card and stream, one call at a time.

    `engine` is a file or its contents. Profiles are ranked by their distance over the inputs in `select_by`, or over
    all. In the file `cache`, TensorRT-RTX keeps the kernels that it compiles on loading.

    `profiles` holds each profile's ranges and workspace, as the engine states them.
    """

    def __init__(
        self,
        engine: str | os.PathLike[str] | bytes | bytearray | memoryview,
        *,
        select_by: Collection[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        library = open_library()
        if reason := card.unusable():
            raise DeviceError(f"TensorRT engines need CUDA to run, and it is not available. {reason}")
        self._cache, kernels = None if cache is None else Path(cache), None
        with suppress(OSError):
            kernels = self._cache.read_bytes() if self._cache else None
        plan = _read(Path(engine)) if isinstance(engine, str | os.PathLike) else memoryview(engine)
        self._engine = library.load(plan, kernels)
        for port in self._engine.ports:
            if not port.plain or port.dtype not in _DTYPES:
                raise EngineError(
                    f"The engine's tensor {port.name} is a shape, lies on the host, or has a packed format or type. "
                    "Runner takes only plain tensors on the card; build the engine with linear inputs and outputs."
                )
        self._dtypes = {port.name: _DTYPES[port.dtype] for port in self._engine.ports}
        self._inputs = [port.name for port in self._engine.ports if port.is_input]
        named = [select_by] if isinstance(select_by, str) else select_by
        self._ranked_by = self._inputs if named is None else list(named)
        if unknown := set(self._ranked_by) - set(self._inputs):
            raise RequestError(f"The engine has no input {min(unknown)!r} to select by. It has: {self._listed()}.")
        digits = len(str(self._engine.profiles - 1))  # so that the first by name is the first by number
        self.profiles = tuple(
            Candidate(
                str(number).zfill(digits),
                {name: self._engine.shapes(name, number) for name in self._inputs},
                self._engine.workspace_bytes(number),
            )
            for number in range(self._engine.profiles)
        )
        self._contexts: dict[int, ExecutionContext] = {}
        self._workspace: torch.Tensor | None = None

    def select(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """The number of the profile that a call with these shapes uses. With no match, the error lists them all."""
        return self._select(shapes, self.profiles)

    def __call__(
        self, inputs: Mapping[str, Any], *, profile: int | None = None, workspace: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """Start the engine, and return its outputs, which are ready in the stream's order.

        `profile` overrides the selection. `workspace` is memory of the caller's, to use in place of the runner's.
        """
        import torch

        if profile is not None and not 0 <= profile < len(self.profiles):
            raise RequestError(f"The engine has no profile {profile}; it has {span(0, len(self.profiles) - 1)}.")
        inputs = {name: torch.as_tensor(given) for name, given in inputs.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        number = self._select(shapes, self.profiles if profile is None else [self.profiles[profile]])
        memory = self._memory(number, workspace)
        stream, is_new = card.stream(), number not in self._contexts
        if is_new:
            self._contexts[number] = self._engine.context(number, stream)
        outputs = {}
        for name, shape in self._contexts[number].resolve(shapes).items():
            if min(shape, default=0) < 0:
                raise EngineError(
                    f"The shape of the engine's output {name} depends on the data; Runner cannot size it."
                )
            outputs[name] = card.empty(shape, getattr(torch, self._dtypes[name]))
        placed = {name: _placed(x, getattr(torch, self._dtypes[name]), memory.device) for name, x in inputs.items()}
        addresses = {name: tensor.data_ptr() for name, tensor in (placed | outputs).items()}
        self._contexts[number].enqueue(addresses, memory.data_ptr(), memory.nbytes, stream)
        if is_new:
            self._save_kernels()
        return outputs

    def refit(self, weights: Mapping[str, Any]) -> None:
        """Replace weights, by name, with NumPy arrays or torch tensors. They are converted to the engine's types."""
        card.synchronize()
        self._engine.refit(weights.keys(), lambda name, dtype: _on_host(weights[name], _DTYPES[dtype]))

    def _select(self, shapes: Mapping[str, Sequence[int]], profiles: Sequence[Candidate]) -> int:
        if odd := shapes.keys() ^ set(self._inputs):
            fault = "is not one of them" if min(odd) in shapes else "is missing"
            raise RequestError(f"The engine's inputs are {self._listed()}; {min(odd)!r} {fault}.")
        for name, shape in shapes.items():
            if len(shape) != (axes := len(profiles[0].ranges[name].opt)):
                raise RequestError(f"The engine's input {name} has {axes} axes, and {tuple(shape)} has {len(shape)}.")
        verdicts = select_profile(shapes, profiles).verdicts
        covering = [self.profiles[int(verdict.name)] for verdict in verdicts if verdict.covers]
        if winner := select_profile({name: shapes[name] for name in self._ranked_by}, covering).winner:
            return int(winner)
        lines = (
            f"\n  profile {int(verdict.name)}: "
            + "; ".join(f"{m.input} axis {m.axis} is {m.value}, not {span(m.min, m.max)}" for m in verdict.misses)
            for verdict in verdicts
        )
        subject = "No profile covers" if profiles is self.profiles else "That profile does not cover"
        raise EngineError(f"{subject} these shapes. Change them, or build one that does.{''.join(lines)}")

    def _memory(self, number: int, lent: torch.Tensor | None) -> torch.Tensor:
        import torch

        if lent is None:
            if self._workspace is None:
                self._workspace = card.empty([max(profile.memory_bytes for profile in self.profiles)], torch.uint8)
            return self._workspace
        needed = self.profiles[number].memory_bytes
        on_card = lent.device == card.empty([0], torch.uint8).device
        if lent.nbytes < needed or lent.data_ptr() % ALIGNMENT or not (on_card and lent.is_contiguous()):
            raise RequestError(
                f"Profile {number} needs a workspace of {needed} contiguous bytes on the current card, "
                f"aligned to {ALIGNMENT}. Lend such a tensor, or none."
            )
        return lent

    def _save_kernels(self) -> None:
        if self._cache and (kernels := self._engine.kernels()):
            with suppress(OSError):  # a cache that cannot be written only costs time
                write_atomically(self._cache, kernels)

    def _listed(self) -> str:
        return ", ".join(self._inputs)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EngineError(f"Cannot read the engine {path}: {error.strerror}.") from None


def _placed(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if (
        (tensor.dtype, tensor.device) == (dtype, device)
        and tensor.is_contiguous()
        and not tensor.data_ptr() % ALIGNMENT
    ):
        return tensor
    return card.empty(tensor.shape, dtype).copy_(tensor.detach())


def _on_host(weight: Any, dtype: str) -> NDArray[Any]:
    if hasattr(weight, "detach"):  # torch's; NumPy has no way to take its bfloat16
        weight = weight.detach().cpu().float().numpy()
    return np.ascontiguousarray(weight, getattr(ml_dtypes, dtype, dtype))
