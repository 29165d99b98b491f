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
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np
from cpu_files import CACHE, IMPASTO, checkpoint, in_own_process
from cpu_programs import Impasto, Work

from impasto import Pipeline, Progress
from impasto.graph.weight import BlockType
from impasto.pipeline.devices import open_backend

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


def run_job(options: argparse.Namespace, flags: list[str]) -> tuple[float, float]:
    """A job's seconds and peak MiB, from the start of the process to the saved picture, with an empty state folder."""
    model = checkpoint(options.cache, "sd15")
    with tempfile.TemporaryDirectory() as folder:
        command = ["generate", PROMPT, "-m", str(model), "--steps", str(options.steps), "-o", f"{folder}/out.png"]
        start = time.perf_counter()
        environment = os.environ | {"IMPASTO_HOME": folder}
        with subprocess.Popen([*IMPASTO, *command, *DEVICE, *flags], env=environment, stdout=sys.stderr) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def whole_job(options: argparse.Namespace, flags: list[str]) -> None:
    seconds, peak = run_job(options, flags)
    header(f"SD 1.5 at 512, {options.steps} steps", "Seconds", "Peak RSS, MiB")
    row(" ".join(flags) or "default", seconds, peak)


def quantised_job(options: argparse.Namespace) -> None:
    """Runs a float16 and a quantised job in turns, and prints their times and each one's highest peak."""
    flags = ["--type", "q8_0", "--max-memory", "1.5GiB"]
    plain, quantised = zip(
        *((run_job(options, []), run_job(options, flags)) for _ in range(options.rounds)), strict=True
    )
    header(f"SD 1.5 at 512, {options.steps} steps", "Seconds in each round", "Peak RSS, MiB")
    for name, runs in ("float16", plain), (" ".join(flags), quantised):
        row(name, ", ".join(f"{seconds:.1f}" for seconds, _ in runs), max(peak for _, peak in runs))
    ratio = min(quantised)[0] / min(plain)[0]
    print(f"\nThe quantised job's best round takes {ratio:.2f} times float16's.")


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
    import impasto.reports.op_times  # noqa: F401  (code is not part of the growth)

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
    "job": lambda options: whole_job(options, []),
    "capped-job": lambda options: whole_job(options, ["--max-memory", "2GiB"]),
    "quantised-job": quantised_job,
    "types": types,
    "growth": growth,
    "steps": steps,
    "buffers": buffers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--steps", type=int, default=20, help="of a whole job")
    parser.add_argument("--rounds", type=int, default=2, help="of quantised-job")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the seeded checkpoint is kept")
    options = parser.parse_args()
    print(open_backend("cpu", threads=THREADS).description)
    for name in options.checks:
        CHECKS[name](options)


if __name__ == "__main__":
    main()
