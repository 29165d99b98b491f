"""What all sources of kernels have in common."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch

from impasto.backends.cuda.card import Card
from impasto.graph.ops import Attention, Op
from impasto.graph.values import Precision, Value, aligned

DTYPES: dict[Precision, torch.dtype] = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}
FP8 = DTYPES["fp8"]
LARGEST = {FP8: 448.0, torch.int8: 127.0}
OpT = TypeVar("OpT", bound=Op, covariant=True)

Launch = Callable[[], object]  # starts work on the current stream, with every address already fixed


class CompiledLaunch:
    """A launch that has to be compiled first. Compiling many at once uses all the host's cores."""

    binary: object = None  # set by `compile`; the same object for launches that share their code

    def compile(self, pool: Executor) -> None:
        """Start compiling. A failure shows when the launch is called."""
        raise NotImplementedError

    def link(self) -> None:
        """Finish the binary. A pool's thread calls this once compiling has ended."""

    def __call__(self) -> None:
        raise NotImplementedError


class Deferred:
    """A library's launch, which is planned at its first call. Planning is slow, and holds for one shape only."""

    def __init__(self, plan: Callable[..., Launch], *arguments: object, **options: object) -> None:
        self._launch = cache(partial(plan, *arguments, **options))

    def __call__(self) -> None:
        self._launch()()


@dataclass(frozen=True)
class Site(Generic[OpT]):
    """An op and the memory it works on."""

    op: OpT
    card: Card
    # By field name: `out`, operands and packed weights. What field f carries is under "f.moments" or "f.scale".
    tensors: Mapping[str, torch.Tensor]
    scratch: torch.Tensor

    def __getitem__(self, field: str) -> torch.Tensor:
        return self.tensors[field]

    def get(self, field: str) -> torch.Tensor | None:
        return self.tensors.get(field)

    def address(self, field: str) -> int:
        return self.tensors[field].data_ptr() if field in self.tensors else 0

    @property
    def dtype(self) -> torch.dtype:
        """The precision's own type."""
        return self.tensors["x" if self.op.out.is_rounded else "out"].dtype

    def carve(self, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, "Site[OpT]"]:
        """A tensor from the front of the scratch, and the site with the rest."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        return self.scratch[:nbytes].view(dtype).view(shape), replace(self, scratch=self.scratch[aligned(nbytes) :])


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: Callable[[Site[Any]], Iterable[Launch]]
    scratch_bytes: int = 0


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def row_stride(tensor: torch.Tensor | None) -> int:
    """The elements between the rows of an operand, which may be a view or absent."""
    if tensor is None:
        return 0
    return tensor.shape[-1] if tensor.is_contiguous() else tensor.stride(-2)


def heads_are_aligned(op: Attention) -> bool:
    """Whether every head of every token starts at a multiple of 16 bytes."""
    return not any(n % 8 for value in (op.q, op.k, op.v) for n in (value.start, value.stride, op.head_size))


def tensors_at(memory: torch.Tensor, offset: int, value: Value, precision: Precision) -> dict[str, torch.Tensor]:
    """A value whose root lies at `offset`, under "", and what it carries, under ".moments" or ".scale"."""
    root = value.root
    end = offset + root.data_bytes(precision)
    whole = memory[offset:end].view(DTYPES[value.dtype or precision]).view(*value.shape[:-1], value.stride)
    found = {"": whole.narrow(-1, value.start, value.channels) if value.base else whole}
    if root.moments or root.is_rounded:
        behind = memory[aligned(end) : offset + root.nbytes(precision)].view(torch.float32)
        found |= {".moments": behind} if root.moments else {".scale": behind.view(*value.shape[:-1], 1)}
    return found
