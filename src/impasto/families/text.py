"""What a family says about prompts: their tokens, and how each text encoder turns those into rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array
from impasto.graph.graph import Graph
from impasto.tensors.stored import Floats, Tensors


@dataclass(frozen=True)
class TokenizedPrompt:
    """For each vocabulary that the family's encoders use, the pieces of the prompt. A piece is encoded in one call."""

    pieces: Mapping[str, tuple[Hashable, ...]]
    rows: int  # of the context that the denoiser is given
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Encoding:
    hidden: Floats  # [rows, width]
    pooled: Floats  # empty for an encoder that has no pooled output


@dataclass(frozen=True)
class Lookup:
    """An input that is `rows[places]`. Padding repeats one row, so a device is sent the rows and spreads them."""

    rows: Floats
    places: NDArray[np.intp]

    def spread(self, upload: Callable[[Floats], Array] = np.asarray) -> Array:
        return upload(self.rows)[self.places]


Inputs = Mapping[str, Floats | Lookup]


class TextEncoder(ABC):
    """One text encoder as a job runs it. Subclasses are frozen dataclasses, since equal ones share their plans."""

    vocabulary: ClassVar[str]  # its key in `TokenizedPrompt.pieces`
    host_bytes: ClassVar[int] = 0  # what its tokenizer and its results keep on the host, beyond the usual reserve

    @abstractmethod
    def length(self, rows: int) -> int:
        """The tokens in each call, for a prompt that gives the denoiser this many rows."""

    @abstractmethod
    def graph(self, length: int) -> Graph: ...

    @abstractmethod
    def inputs(self, tensors: Tensors, piece: Any, length: int) -> Inputs:
        """The inputs of `graph(length)` by name. Token tables are read here, so that they never reach a device."""

    @abstractmethod
    def encoding(self, outputs: Mapping[str, Floats], piece: Any) -> Encoding:
        """One piece's encoding, from the graph's outputs."""

    @abstractmethod
    def zeros(self, rows: int) -> Encoding:
        """What stands for an empty negative prompt in models that were trained with zeros there."""
