"""Chooses each op's kernel by timing the candidates."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from impasto.backends.base import Backend
from impasto.engines.timings import TimingCache
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.ops import Op
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Precision

# A kernel has to beat the default by this share. A smaller lead is within the noise of a short measurement.
MARGIN = 0.03


def tune(
    backend: Backend,
    ops: Iterable[Op],
    precision: Precision,
    cache: TimingCache,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> KernelChoices:
    """Choose a kernel for each op, timing those that the cache lacks. Call it inside `backend.active()`.

    `progress` counts the distinct ops that have more than one kernel.
    """
    candidates: dict[Signature, tuple[Op, Sequence[str]]] = {}
    for op in ops:
        if (key := signature(op)) not in candidates and len(kernels := backend.kernels(op, precision)) > 1:
            candidates[key] = op, kernels

    progress(0, len(candidates))
    untimed = [(op, kernels) for key, (op, kernels) in candidates.items() if cache.get(key, kernels) is None]
    if untimed:  # all are compiled in one call, so that the back end can do it in parallel
        backend.compile([(op, kernel) for op, kernels in untimed for kernel in kernels], precision)

    winners = {}
    try:
        for done, (key, (op, kernels)) in enumerate(candidates.items(), 1):
            seconds: Mapping[str, float] | None = cache.get(key, kernels)
            # If no kernel ran, nothing is cached, because the cause, such as a full device, is likely to pass.
            if seconds is None and (seconds := backend.measure(op, kernels, precision)):
                cache.put(key, kernels, seconds)
            if seconds:
                winners[key] = _winner(seconds, default=kernels[0])
            progress(done, len(candidates))
    finally:
        cache.save()
    return KernelChoices(winners)


def _winner(seconds: Mapping[str, float], default: str) -> str:
    fastest = min(seconds, key=seconds.__getitem__)
    return default if default in seconds and seconds[fastest] >= seconds[default] * (1 - MARGIN) else fastest
