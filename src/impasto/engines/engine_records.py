"""The bodies of engine and pin files, in version 1 of their format."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from impasto.backends.compiled import Compiled
from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Range, parse_profile
from impasto.engines.records import Positive, structure
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.signature import Signature


@dataclass(frozen=True)
class PinRecord:
    target: Target
    name: str


@dataclass(frozen=True)
class _CompiledRecord:
    sha256: str
    profile: int
    memory_bytes: int
    weights: str | None
    model: str

    def __post_init__(self) -> None:
        # The checksum becomes part of a file's name.
        if not re.fullmatch("[0-9a-f]{64}", self.sha256) or min(self.profile, self.memory_bytes) < 0:
            raise ValueError("expected a checksum and two counts")


@dataclass(frozen=True)
class _EngineRecord:
    profile: str
    target: Target
    context_width: Positive
    scale: Positive
    memory_bytes: tuple[int, int, int]
    choices: list[tuple[str, tuple[Positive, ...], str]]  # each op's family and size, and its kernel
    compiled: tuple[_CompiledRecord, ...] = ()
    chunked: bool = True  # written only for transformers, so a UNet's file is as the first release wrote it
    gain: float | None = None


def encode_engine(engine: Engine) -> dict[str, object]:
    compiled = [
        asdict(_CompiledRecord(file.sha256, file.profile, file.memory_bytes, file.weights, file.model))
        for file in engine.compiled
    ]
    return {
        "profile": engine.profile.spec(),
        "target": asdict(engine.target),
        "context_width": engine.context_width,
        "scale": engine.scale,
        "memory_bytes": [int(nbytes) for nbytes in engine.memory],
        "choices": [[*signature, kernel] for signature, kernel in sorted(engine.choices.items())],
        **({"compiled": compiled} if compiled else {}),
        **({} if engine.gain is None else {"gain": float(engine.gain)}),
        **({} if engine.profile.chunked else {"chunked": False}),
    }


def decode_engine(body: object, compiled_path: Callable[[Target, str], Path]) -> Engine:
    """The engine in a file's body. `compiled_path` finds a compiled file by its target and checksum."""
    record = structure(body, _EngineRecord)
    target = record.target
    return Engine(
        replace(parse_profile(record.profile), chunked=record.chunked),
        target,
        record.context_width,
        record.scale,
        KernelChoices({Signature(family, size): kernel for family, size, kernel in record.choices}),
        Range(*record.memory_bytes),
        tuple(
            Compiled(compiled_path(target, file.sha256), precision=target.precision, **asdict(file))
            for file in record.compiled
        ),
        gain=record.gain,
    )
