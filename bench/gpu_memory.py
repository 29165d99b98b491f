"""What a job really takes on an otherwise idle card, beside Impasto's prediction: python bench/gpu_memory.py"""

import hashlib
import os
import random
import tempfile
import time
from dataclasses import replace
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
    """The card's memory in use by all processes, with their contexts, as nvidia-smi counts it."""
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2).used


def load(model: str, cap: int | None = None, **card: bool) -> Pipeline:
    backend = CudaBackend(replace(find_card(0), **card))
    return Pipeline(ModelOnDevice.open(Model.of(checkpoint(model)), DeviceOptions("cuda"), backend), cap)


def peak(model: str, size: int, cap: int | None, idle: int, **card: bool) -> None:
    fits = []

    def recorded(*arguments: object) -> Fit:
        fits.append(fit(*arguments))
        return fits[-1]

    with load(model, cap, **card) as pipe, mock.patch("impasto.pipeline.pipeline.fit", recorded):
        torch.cuda.reset_peak_memory_stats()
        times = []
        for number in range(4 if cap else 1):  # released networks are read twice, and then kept on the host
            start = time.perf_counter()
            pipe.generate(f"{PROMPT} {number}", width=size, height=size, steps=2)
            times.append(f"{time.perf_counter() - start:.2f}")
        # All that is outside torch's allocator only grows, so its last value stands for its peak.
        taken = used_bytes() - idle - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    predicted = fits[0].usage.total_bytes
    line = f"{model} {size}{' without Triton' * bool(card)}: {taken / MIB:.0f} MiB, predicted {predicted / MIB:.0f}"
    line += f" ({predicted / taken - 1:+.1%})"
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
    pynvml.nvmlInit()
    idle = used_bytes()
    for model, size, cap in (("sd15", 512, 3 << 30), ("sdxl", 1024, 6 << 30), ("sdxl", 1024, None)):
        peak(model, size, cap, idle)
    many_jobs()
    peak("sd15", 1024, None, idle, hopper=False, triton=False, cudnn=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        main()
