"""From a CUDA C++ source to its binary and a launch."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import torch

from impasto.backends.cuda import driver, nvrtc
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import CompiledLaunch


@dataclass(frozen=True, eq=False)
class Module:
    """One compilation. Whoever makes these caches them, so they are compared by identity."""

    function: str
    source: str
    threads: int
    shared_bytes: int
    architecture: str = nvrtc.HOPPER
    overlaps: bool = True  # it waits for the kernel before it by itself, so it may start early

    def cubin(self) -> bytes:
        return nvrtc.cubin(self.source, self.architecture)


def read_source(path: str) -> str:
    """The text of a source file, given its path within this package."""
    return files(__package__).joinpath(path).read_text("utf-8")


def join_source(settings: Mapping[str, int], texts: Iterable[str], params_bytes: str) -> str:
    """The whole source, which compiles only if the kernel's Params is as large as Python's mirror of it."""
    defines = (f"#define {name} {int(value)}" for name, value in settings.items())
    return "\n".join((*defines, *texts, f"static_assert(sizeof(Params) == {params_bytes});"))


_compiling: dict[Module, Future[bytes]] = {}


@cache
def _loaded(module: Module, device: torch.device) -> driver.Function:
    binary = _compiling[module].result() if module in _compiling else module.cubin()
    return driver.Function(binary, module.function, module.threads, module.shared_bytes)


class ModuleLaunch(CompiledLaunch):
    def __init__(
        self,
        card: Card,
        module: Module,
        params: Callable[[], ctypes.Structure],
        grid: tuple[int, ...],
        cluster: int = 1,
        siblings: Iterable[Module] = (),
    ) -> None:
        """`siblings` are what the same op takes at other sizes. They are compiled too, so that those need not wait."""
        self.modules = {module, *siblings}
        self.module, self._card, self._params, self._grid, self._cluster = module, card, params, grid, cluster
        self._made: ctypes.Structure | None = None

    def compile(self, pool: Executor) -> None:
        for module in self.modules - _compiling.keys():
            _compiling[module] = pool.submit(module.cubin)

    def __call__(self) -> None:
        self._made = self._made or self._params()
        overlap = self.module.overlaps and self._card.overlaps_launches
        _loaded(self.module, self._card.device).launch(self._made, self._grid, self._cluster, overlap=overlap)
