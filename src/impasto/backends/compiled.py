"""What differs for a back end whose UNet is compiled whole, ahead of the job, by another library."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from impasto.graph.graph import Graph
from impasto.graph.plan import RoutineKey


@dataclass(frozen=True)
class Compiled:
    """One profile of a compiled file, which holds the other profiles of its target too."""

    path: Path
    sha256: str
    profile: int  # its number in the file
    memory_bytes: int
    precision: str
    weights: str | None = None  # the digest of those that are built in; None if it is refitted with any
    model: str = ""  # whose they are, for people


# Each routine's graph, which is a whole denoiser, and its engine's files: none, if no engine covers it.
CompiledRoutines = Mapping[RoutineKey, tuple[Graph, tuple[Compiled, ...]]]
