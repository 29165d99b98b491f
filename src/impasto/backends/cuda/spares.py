"""Compiles with an op the kernels that it gets at other sizes, so that a new size does not wait for the compiler."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import CompiledLaunch, Kernel, Launch, Site
from impasto.backends.cuda.sample_sites import empty_site
from impasto.graph.ops import Op
from impasto.graph.signature import signature
from impasto.graph.values import Precision

_Others = Callable[[], Iterable[tuple[Op, Kernel]]]

_compiled: set[tuple[int, str, str, Precision, Card]] = set()  # by place among an op's spares, family and kernel


class Spares(CompiledLaunch):
    """A launch that starts nothing."""

    def __init__(self, others: _Others, precision: Precision, card: Card) -> None:
        self._others, self._precision, self._card = others, precision, card
        self._pending: list[CompiledLaunch] | None = None
        self.binary = self

    def launches(self, others: Iterable[tuple[Op, Kernel]] | None = None) -> Iterator[CompiledLaunch]:
        for op, kernel in self._others() if others is None else others:
            site = empty_site(op, self._precision, self._card, kernel.scratch_bytes)
            yield from (launch for launch in kernel.launches(site) if isinstance(launch, CompiledLaunch))

    def compile(self, pool: Executor) -> None:
        if self._pending is None:
            keyed = {
                (index, signature(op).family, kernel.name, self._precision, self._card): (op, kernel)
                for index, (op, kernel) in enumerate(self._others())
            }
            self._pending = list(self.launches(pair for key, pair in keyed.items() if key not in _compiled))
            _compiled.update(keyed)
            for launch in self._pending:
                launch.compile(pool)

    def link(self) -> None:
        while self._pending:
            self._pending.pop().link()

    def __call__(self) -> None:
        pass


def with_spares(kernel: Kernel, others: _Others, precision: Precision, card: Card) -> Kernel:
    spares = Spares(others, precision, card)

    def launches(site: Site[Op]) -> Iterator[Launch]:
        yield from kernel.launches(site)
        yield spares

    return replace(kernel, launches=launches)
