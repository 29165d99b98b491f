"""Times kernels as a step meets them: back to back in a graph, inputs in the cache, weights not."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel
from impasto.backends.cuda.launching import capture
from impasto.backends.cuda.packing import Packing
from impasto.backends.cuda.sample_sites import sample_sites
from impasto.backends.timing import Clock, Repetition, time_kernels
from impasto.graph.ops import Op
from impasto.graph.values import Precision

_MOST_CALLS = 8
_ROUNDS = 5
_COLD_BYTES = 128 << 20  # more than any card's L2


@dataclass(frozen=True)
class _TimedCalls:
    """The seconds per call between two events. The host waits only when it reads them, so the card never idles."""

    start: torch.cuda.Event
    end: torch.cuda.Event
    calls: int

    def __float__(self) -> float:
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end)) / self.calls / 1e3


def measure(op: Op, kernels: list[Kernel], precision: Precision, card: Card) -> Mapping[str, float]:
    weight_bytes = Packing.of(op).nbytes(precision)
    work = op.flops + 200 * op.out.data_bytes(precision)
    calls = max(2, min(_MOST_CALLS, int(5e11 / work), (512 << 20) // max(1, weight_bytes)))
    sites = sample_sites(op, precision, card, max(kernel.scratch_bytes for kernel in kernels), calls)
    replays: dict[str, Callable[[], None]] = {}
    for kernel in kernels:
        try:
            own = (replace(site, scratch=site.scratch[: kernel.scratch_bytes]) for site in sites)
            launches = [launch for site in own for launch in kernel.launches(site)]
            for launch in launches:
                launch()
            replays[kernel.name] = capture(launches).replay
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:  # compilers and libraries raise types of their own; another candidate will serve
            continue

    evictor = torch.empty(_COLD_BYTES, dtype=torch.uint8, device=card.device)
    clocks: dict[str, Clock] = {name: partial(_time_replay, replay, calls, evictor) for name, replay in replays.items()}
    # A card's clock rate drifts both ways, so the median counts and not the least.
    return time_kernels(clocks, Repetition(_ROUNDS if calls > 2 else _ROUNDS // 2, statistic=statistics.median))


def _time_replay(replay: Callable[[], None], calls: int, evictor: torch.Tensor) -> _TimedCalls:
    span = _TimedCalls(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), calls)
    evictor.zero_()  # clearing the cache also hides the time that the launch takes
    evictor.max()
    span.start.record()
    replay()
    span.end.record()
    return span
