"""One way of timing, for Impasto and its peers alike."""

import time
from collections.abc import Callable

import torch

BURST_SECONDS = 0.25  # long enough for the card to settle at the clock that its power limit allows


def burst_milliseconds(call: Callable[[], object]) -> float:
    """The mean over calls queued back to back, as a sampler queues them."""

    def timed(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    first = timed(1)
    return 1e3 * (first if first > BURST_SECONDS else timed(max(1, round(BURST_SECONDS / first))))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
