"""Measures Impasto's memory on the CPU, on Linux. docs/performance-cpu.md gives the method and the results."""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from cpu_files import CACHE, IMPASTO, checkpoint, in_own_process
from cpu_programs import Impasto, Work
from PIL import Image

from impasto import Pipeline, Progress
from impasto.graph.weight import BlockType
from impasto.pipeline.devices import DeviceOptions, open_backend
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.reports.op_times import repeatable_call
from impasto.runtime.executor import Executor
from impasto.runtime.usage import usage_of

MIB = 1 << 20
THREADS = 2  # each thread has its own scratch, so the figures depend on their number
DEVICE = ["--device", "cpu", "--precision", "f32", "-t", str(THREADS)]
PROMPT = "a lighthouse at dusk"
DEMO_PROMPTS = (
    "a red circle and a blue square on a white background",
    "a green triangle on a black background",
    "a yellow star and a red square on a blue background",
    "a white circle on a green background",
    "an orange star on a white background",
)

GROWTH_SIZES = (256, 512, 768)
BUFFER_SIZES = {
    ("sd15", "unet"): (256, 384, 512),
    ("sdxl", "unet"): (256, 384, 512, 1024),
    ("sd15", "vae"): (512,),
}


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def own_kib(file: str, *fields: str) -> list[int]:
    text = Path("/proc/self", file).read_text()
    return [int(re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[0]) for field in fields]


def predicted_mib(model: object, network: str, size: int, *flags: str) -> dict[str, float]:
    command = ["memory", "-m", str(model), "--network", network, "-W", str(size), "-H", str(size), *flags]
    answer = json.loads(subprocess.check_output([*IMPASTO, *command, *DEVICE, "--json"]))
    return {part: answer[f"{part}_bytes"] / MIB for part in ("weights", "compute", "conditioning")}


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    pixels: Any


def run_job(options: argparse.Namespace, flags: list[str], model: str = "sd15") -> Run:
    """A job from the start of the process to the saved picture, with an empty state folder."""
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        out = f"{folder}/out.png"
        command = [
            "generate",
            PROMPT,
            *model_flags(options, model),
            "--steps",
            str(options.steps),
            "-s",
            "1",
            "-o",
            out,
        ]
        start = time.perf_counter()
        environment = os.environ | {"IMPASTO_HOME": folder}
        with subprocess.Popen([*IMPASTO, *command, *DEVICE, *flags], env=environment, stdout=sys.stderr) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The job failed.")
        return Run(time.perf_counter() - start, usage.ru_maxrss / 1024, np.asarray(Image.open(out), int))


def model_flags(options: argparse.Namespace, model: str) -> list[str]:
    return ["-m", str(checkpoint(options.cache, model))]


def predicted_total(options: argparse.Namespace, flags: list[str], model: str = "sd15") -> float:
    answer = subprocess.check_output([*IMPASTO, "memory", *model_flags(options, model), *DEVICE, *flags, "--json"])
    return float(json.loads(answer)["total_bytes"] / MIB)


def compared_jobs(options: argparse.Namespace, flags: list[str]) -> None:
    """Runs the default job and one with these flags in turns, and prints their times and each one's highest peak."""
    rounds = [(run_job(options, []), run_job(options, flags)) for _ in range(options.rounds)]
    plain, other = zip(*rounds, strict=True)
    header(f"SD 1.5 at 512, {options.steps} steps", "Seconds in each round", "Peak RSS, MiB", "Predicted")
    for own, runs in ([], plain), (flags, other):
        times, peak = ", ".join(f"{run.seconds:.1f}" for run in runs), max(run.peak_mib for run in runs)
        row(" ".join(own) or "default", times, peak, predicted_total(options, own))
    ratio = min(run.seconds for run in other) / min(run.seconds for run in plain)
    difference = np.abs(other[0].pixels - plain[0].pixels).max()
    print(f"\nThe best round takes {ratio:.2f} times the default's. Pixels differ by at most {difference} of 255.")


def capped_job(options: argparse.Namespace) -> None:
    flags = ["--max-memory", options.cap, "-W", str(options.size), "-H", str(options.size)]
    run = run_job(options, flags, options.model)
    header(f"{options.model}, {options.steps} steps", "Seconds", "Peak RSS, MiB", "Predicted")
    row(" ".join(flags), run.seconds, run.peak_mib, predicted_total(options, flags, options.model))


def timed_in_turns(options: argparse.Namespace, title: str, stages: dict[str, tuple[Executor, Any]]) -> None:
    """Prints each stage's buffer, its best time, and that time over the first stage's."""
    calls = {name: repeatable_call(*given) for name, given in stages.items()}
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(options.rounds)]
    header(title, "Compute buffer, MiB", "Seconds in each round", "Ratio")
    for (name, (executor, stage)), times in zip(stages.items(), zip(*rounds, strict=True), strict=True):
        ratio = min(times) / min(each[0] for each in rounds)
        buffer = usage_of(executor, [stage]).compute_bytes / MIB
        row(name, buffer, ", ".join(f"{seconds:.2f}" for seconds in times), f"{ratio:.2f}")


def open_sd15(options: argparse.Namespace) -> ModelOnDevice:
    return ModelOnDevice.open(Model.named(checkpoint(options.cache, "sd15")), DeviceOptions("cpu", "auto", THREADS))


def decodes(options: argparse.Namespace) -> None:
    for precision in ("f32", "f16"):
        whole, banded, spilled = (open_sd15(options) for _ in range(3))
        whole.backend.band_pixels = None
        stage = VaeStage(whole.model.architecture, precision, 64, 64)
        stages = {"whole": (whole.executor(), stage), "in bands": (banded.executor(), stage)}
        if precision == "f32":
            stages["spilling"] = spilled.executor(), replace(stage, spill_above=16 * MIB)
        timed_in_turns(options, f"A decode at 512 in {precision}", stages)


def streamed_steps(options: argparse.Namespace) -> None:
    resident, streaming = open_sd15(options), open_sd15(options)
    stage = DenoiserStage(resident.model.architecture, "f32", 1, 64, 64, (DenoiserCall(77, True),))
    stages = {"resident": (resident.executor(), stage), "streamed": (streaming.executor(), replace(stage, resident=0))}
    timed_in_turns(options, "An SD 1.5 step at 512", stages)


def types(options: argparse.Namespace) -> None:
    """Prints SD 1.5's size in each block type, and how far that type moves the demo model's pictures."""

    def pictures(block_type: BlockType | None) -> list[Any]:
        with Pipeline.load(None, device="cpu", precision="f32", threads=THREADS, type=block_type) as pipeline:
            results = (pipeline.generate(prompt, seed=seed) for seed, prompt in enumerate(DEMO_PROMPTS))
            return [np.asarray(result.images[0], np.float64) for result in results]

    model, exact = checkpoint(options.cache, "sd15"), pictures(None)
    header("Type", "SD 1.5's UNet, MiB", "The demo's PSNR, dB: median", "Lowest")
    for block_type in get_args(BlockType):
        psnr = [10 * np.log10(255**2 / np.mean((a - b) ** 2)) for a, b in zip(pictures(block_type), exact, strict=True)]
        row(block_type, predicted_mib(model, "unet", 512, "--type", block_type)["weights"], np.median(psnr), min(psnr))


def measure_growth(work: Work) -> float:
    """The MiB by which RSS peaks above its level before loading, while a network loads and runs."""
    open_backend("cpu")
    [before] = own_kib("status", "VmRSS")
    Impasto().load(work)()
    [peak] = own_kib("status", "VmHWM")
    return (peak - before) / 1024


def growth(options: argparse.Namespace) -> None:
    model = checkpoint(options.cache, "sd15")
    header("SD 1.5, MiB", "Predicted", "Measured", "Difference")
    for network in ("unet", "vae"):
        for size in GROWTH_SIZES:
            predicted = sum(predicted_mib(model, network, size).values())
            measured = in_own_process(measure_growth, Work("sd15", network, size, THREADS, options.cache))
            row(f"{network} {size}", predicted, measured, measured - predicted)


def watch_steps(model: Path) -> list[tuple[int, int, int]]:
    """RSS, the part of it in huge pages, and the count of page faults, before and after each step of a real job."""
    seen = []

    def on_event(event: object) -> None:
        if isinstance(event, Progress) and event.task.startswith("Sampling"):
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            seen.append((*own_kib("smaps_rollup", "Rss", "AnonHugePages"), faults))

    with Pipeline.load(model, device="cpu", threads=THREADS) as pipeline:
        pipeline.generate(PROMPT, width=64, height=64, steps=1)  # the first job also hashes the file, in a thread
        seen.clear()
        pipeline.generate(PROMPT, width=256, height=256, steps=10, on_event=on_event)
    return seen


def steps(options: argparse.Namespace) -> None:
    """Prints what each step adds to RSS.

    Linux may round resident memory up to a huge page at any time. That raises RSS, but with no page fault.
    """
    seen = in_own_process(watch_steps, checkpoint(options.cache, "sd15"))
    changes = [[new - old for old, new in zip(*pair, strict=True)] for pair in pairwise(seen)]
    header("SD 1.5 at 256, step", "RSS growth, KiB", "Huge pages' growth, KiB", "Page faults")
    for number, change in enumerate(changes, 1):
        row(number, *change)
    flat = all(faults == 0 and rss <= huge for rss, huge, faults in changes[1:])
    print(f"\nAfter step one, no page fault and no growth but into huge pages: {'yes' if flat else 'NO'}")


def buffers(options: argparse.Namespace) -> None:
    def one_row(model: str, network: str, size: int, conv: str = "winograd") -> dict[str, float]:
        return predicted_mib(model, network, size, "--cfg-scale", "1", "--conv", conv)

    header("One row, MiB", "Winograd", "im2col", "Conditioning")
    for (model, network), sizes in BUFFER_SIZES.items():
        for size in sizes:
            winograd, im2col = (one_row(model, network, size, conv) for conv in ("winograd", "im2col"))
            figures = winograd["compute"], im2col["compute"], winograd["conditioning"]
            row(f"{model} {network} {size}", *figures)
    header("Compute buffer, MiB", "1024", "2048", "Ratio")
    for model, network in BUFFER_SIZES:
        small, large = (one_row(model, network, size)["compute"] for size in (1024, 2048))
        row(f"{model} {network}", small, large, f"{large / small:.2f}")


CHECKS = {
    "capped-job": capped_job,
    "streamed-job": lambda options: compared_jobs(options, ["--max-memory", "512MiB"]),
    "quantised-job": lambda options: compared_jobs(options, ["--type", "q8_0", "--max-memory", "1.5GiB"]),
    "decodes": decodes,
    "streamed-steps": streamed_steps,
    "types": types,
    "growth": growth,
    "steps": steps,
    "buffers": buffers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--steps", type=int, default=20, help="of a whole job")
    parser.add_argument("--rounds", type=int, default=2, help="of whatever is timed in turns")
    parser.add_argument("--model", default="sd15", help="of capped-job: sd15, sdxl, or klein as cpu_files.py names it")
    parser.add_argument("--size", type=int, default=512, help="of capped-job")
    parser.add_argument("--cap", default="512MiB", help="of capped-job")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the seeded checkpoint is kept")
    options = parser.parse_args()
    print(open_backend("cpu", threads=THREADS).description)
    for name in options.checks:
        CHECKS[name](options)


if __name__ == "__main__":
    main()
