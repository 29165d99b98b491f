"""Chooses each op's kernel by timing the candidates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from impasto.backends.base import Backend
from impasto.engines.timings import TimingCache
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.ops import Op
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Precision

# A kernel has to beat the default by this share, twice. A smaller lead is within the noise of a short measurement.
MARGIN = 0.03

_Contests = Mapping[Signature, tuple[Op, Sequence[str]]]  # an op and its kernels, the default first
_Progress = Callable[[int, int], None]


def _silent(done: int, total: int) -> None:
    """Shows no progress."""


def tune(
    backend: Backend,
    ops: Iterable[Op],
    precision: Precision,
    cache: TimingCache,
    progress: _Progress = _silent,
    *,
    ends: Iterable[Op] = (),
) -> KernelChoices:
    """Choose a kernel for each op, timing those that the cache lacks. Call it inside `backend.active()`.

    `ends` are the ops at the ends of the range. One that would inherit a choice keeps it only if it wins there too.
    `progress` counts the distinct ops that have more than one kernel.
    """
    contests = {key: each for key, each in _offered(backend, ops, precision).items() if len(each[1]) > 1}
    winners = dict(_winners(backend, contests, precision, cache, progress))
    choices = KernelChoices(winners)
    inherited = {
        key: (op, (kernels[0], chosen))
        for key, (op, kernels) in _offered(backend, ends, precision).items()
        if key not in winners and (chosen := choices.kernel(op, kernels)) != kernels[0]
    }
    return KernelChoices(winners | dict(_winners(backend, inherited, precision, cache, _silent)))


def gain(
    backend: Backend, ops: Sequence[Op], precision: Precision, cache: TimingCache, choices: KernelChoices
) -> float | None:
    """The default kernels' time over the chosen ones', summed over these ops. None if a default cannot run."""
    contests = _offered(backend, ops, precision)
    chosen = {key: choices.kernel(op, kernels) for key, (op, kernels) in contests.items()}
    if all(chosen[key] == kernels[0] for key, (_, kernels) in contests.items()):
        return 1.0
    timed = dict(_timings(backend, contests, precision, cache, _silent))
    keys = [signature(op) for op in ops]
    if not all({contests[key][1][0], chosen[key]} <= timed[key].keys() for key in contests):
        return None
    return sum(timed[key][contests[key][1][0]] for key in keys) / sum(timed[key][chosen[key]] for key in keys)


def _offered(backend: Backend, ops: Iterable[Op], precision: Precision) -> _Contests:
    return {key: (op, backend.kernels(op, precision)) for key, op in {signature(op): op for op in ops}.items()}


def _winners(
    backend: Backend, contests: _Contests, precision: Precision, cache: TimingCache, progress: _Progress
) -> Iterator[tuple[Signature, str]]:
    for key, seconds in _timings(backend, contests, precision, cache, progress):
        if seconds:
            yield key, _winner(seconds, default=contests[key][1][0])


def _timings(
    backend: Backend, contests: _Contests, precision: Precision, cache: TimingCache, progress: _Progress
) -> Iterator[tuple[Signature, Mapping[str, float]]]:
    progress(0, len(contests))
    untimed = [(op, kernels) for key, (op, kernels) in contests.items() if cache.get(key, kernels) is None]
    if untimed:  # all are compiled in one call, so that the back end can do it in parallel
        backend.compile([(op, kernel) for op, kernels in untimed for kernel in kernels], precision)
    try:
        for done, (key, (op, kernels)) in enumerate(contests.items(), 1):
            if (seconds := cache.get(key, kernels)) is None:
                seconds = _confirmed(backend, op, kernels, precision)
                if seconds:  # If no kernel ran, the cause, such as a full device, is likely to pass.
                    cache.put(key, kernels, seconds)
            yield key, seconds
            progress(done, len(contests))
    finally:
        cache.save()


def _confirmed(backend: Backend, op: Op, kernels: Sequence[str], precision: Precision) -> dict[str, float]:
    """Each kernel's seconds. The best of many short timings is often luck, so a winner meets the default again.

    It is given the worse of its two results, and the next best is tried if that is no longer a win.
    """
    seconds, default = dict(backend.measure(op, kernels, precision)), kernels[0]
    settled = {default}
    while default in seconds and (winner := _winner(seconds, default)) not in settled:
        settled.add(winner)
        again = backend.measure(op, [default, winner], precision)
        share = again[winner] / again[default] if len(again) == 2 else 1.0
        seconds[winner] = max(seconds[winner], share * seconds[default])
    return seconds


def _winner(seconds: Mapping[str, float], default: str) -> str:
    fastest = min(seconds, key=seconds.__getitem__)
    return default if default in seconds and seconds[fastest] >= seconds[default] * (1 - MARGIN) else fastest
