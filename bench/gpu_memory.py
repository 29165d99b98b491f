"""What a job really takes on a card, beside Impasto's prediction: python bench/gpu_memory.py"""

import hashlib
import os
import random
import re
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pynvml
import torch
from gpu_models import PROMPT, checkpoint
from gpu_timing import yes_or_no

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.fitting import Fit, fit
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline

MIB = 1 << 20
JOBS = 300


def used_bytes() -> int:
    """The card's memory that this process uses, with its context, as nvidia-smi counts it."""
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(each.usedGpuMemory for each in processes if each.pid == os.getpid())


class CardPeak:
    """The peak of `used_bytes` from now on, in readings 10 ms apart."""

    def __init__(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._most, self._ended = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def end(self) -> int:
        """A peak between two readings is still in torch's record, and what lies outside torch only grows."""
        self._ended.set()
        self._thread.join()
        return max(self._most, used_bytes() - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved())

    def _watch(self) -> None:
        while not self._ended.wait(0.01):
            self._most = max(self._most, used_bytes())


def host_peak() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def against(predicted: int, measured: int) -> str:
    return f"{measured / MIB:.0f} MiB, predicted {predicted / MIB:.0f} ({predicted / measured - 1:+.1%})"


def load(model: str, cap: int | None = None, **card: bool) -> Pipeline:
    backend = CudaBackend(replace(find_card(0), **card))
    return Pipeline(ModelOnDevice.open(Model.of(checkpoint(model)), DeviceOptions("cuda"), backend), cap)


def peak(model: str, size: int, cap: int | None, **card: bool) -> None:
    fits = []

    def recorded(*arguments: object) -> Fit:
        fits.append(fit(*arguments))
        return fits[-1]

    with load(model, cap, **card) as pipe, mock.patch("impasto.pipeline.pipeline.fit", recorded):
        card_peak, times = CardPeak(), []
        for number in range(3 if cap else 1):
            start = time.perf_counter()
            pipe.generate(f"{PROMPT} {number}", width=size, height=size, steps=2)
            times.append(f"{time.perf_counter() - start:.2f}")
        taken = card_peak.end()
    line = f"{model} {size}{' without Triton' * bool(card)}: {against(fits[0].usage.total_bytes, taken)}"
    if cap:
        line += f"; under {cap / MIB:.0f}: {yes_or_no(taken <= cap)}; jobs of two steps took {', '.join(times)} s"
    print(line, flush=True)


def many_jobs() -> None:
    draw, seen, used, repeats = random.Random(0), {}, [], True
    sizes = [(1024, 1024), *((draw.randrange(256, 776, 8), draw.randrange(256, 776, 8)) for _ in range(13))]
    with load("sd15") as pipe:
        for width, height in sizes + draw.choices(sizes[1:], [8] * 9 + [1] * 4, k=JOBS - len(sizes)):
            image = pipe.generate(PROMPT, width=width, height=height, steps=2, seed=1).images[0]
            digest = hashlib.sha256(np.asarray(image)).digest()
            repeats &= seen.setdefault((width, height), digest) == digest
            used.append(used_bytes() / MIB)
    growth = max(used[JOBS // 2 :]) - max(used[: JOBS // 2])
    print(f"{JOBS} jobs of {len(sizes)} sizes: second half {growth:+.0f} MiB; pixels repeat: {yes_or_no(repeats)}")


def main() -> None:
    peak("sd15", 512, 3 << 30)
    for cap in (2 << 30, 6 << 30, None):  # under the first, the VAE spills
        peak("sdxl", 1024, cap)
    many_jobs()
    peak("sd15", 1024, None, hopper=False, triton=False, cudnn=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        main()
