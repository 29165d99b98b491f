"""Whole jobs under a cap, beside their predictions and diffusers' offloading: python bench/gpu_streaming.py [CASE...]

Each program runs in a process of its own, so that the peaks are its own. Weights are seeded, and pictures 1024x1024.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from gpu_memory import CardPeak, against, host_peak
from gpu_model_files import checkpoint, with_lora
from gpu_models import PROMPT
from gpu_timing import burst_milliseconds, step_milliseconds, yes_or_no

from impasto.graph.plan import Reuse
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.request import Request
from impasto.reports.dry_run import DryRun, dry_run
from impasto.reports.memory import report_memory

MIB, GIB = 1 << 20, 1 << 30
JOB = {"width": 1024, "height": 1024}
TIMED_STEPS = 6
ROUNDS = 3  # other cards may share the bus, so the best step is set against the best rate


class Case(NamedTuple):
    model: str
    cap: float  # in GiB
    resident_cap: float  # under it nothing is streamed, and networks take turns
    denoiser_type: str | None = None
    lora: bool = False


CASES = {
    "flux1": Case("flux1", 8, 25),
    "klein": Case("flux2-klein-4b", 4, 10),
    "sdxl": Case("sdxl", 3, 7),
    "qwen-image": Case("qwen-image", 12, 24, "q8_0"),
    "flux1-even": Case("flux1", 12, 25),  # on an H100, the bus and the arithmetic take about as long here
    "klein-even": Case("flux2-klein-4b", 6, 10),
    "sdxl-even": Case("sdxl", 4.25, 7),
    "klein-lora": Case("flux2-klein-4b", 4, 10, lora=True),
}
WITH_PEER = ("flux1", "klein", "sdxl")


def bus_rate() -> float:
    """Bytes a millisecond, from pinned memory to an idle card."""
    source = torch.empty(128 * MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return source.nbytes / burst_milliseconds(partial(target.copy_, source, non_blocking=True), 0.1)


def streamed_bytes(job: DryRun) -> int:
    """What crosses the bus in one step."""
    routines = job.setup.executor().plan(job.layout.sampling[0]).plan.routines.values()
    return sum(
        each.nbytes for own in routines if own.reuse == Reuse.EVERY_STEP for part in own.segments for each in part
    )


def picture(pipe: Pipeline, number: int) -> tuple[np.ndarray, float]:
    """A job of four steps with a prompt of its own, and its seconds."""
    start = time.perf_counter()
    (image,) = pipe.generate(f"{PROMPT} {number}", steps=4, seed=1, **JOB).images
    return np.asarray(image), time.perf_counter() - start


def step(pipe: Pipeline) -> float:
    return step_milliseconds(partial(pipe.generate, f"{PROMPT} 0", **JOB), TIMED_STEPS)


def impasto(name: str, folder: Path) -> None:
    case, peak, say = CASES[name], CardPeak(), partial(print, f"{name}:", flush=True)
    plain, cap = checkpoint(case.model, folder, case.denoiser_type), int(case.cap * GIB)
    setup = ModelOnDevice.open(Model.of(with_lora(plain) if case.lora else plain), DeviceOptions("cuda"))
    job = dry_run(setup, Request(prompt=f"{PROMPT} 0", **JOB), max_memory=cap)
    usage, nbytes = report_memory(job).usage, streamed_bytes(job)
    say(job.notes[-1])
    with Pipeline(setup, cap) as pipe:
        pictures, seconds = zip(*(picture(pipe, number) for number in range(2)), strict=True)
        say(f"card {against(usage.total_bytes, card := peak.end())}; under the cap: {yes_or_no(card <= cap)}")
        say(f"host {against(usage.host_bytes, host_peak())}")
        say(f"a second job, of four steps and with a new prompt, took {seconds[1]:.2f} s")
        rounds = [(step(pipe), bus_rate()) for _ in range(ROUNDS)]
        streaming, rate = min(each for each, _ in rounds), max(each for _, each in rounds)
    with Pipeline(setup, cap) as pipe, mock.patch.object(setup.backend, "pinnable_bytes", return_value=1):
        from_file, reading = picture(pipe, 0)[0], step(pipe)
    with Pipeline(setup, int(case.resident_cap * GIB)) as pipe:
        assert not streamed_bytes(dry_run(setup, Request(**JOB), max_memory=int(case.resident_cap * GIB)))
        want, resident = picture(pipe, 0)[0], step(pipe)
    same = all(np.array_equal(got, want) for got in (pictures[0], from_file)) and not np.array_equal(pictures[1], want)
    say(f"pixels equal the resident run's, and depend on the prompt: {yes_or_no(same)}")
    ratio = streaming / max(resident, nbytes / rate)
    say(
        f"a step takes {streaming:.1f} ms, {ratio:.3f}x the greater of {resident:.1f}"
        f" resident and {nbytes / rate:.1f} for {nbytes / MIB:.0f} MiB at {rate / 1e6:.1f} GB/s;"
        f" {reading:.0f} ms from the page cache, with nothing pinned"
    )


def offloaded_diffusers(name: str) -> None:
    """The denoiser alone, with each kind of group offloading, prefetched on a stream from pinned memory."""
    from gpu_offloading_peer import offloaded_calls

    for kind, call in offloaded_calls(CASES[name].model):
        torch.cuda.reset_peak_memory_stats()
        milliseconds = burst_milliseconds(call, 0.5)
        taken = f"{torch.cuda.max_memory_reserved() / MIB:.0f} MiB in torch, {host_peak() / MIB:.0f} on the host"
        del call  # or two copies of the weights would be pinned at once
        print(f"{name}: diffusers' offloading at {kind} takes {milliseconds:.0f} ms a step; {taken}", flush=True)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in names or CASES:
            checkpoint(CASES[name].model, Path(folder), CASES[name].denoiser_type)
            for who in ("impasto", "diffusers") if name in WITH_PEER else ("impasto",):
                subprocess.run([sys.executable, __file__, f"--{who}", name, folder], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--impasto", name, folder]:
            impasto(name, Path(folder))
        case ["--diffusers", name, _]:
            offloaded_diffusers(name)
        case names:
            with tempfile.TemporaryDirectory() as home:
                os.environ["IMPASTO_HOME"] = home
                main(names)
