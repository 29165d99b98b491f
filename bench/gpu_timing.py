"""One way of timing, for Impasto and the programs that it is compared with."""

import time
from collections.abc import Callable

import torch

BURST_SECONDS = 0.25  # long enough for the card to settle at the clock that its power limit allows


def burst_milliseconds(call: Callable[[], object], seconds: float = BURST_SECONDS) -> float:
    """The mean time of `call`, with calls queued back to back, as a sampler queues them."""

    def timed(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    first = timed(1)
    return 1e3 * (first if first > seconds else timed(max(1, round(seconds / first))))


def step_milliseconds(generate: Callable[..., object], steps: int) -> float:
    """The mean time between a job's steps. The first two are left out: the host runs ahead in them."""
    times = []

    def note(event: object) -> None:
        if getattr(event, "task", "").startswith("Sampling"):
            times.append(time.perf_counter())

    generate(steps=steps + 2, on_event=note)
    return 1e3 * (times[-1] - times[2]) / steps


def yes_or_no(fact: bool) -> str:
    return "yes" if fact else "NO"
