"""Compiling many launches at once, and capturing them as a CUDA graph."""

import os
import warnings
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import CompiledLaunch, Launch


def compile_all(launches: Iterable[Launch], card: Card) -> None:
    """Compile launches in parallel. Failures are left for the first call of each launch to raise."""
    pending = [launch for launch in launches if isinstance(launch, CompiledLaunch)]
    if not pending:
        return
    workers = min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers, initializer=torch.cuda.set_device, initargs=(card.device,)) as pool:
        with _triton_compiling_in(pool) if card.triton else nullcontext():
            for launch in pending:
                with suppress(Exception):
                    launch.compile(pool)
        distinct = {launch.binary: launch for launch in pending}
        list(pool.map(lambda launch: launch.link(), distinct.values()))


def _triton_compiling_in(pool: Executor) -> AbstractContextManager[object]:
    import triton

    mode: AbstractContextManager[object] = triton.AsyncCompileMode(pool, ignore_errors=True)
    return mode


def capture(launches: Iterable[Launch], pool: tuple[int, int] | None = None) -> torch.cuda.CUDAGraph:
    """Capture launches on the current stream. torch.cuda.graph is slower: it collects garbage and empties the cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        for launch in launches:
            launch()
    finally:
        with warnings.catch_warnings():  # between two moves there may be only copies that the plan has spared
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    return graph
