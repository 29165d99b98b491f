"""From a kernel's settings to its source, its binary and a launch."""

import ctypes
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper import driver, nvrtc
from impasto.backends.cuda.kernel import FP8, CompiledLaunch


@dataclass(frozen=True, eq=False)
class Module:
    """One compilation. Whoever makes these caches them, so they are compared by identity."""

    function: str
    source: str
    threads: int
    shared_bytes: int


def assemble(settings: Mapping[str, int], instructions: str, names: list[str], params: type[ctypes.Structure]) -> str:
    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    defines = (f"#define {name} {int(value)}" for name, value in settings.items())
    mirrored = f"static_assert(sizeof(Params) == ({ctypes.sizeof(params)} + 63) / 64 * 64);"
    return "\n".join((*defines, read("ptx.cuh"), instructions, *map(read, names), mirrored))


def wgmma(name: str, columns: int, dtype: torch.dtype, *, adds: bool = True, from_registers: bool = False) -> str:
    """A function for one 64 x `columns` x 16 product. The instruction names each register, so no template can write it.

    With `from_registers`, a is a fragment and b is transposed.
    """
    count, depth, kind = columns // 2, 16, "bf16" if dtype == torch.bfloat16 else "f16"
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{"+" if adds else "="}f"(sums[{i}])' for i in range(count))
    if from_registers:
        a, inputs = "const uint32 (&a)[4]", '"l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        operands = f"{{{', '.join(f'%{count + i}' for i in range(1, 5))}}}, %{count}, {int(adds)}, 1, 1, 1"
    else:
        a, inputs, operands = "uint64 a", '"l"(a), "l"(b)', f"%{count}, %{count + 1}, {int(adds)}, 1, 1, 0, 0"
    if dtype == FP8:  # the same bytes hold twice the depth, and there is no transposing
        depth, kind, operands = 32, "e4m3", operands.removesuffix(", 0, 0")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} {{{sums}}}, {operands};"
    body = f'asm volatile("{instruction}" : {outputs} : {inputs});'
    return f"INLINE void {name}(float (&sums)[{count}], {a}, uint64 b) {{ {body} }}\n"


_compiling: dict[Module, Future[bytes]] = {}


@cache
def _loaded(module: Module, device: torch.device) -> driver.Function:
    binary = _compiling[module].result() if module in _compiling else nvrtc.cubin(module.source)
    return driver.Function(binary, module.function, module.threads, module.shared_bytes)


class ModuleLaunch(CompiledLaunch):
    def __init__(
        self,
        card: Card,
        module: Module,
        params: Callable[[], ctypes.Structure],
        grid: tuple[int, ...],
        cluster: int = 1,
    ) -> None:
        self.module, self._card, self._params, self._grid, self._cluster = module, card, params, grid, cluster
        self._made: ctypes.Structure | None = None

    def compile(self, pool: Executor) -> None:
        if self.module not in _compiling:
            _compiling[self.module] = pool.submit(nvrtc.cubin, self.module.source)

    def __call__(self) -> None:
        self._made = self._made or self._params()
        function = _loaded(self.module, self._card.device)
        function.launch(self._made, self._grid, self._cluster, overlap=self._card.overlaps_launches)
